"""A capacity plan: the fewest replicas that meet an SLO, and how much more traffic they take."""

import math
from functools import partial
from typing import Any, Literal

import msgspec
import numpy as np
from msgspec.structs import replace

from benchmarks.errors import BadInput, Stopped
from benchmarks.reports.footprint import cost_per_million
from benchmarks.reports.objectives import INCONCLUSIVE
from benchmarks.reports.summary import Report
from benchmarks.reports.warnings import warning
from benchmarks.slo import POOLED
from benchmarks.stats.gaps import UNSEEN_SPELL_S
from benchmarks.stats.quantiles import samples_needed
from benchmarks.units import format_digits, format_ms, format_share, format_span
from benchmarks.workloads.spec import MAX_DURATION_S
from tuner.capacity.traffic_search import (
    PRECISION,
    Bracket,
    Standard,
    TrafficSearch,
    arrivals,
    backlog,
    holds,
    most_per_replica_rps,
    offered_rps,
    rate_unit,
    scaled,
    simulate_or_stop,
    usual_turns,
)
from tuner.simulator.fleet import MAX_REPLICAS
from tuner.simulator.scenario import Scenario, check_context
from tuner.simulator.simulation import OnProgress, Result, unwatched
from tuner.twin.error import TwinError
from tuner.twin.twin import Twin, other_work

_FIRST_STEP = 1.15
_USUAL_SIMULATIONS = 12
_EVIDENCE = 20  # Times the fewest requests that could meet the SLO. With fewer, caution would buy spare replicas.
_PATIENCE = 30  # Times the SLO's longest limit. A backlog that grows by 3% of the traffic then breaks it.
_MOST_REQUESTS_ADDED = 100_000
_SECOND_LOOK = 6.0  # Times as long, for a load whose slow swings left the verdict open.
_WORTH_A_SECOND_LOOK = 1.1  # Traffic that is within the SLO as simulated, over that which surely is.

# "inconclusive": too little evidence. "impossible": no number of replicas meets the SLO.
PlanOutcome = Literal["found", "inconclusive", "impossible", "stopped"]


class CapacityPlan(msgspec.Struct, frozen=True, kw_only=True):
    """As it is stored and shown."""

    outcome: PlanOutcome
    headline: str
    objectives: list[str]  # Their labels, as in "p99 TTFT".
    limits_ms: list[float]
    tried: list[dict[str, Any]]  # Each simulation of the search, by number of replicas.
    replicas: int | None = None  # That the traffic needs.
    spare_replicas: int = 0
    total_replicas: int | None = None  # That are paid for: with the spares and any fallback pool.
    offered_rps: float | None = None
    rate_unit: str = "req/s"  # Of that and of `capacity_rps`.
    headroom: float | None = None  # 0.25: the SLO is still met with 25% more traffic.
    capacity_rps: float | None = None  # The traffic with that headroom used up.
    headroom_as_simulated: float | None = None  # With no allowance for chance.
    lengthening: float = 1.0  # Of the load, for a second look.
    cost: dict[str, float | None] | None = None  # In the currency of the price.
    warnings: list[dict[str, str]] = []

    def chosen(self, scenario: Scenario) -> Scenario:
        """As it was simulated on the replicas found. Without any, the largest fleet that was tried shows why."""
        replicas = self.replicas or self.tried[-1]["replicas"]
        return _stretched(_lengthened(scenario), self.lengthening).on_replicas(replicas)


def check_plan(scenario: Scenario, *, price_per_replica_hour: float | None = None) -> None:
    """Raises BadInput for whatever `plan_capacity` would refuse."""
    if not scenario.slo:
        raise BadInput("A capacity plan needs an SLO to meet. Give one, such as e2e:p99<=2s.", field="slo")
    if scenario.load.concurrency is not None:
        raise BadInput(
            "A closed loop slows down when the server does, so it shows no capacity. Give a rate or a trace.",
            field="concurrency",
        )
    if price_per_replica_hour is not None and not 0 < price_per_replica_hour <= 10**9:
        raise BadInput(
            f"The price of a replica for an hour is {price_per_replica_hour:g}. Give one above 0, or none.",
            field="price_per_replica_hour",
        )
    scenario.on_replicas(MAX_REPLICAS).check()
    check_context(scenario)
    if offered_rps(scenario) is None:
        raise BadInput("All of that trace's requests come at once, so it has no rate. Give one.", field="rate_rps")


