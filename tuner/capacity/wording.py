"""A plan's headline and caveats."""

import math

from benchmarks.reports.warnings import warning
from benchmarks.units import format_ms, format_share, format_span
from tuner.capacity.fleet_runs import FleetRun
from tuner.capacity.plan import PlanOutcome
from tuner.capacity.spans import WORTH_A_SECOND_LOOK, is_short, least_span_s
from tuner.capacity.traffic_search import (
    arrivals,
)
from tuner.simulator.scenario import MAX_REPLICAS, Scenario


def met_headline(*, met: int, within: int, rate_rps: float, headroom: float, as_simulated: float) -> str:
    """`met` replicas prove the SLO, and `within` are the fewest that are within it as simulated."""
    headline = f"{count_replicas(met)} {'meets' if met == 1 else 'meet'} the SLO at a mean of {rate_rps:,.4g} req/s"
    headline += f", with room for {_percent(headroom)} more traffic" if headroom else ", with no room to spare"
    if 1 + as_simulated > WORTH_A_SECOND_LOOK * (1 + headroom):
        headline += f" at 95% confidence, and {_percent(as_simulated)} as simulated"
    if within < met:
        return f"{headline}. With {within:,} it is within the SLO as simulated, but not at 95% confidence."
    return f"{headline}."


def unproven_headline(*, within: int, rate_rps: float, doubt: str) -> str:
    doubt = doubt or "However many there are, this much traffic cannot prove it at 95% confidence."
    return f"With {count_replicas(within)}, {rate_rps:,.4g} req/s is within the SLO as simulated. {doubt}"


def without_replicas(largest: FleetRun) -> tuple[PlanOutcome, str]:
    """Why even the largest fleet that was tried does not pass."""
    report, replicas = largest.report, largest.scenario.fleet.replicas
    if unjudged := next((each for each in report["objectives"] if not each["count"]), None):
        return "inconclusive", f"No request counts towards {unjudged['label']}. Change the objective."
    if largest.backlog and report["within_slo"]:
        return "impossible", f"Even {count_replicas(replicas)} fall behind. {largest.backlog}"
    return "impossible", f"No number of replicas meets this SLO, because {_obstacle(largest)}."


def caveats(asked: Scenario, simulated: Scenario) -> list[dict[str, str]]:
    found = []
    if simulated.load != asked.load:
        message = f"The load was too short to plan on, so it was simulated as {simulated.load.describe()}."
        found.append(warning("lengthened", message))
    if is_short(simulated):
        message = (
            f"The traffic lasts {format_span(arrivals(simulated)[1])}, which is short beside the SLO's limit, so a "
            f"slowly growing backlog may not show. Give {format_span(least_span_s(simulated))} or more."
        )
        found.append(warning("short_run", message))
    if asked.policies.limit or asked.policies.rate_limit_rps:
        found.append(warning("fixed_limit", "The limit is for the whole fleet, and did not grow with the replicas."))
    if spare := asked.fleet.fallback_replicas:
        found.append(
            warning("fallback", f"The fallback pool ({count_replicas(spare)}) is extra, and costed at the same price.")
        )
    return found


def count_replicas(replicas: int) -> str:
    return "1 replica" if replicas == 1 else f"{replicas:,} replicas"


def _obstacle(run: FleetRun) -> str:
    report, scenario, replicas = run.report, run.scenario, run.scenario.fleet.replicas
    missed = next((each for each in report["objectives"] if not each["within"]), None)
    if report["errors"] and (missed is None or (missed["value_ms"] or 0) <= missed["limit_ms"]):
        share = format_share(report["requests"]["failed"] / report["requests"]["sent"])
        return f"even with {replicas:,}, {share} of requests fail, mostly as “{report['errors'][0]['kind']}”"
    if missed is None:
        return f"even with {replicas:,}, requests from the warm-up hang and fail"
    figure = f"{missed['label']} is {format_ms(missed['value_ms'])}, over the limit of {format_ms(missed['limit_ms'])}"
    policies = scenario.policies
    holds_back = policies.limit or policies.adaptive_limit or policies.batch_wait_s or scenario.load.max_in_flight
    if replicas == MAX_REPLICAS or scenario.fleet.faults or holds_back:
        cause = " (requests are held back before they reach a replica)" if holds_back else ""
        return f"even with {replicas:,}, {figure}{cause}"
    return f"even alone on a replica a request takes too long: {figure}"


def _percent(share: float) -> str:
    return f"{math.floor(share * 100):,}%"
