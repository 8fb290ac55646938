"""A capacity plan as it is stored and shown, and how long it simulates its load for."""

import math
from typing import Literal

import msgspec
from msgspec.structs import replace

from benchmarks.reports.footprint import cost_per_million
from benchmarks.reports.summary import Report
from benchmarks.stats.quantiles import samples_needed
from benchmarks.workloads.spec import MAX_DURATION_S
from tuner.capacity.traffic_search import arrivals
from tuner.simulator.scenario import Scenario

_EVIDENCE = 20  # Times the fewest requests that could meet the SLO. With fewer, caution would buy spare replicas.
_PATIENCE = 30  # Times the SLO's longest limit. A backlog that grows by 3% of the traffic then breaks it.
_MOST_REQUESTS_ADDED = 100_000
_SECOND_LOOK = 6.0  # Times as long, for a load whose slow swings left the verdict open.
WORTH_A_SECOND_LOOK = 1.1  # Traffic that is within the SLO as simulated, over that which surely is.

# "inconclusive": too few requests to tell. "impossible": no number of replicas meets the SLO.
PlanOutcome = Literal["found", "inconclusive", "impossible", "stopped"]


class TriedFleet(msgspec.Struct, frozen=True, kw_only=True):
    """One simulation of the search."""

    replicas: int
    passes: bool
    verdict: str
    reason: str  # Why it does not pass; empty if it does.
    attainment: float | None
    goodput_rps: float | None
    utilisation: float | None
    values_ms: list[float | None]  # One for each of the plan's objectives.


class FleetCost(msgspec.Struct, frozen=True, kw_only=True):
    """In the currency of the price."""

    price_per_replica_hour: float
    per_hour: float
    output_tokens_per_s: float
    total_tokens_per_s: float  # Prompts and outputs.
    per_million_output_tokens: float | None
    per_million_total_tokens: float | None


class CapacityPlan(msgspec.Struct, frozen=True, kw_only=True):
    outcome: PlanOutcome
    headline: str
    objectives: list[str]  # Their labels, as in "p99 TTFT".
    limits_ms: list[float]
    tried: list[TriedFleet]  # By number of replicas.
    replicas: int | None = None
    offered_rps: float | None = None
    headroom: float | None = None  # 0.25: the SLO is still met with 25% more traffic.
    capacity_rps: float | None = None  # The traffic with that headroom used up.
    headroom_as_simulated: float | None = None  # With no allowance for chance.
    lengthening: float = 1.0  # Of the load, for a second look.
    cost: FleetCost | None = None
    warnings: list[dict[str, str]] = []

    def chosen(self, scenario: Scenario) -> Scenario | None:
        """The scenario that was planned for, as it was simulated on the replicas found."""
        if self.replicas is None:
            return None
        return stretched(lengthened(scenario), self.lengthening).on_replicas(self.replicas)


def fleet_cost(report: Report, rate_rps: float, replicas: int, price_per_replica_hour: float) -> FleetCost:
    """At the traffic that is offered, so the headroom is paid for too."""
    per_hour, sent = replicas * price_per_replica_hour, report["requests"]["sent"]
    output_per_s = rate_rps * report["output_tokens"] / sent
    total_per_s = output_per_s + rate_rps * report["prompt_tokens"] / sent
    return FleetCost(
        price_per_replica_hour=price_per_replica_hour,
        per_hour=per_hour,
        output_tokens_per_s=output_per_s,
        total_tokens_per_s=total_per_s,
        per_million_output_tokens=cost_per_million(output_per_s, price_per_hour=per_hour),
        per_million_total_tokens=cost_per_million(total_per_s, price_per_hour=per_hour),
    )


def least_span_s(scenario: Scenario) -> float:
    return _PATIENCE * max((each.limit_s for each in scenario.slo if each.metric in ("ttft", "e2e")), default=1.0)


def is_short(scenario: Scenario) -> bool:
    return arrivals(scenario)[1] < 0.999 * least_span_s(scenario)


def lengthened(scenario: Scenario) -> Scenario:
    """Virtual time is cheap, so a steady load runs for as long as the verdict needs."""
    load = scenario.load
    if load.rate_rps is None:
        return scenario
    needed = _EVIDENCE * max(samples_needed(objective.allowed_share) for objective in scenario.slo)
    span_s = max(needed / load.rate_rps, least_span_s(scenario))
    span_s = min(span_s, _MOST_REQUESTS_ADDED / load.rate_rps, MAX_DURATION_S / 2)
    if load.duration_s is not None:
        return replace(scenario, load=replace(load, duration_s=max(load.duration_s, float(math.ceil(span_s)))))
    return replace(scenario, load=replace(load, requests=max(load.requests or 0, math.ceil(span_s * load.rate_rps))))


def second_look(scenario: Scenario) -> float:
    """How many times as long its load can be made: 1 for a trace, or where that would add little."""
    if scenario.load.rate_rps is None or any(fault.to_s for fault in scenario.fleet.faults):
        return 1.0  # A longer calm would dilute a passing fault.
    count, span_s = arrivals(scenario)
    times = min(_SECOND_LOOK, _MOST_REQUESTS_ADDED / count, MAX_DURATION_S / 2 / span_s)
    return float(math.floor(times)) if times >= 2 else 1.0


def stretched(scenario: Scenario, times: float) -> Scenario:
    load = scenario.load
    duration_s, requests = load.duration_s and load.duration_s * times, load.requests and round(load.requests * times)
    return replace(scenario, load=replace(load, duration_s=duration_s, requests=requests))