def plan_capacity(
    scenario: Scenario,
    *,
    price_per_replica_hour: float | None = None,
    spare: int = 0,
    twin: Twin | None = None,
    on_progress: OnProgress = unwatched,
) -> CapacityPlan:
    """The scenario's own number of replicas is ignored.

    On a `twin` or a measured profile, a fleet and its headroom must pass at the cautious end of the intervals.
    """
    check_plan(scenario, price_per_replica_hour=price_per_replica_hour)
    planner = _Planner(scenario, twin, on_progress)
    try:
        return planner.plan(price_per_replica_hour, spare)
    except Stopped:
        return planner.ending("stopped", "Stopped before the plan was complete.")


class _FleetRun:
    """One number of replicas, simulated and judged."""

    def __init__(self, scenario: Scenario, result: Result, per_replica_rps: float | None) -> None:
        self.scenario, self.report = scenario, result.report(scenario)
        self.doubt = ""  # Why it may miss the SLO that it meets as simulated.
        self.unchecked: list[str] = []  # How it differs from all the runs that its twin was checked on.
        self.backlog = backlog(scenario, self.report, per_replica_rps)
        self.most_useful = _most_useful_replicas(scenario, result)

    def passes(self, standard: Standard) -> bool:
        return holds(self.report, standard) and not self.backlog and not (standard == "met" and self.doubt)

    def as_tried(self) -> dict[str, Any]:
        report, reason = self.report, self._why_it_fails()
        return {
            "replicas": self.scenario.fleet.replicas,
            "passes": not reason,
            "verdict": INCONCLUSIVE if self.doubt else report["verdict"],
            "reason": reason,
            "attainment": report["attainment"],
            "goodput_rps": report["goodput_rps"],
            "utilisation": report["simulation"]["utilisation"],
            "values_ms": [objective["value_ms"] for objective in report["objectives"]],
        }

    def _why_it_fails(self) -> str:
        if self.passes("met"):
            return ""
        if missed := next((each for each in self.report["objectives"] if not each["within"]), None):
            share = format_share(missed["misses"] / missed["count"])
            return f"{share} of {missed['unit']} failed or were over the limit of {missed['label']}."
        reason = self.backlog or self.doubt or _short_of_requests(self.report)
        return reason or "Within the SLO, but not at 95% confidence."


