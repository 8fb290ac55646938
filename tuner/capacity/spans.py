"""How long a plan simulates its load for."""

import math

from msgspec.structs import replace

from benchmarks.stats.quantiles import samples_needed
from benchmarks.workloads.spec import MAX_DURATION_S
from tuner.capacity.traffic_search import (
    arrivals,
)
from tuner.simulator.scenario import Scenario

_EVIDENCE = 20  # Times the fewest requests that could meet the SLO. With fewer, caution would buy spare replicas.
_PATIENCE = 30  # Times the SLO's longest limit. A backlog that grows by 3% of the traffic then breaks it.
_MOST_REQUESTS_ADDED = 100_000
_SECOND_LOOK = 6.0  # Times as long, for a load whose slow swings left the verdict open.
WORTH_A_SECOND_LOOK = 1.1  # Traffic that is within the SLO as simulated, over that which surely is.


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