class _Planner:
    def __init__(self, asked: Scenario, twin: Twin | None, on_progress: OnProgress) -> None:
        self._asked, self._scenario, self._twin, self._on_progress = asked, _lengthened(asked), twin, on_progress
        self._error = partial(TwinError.of, twin)
        self._warnings: list[dict[str, str]] = []
        self._lengthening, self._may_lengthen = 1.0, _second_look(self._scenario)
        self._rate_rps = offered_rps(self._scenario) or 0.0
        self._least = next(count for count in range(1, MAX_REPLICAS + 1) if _is_valid(asked.on_replicas(count)))
        self._per_replica_rps: float | None = None
        self._runs: dict[int, _FleetRun] = {}
        self._simulations = 0

    def plan(self, price: float | None, spare: int) -> CapacityPlan:
        self._per_replica_rps = most_per_replica_rps(self._scenario, partial(self._simulate, "Sizing one replica"))
        guess = math.ceil(self._rate_rps / self._per_replica_rps) if self._per_replica_rps else 1
        within = self._fewest("within", start=min(max(guess, self._least), MAX_REPLICAS))
        if within and self._may_lengthen > 1 and not holds(self._runs[within].report, "met"):
            self._lengthening, self._may_lengthen = self._may_lengthen, 1.0
            self._scenario, self._runs = _stretched(self._scenario, self._lengthening), {}
            within = self._fewest("within", start=within)
        if within is None:
            return self._without_replicas(self._runs[max(self._runs)])
        doubt = _short_of_requests(self._runs[within].report)
        met = None if doubt else self._fewest("met", start=within)
        run = self._runs[replicas := met or within]
        if run.unchecked:
            met, doubt = None, f"The twin's error there is unknown: {'; '.join(run.unchecked)}. Measure such a run."
        report = run.report
        rate = f"{format_digits(self._rate_rps, 4)} {rate_unit(self._scenario)}"
        headroom, as_simulated = self._headroom(replicas, "met" if met else "within")
        if met:
            error = found.describe() if (found := self._error(run.scenario, report)) else ""
            headline = _met_headline(met, within, rate, headroom=headroom, as_simulated=as_simulated, error=error)
        else:
            doubt = doubt or run.doubt or "However many there are, this much traffic cannot prove it at 95% confidence."
            headline = f"With {_count_replicas(replicas)}, {rate} is within the SLO as simulated. {doubt}"
        self._warnings += report["warnings"]
        paid = replicas + spare + self._scenario.fleet.fallback_replicas
        return self.ending(
            "found" if met else "inconclusive",
            headline + f" With {spare:,} spare, that makes {replicas + spare:,}." * bool(spare),
            replicas=replicas,
            spare_replicas=spare,
            total_replicas=paid,
            headroom=headroom,
            headroom_as_simulated=as_simulated,
            capacity_rps=self._rate_rps * (1 + headroom),
            cost=None if price is None else _fleet_cost(report, self._rate_rps, paid, price),
        )

    def ending(self, outcome: PlanOutcome, headline: str, **found: Any) -> CapacityPlan:
        return CapacityPlan(
            outcome=outcome,
            headline=headline,
            objectives=[objective.label for objective in self._scenario.slo],
            limits_ms=[objective.limit_s * 1000 for objective in self._scenario.slo],
            tried=[self._runs[replicas].as_tried() for replicas in sorted(self._runs)],
            offered_rps=self._rate_rps,
            rate_unit=rate_unit(self._scenario),
            lengthening=self._lengthening,
            warnings=_caveats(self._asked, self._scenario) + self._warnings,
            **found,
        )

    def _without_replicas(self, largest: _FleetRun) -> CapacityPlan:
        """Why even the largest fleet that was tried does not pass."""
        report, replicas = largest.report, largest.scenario.fleet.replicas
        if unjudged := next((each for each in report["objectives"] if not each["count"]), None):
            return self.ending("inconclusive", f"No request counts towards {unjudged['label']}. Change the objective.")
        if largest.backlog and report["within_slo"]:
            return self.ending("impossible", f"Even {_count_replicas(replicas)} fall behind. {largest.backlog}")
        headline = f"No number of replicas meets this SLO, because {_obstacle(largest)}."
        error = self._error(largest.scenario, report)
        if error and error.allowed_for()["verdict"] != report["verdict"]:
            return self.ending("inconclusive", f"{headline} {error.describe()}, which could change that.")
        return self.ending("impossible", headline)

    def _twin_doubt(self, scenario: Scenario, report: Report) -> str:
        """Why a simulation that meets the SLO may not, with the twin's error at its load added."""
        if not (error := self._error(scenario, report)):
            return ""
        worst_case = error
        if error.excess_throughput > 1 + PRECISION:  # To a slower server, this traffic is as much as more would be.
            scenario = scaled(scenario, error.excess_throughput)
            report = self._simulate("Allowing for the twin's error", scenario).report(scenario)
            worst_case = TwinError(self._twin, scenario, report)
        keeps_up = holds(report, "met") and not backlog(scenario, report, self._per_replica_rps)
        if keeps_up and not any(map(worst_case.could_overturn, report["objectives"])):
            return ""
        return f"{error.describe()}, which could break the SLO."

    def _headroom_doubt(self, scenario: Scenario, report: Report) -> str:
        """No headroom is promised at a load where the twin's error is unknown."""
        return TwinError(self._twin, scenario, report).beyond_checks or self._twin_doubt(scenario, report)

    def _fewest(self, standard: Standard, *, start: int) -> int | None:
        """Strides that grow until they cross the answer, and then bisection."""
        failing, passing, step = self._least - 1, start, _FIRST_STEP
        while not (run := self._run_on(passing)).passes(standard):
            if passing >= run.most_useful:
                return None
            failing, passing, step = passing, min(math.ceil(passing * step), run.most_useful), min(step**2, 8.0)
        middle = passing - 1 if passing == start else (failing + passing) // 2  # A start that passes is rarely beaten.
        while passing - failing > 1:
            failing, passing = (failing, middle) if self._run_on(middle).passes(standard) else (middle, passing)
            middle = (failing + passing) // 2
        return passing

    def _run_on(self, replicas: int) -> _FleetRun:
        if replicas not in self._runs:
            scenario = self._scenario.on_replicas(replicas)
            result = self._simulate(f"Trying {_count_replicas(replicas)}", scenario)
            run = _FleetRun(scenario, result, self._per_replica_rps)
            if passes := run.passes("met"):
                run.doubt = self._twin_doubt(scenario, run.report)
            if passes and (twin := self._twin):
                other = other_work(twin, settings=scenario.settings, records=result.records, report=run.report)
                run.unchecked = list(filter(None, [TwinError(twin, scenario, run.report).beyond_checks, *other]))
            self._runs[replicas] = run
        return self._runs[replicas]

    def _headroom(self, replicas: int, standard: Standard) -> tuple[float, float]:
        """To that standard, and as simulated."""

        def search(scenario: Scenario, standard: Standard, start: float) -> Bracket:
            run = partial(self._simulate, f"Finding the headroom of {_count_replicas(replicas)}")
            doubt = self._headroom_doubt if standard == "met" else None
            traffic = TrafficSearch(scenario, [scenario.slo], standard, run, self._per_replica_rps, doubt)
            return traffic.highest_multiple(scenario.slo, start=start)

        scenario = self._scenario.on_replicas(replicas)
        passing, failing = search(scenario, standard, 1.0)
        within = search(scenario, "within", passing).passing if standard == "met" else passing
        if self._may_lengthen > 1 and within > _WORTH_A_SECOND_LOOK * passing:
            passing, failing = search(_stretched(scenario, self._may_lengthen), standard, math.sqrt(passing * within))
            passing = max(passing, 1.0)
        if failing == math.inf:
            self._warnings.append(warning("headroom_open", "The headroom is the most that was tried, and may be more."))
        if not _is_short(scenario) and _is_short(scaled(scenario, passing)):
            message = "Played fast enough to use the headroom, the trace is short, so the headroom may be less."
            self._warnings.append(warning("short_run", message))
        return passing - 1, max(within, passing) - 1

    def _simulate(self, label: str, scenario: Scenario) -> Result:
        done, self._simulations = self._simulations, self._simulations + 1
        # Nobody knows how long a search is, so its progress slows as it nears the end.
        return simulate_or_stop(
            scenario, lambda share: self._on_progress(label, 1 - math.exp(-1.5 * (done + share) / _USUAL_SIMULATIONS))
        )


def _fleet_cost(report: Report, rate_rps: float, replicas: int, price: float) -> dict[str, float | None]:
    """At the traffic that is offered, so the headroom is paid for too."""
    per_hour = replicas * price
    sent = (report["sessions"] and report["sessions"]["started"]) or report["requests"]["sent"]
    output_per_s = rate_rps * report["output_tokens"] / sent
    total_per_s = output_per_s + rate_rps * report["prompt_tokens"] / sent
    return {
        "price_per_replica_hour": price,
        "per_hour": per_hour,
        "output_tokens_per_s": output_per_s,
        "total_tokens_per_s": total_per_s,
        "per_million_output_tokens": cost_per_million(output_per_s, price_per_hour=per_hour),
        "per_million_total_tokens": cost_per_million(total_per_s, price_per_hour=per_hour),
    }


def _least_span_s(scenario: Scenario) -> float:
    return _PATIENCE * max((each.limit_s for each in scenario.slo if each.metric in ("ttft", "e2e")), default=1.0)


def _is_short(scenario: Scenario) -> bool:
    return arrivals(scenario)[1] < 0.999 * _least_span_s(scenario)


def _lengthened(scenario: Scenario) -> Scenario:
    """Virtual time is cheap, so a steady load runs for as long as the verdict needs."""
    load = scenario.load
    if load.rate_rps is None:
        return scenario
    needed = _EVIDENCE * max(samples_needed(objective.allowed_share) for objective in scenario.slo)
    requests_rps = load.rate_rps * usual_turns(scenario.workload)
    spells = sum(samples_needed(each.allowed_share) for each in scenario.slo if each.metric == POOLED)
    span_s = max(needed / requests_rps, _least_span_s(scenario), spells * UNSEEN_SPELL_S / 2)  # At half ITL's limit.
    span_s = min(span_s, _MOST_REQUESTS_ADDED / requests_rps, MAX_DURATION_S / 2)
    if load.duration_s is not None:
        return replace(scenario, load=replace(load, duration_s=max(load.duration_s, float(math.ceil(span_s)))))
    return replace(scenario, load=replace(load, requests=max(load.requests or 0, math.ceil(span_s * requests_rps))))


def _second_look(scenario: Scenario) -> float:
    """How many times as long its load can be made: 1 for a trace, or where that would add little."""
    if scenario.load.rate_rps is None or any(fault.to_s for fault in scenario.fleet.faults):
        return 1.0  # A longer calm would dilute a passing fault.
    count, span_s = arrivals(scenario)
    most = min(_MOST_REQUESTS_ADDED / count / usual_turns(scenario.workload), MAX_DURATION_S / 2 / span_s)
    return float(math.floor(min(_SECOND_LOOK, most))) if most >= 2 else 1.0


def _stretched(scenario: Scenario, times: float) -> Scenario:
    load = scenario.load
    duration_s, requests = load.duration_s and load.duration_s * times, load.requests and round(load.requests * times)
    return replace(scenario, load=replace(load, duration_s=duration_s, requests=requests))


def _is_valid(scenario: Scenario) -> bool:
    try:
        scenario.check()
    except BadInput:
        return False
    return True


def _short_of_requests(report: Report) -> str:
    for each in report["objectives"]:
        if (count := each["count"]) < each["needed"]:
            return f"That proves little: {each['label']} needs {each['needed']:,} {each['unit']}, and has {count:,}."
    return ""


def _most_useful_replicas(scenario: Scenario, result: Result) -> int:
    """So many would give every call a replica to itself."""
    if any(fault.replicas for fault in scenario.fleet.faults):
        return MAX_REPLICAS  # Every healthy replica dilutes the faulty ones further.
    due_s, ended_s, policies = result.records["due_s"], result.records["ended_s"], scenario.policies
    overlap = int((np.searchsorted(due_s, ended_s, side="right") - np.arange(len(due_s))).max(initial=1))
    return min(overlap * scenario.fan_out * policies.bins * (1 + policies.hedge), MAX_REPLICAS)


def _met_headline(met: int, within: int, rate: str, *, headroom: float, as_simulated: float, error: str) -> str:
    """`met` replicas prove the SLO, and `within` are the fewest that are within it as simulated."""
    surely = "as far as the simulation can be trusted" if error else "at 95% confidence"
    headline = f"{_count_replicas(met)} {'meets' if met == 1 else 'meet'} the SLO at a mean of {rate}"
    headline += f", with room for {_percent(headroom)} more traffic" if headroom else ", with no room to spare"
    if 1 + as_simulated > _WORTH_A_SECOND_LOOK * (1 + headroom):
        headline += f" {surely}, and {_percent(as_simulated)} as simulated"
    if error:
        headline += f". {error}, which is allowed for"
    if within < met:
        doubt = "not with that error and chance allowed for" if error else "not at 95% confidence"
        headline += f". With {within:,} it is within the SLO as simulated, but {doubt}"
    return f"{headline}."


def _caveats(asked: Scenario, simulated: Scenario) -> list[dict[str, str]]:
    found = []
    if simulated.load != asked.load:
        message = f"The load was too short to plan on, so it was simulated as {simulated.describe_load()}."
        found.append(warning("lengthened", message))
    if _is_short(simulated):
        message = (
            f"The traffic lasts {format_span(arrivals(simulated)[1])}, which is short beside the SLO's limit, so a "
            f"slowly growing backlog may not show. Give {format_span(_least_span_s(simulated))} or more."
        )
        found.append(warning("short_run", message))
    if asked.policies.limit or asked.policies.rate_limit_rps:
        found.append(
            warning("fixed_limit", "The limit is for all the replicas together, and did not grow with their number.")
        )
    if spare := asked.fleet.fallback_replicas:
        message = f"The fallback pool ({_count_replicas(spare)}) is extra, and costed at the same price."
        found.append(warning("fallback", message))
    return found


def _count_replicas(replicas: int) -> str:
    return "1 replica" if replicas == 1 else f"{replicas:,} replicas"


def _obstacle(run: _FleetRun) -> str:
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
