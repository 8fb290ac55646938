"""How much open traffic a fleet takes within an SLO, found by simulating more and less of it."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np
from msgspec.structs import replace

from benchmarks.errors import BadInput, Stopped
from benchmarks.reports.objectives import MET
from benchmarks.reports.summary import Report
from benchmarks.reports.wording import warns
from benchmarks.slo import Slo
from benchmarks.units import DAY_S, format_digits
from benchmarks.workloads.data import Trace
from benchmarks.workloads.schedule import sampled_sessions
from benchmarks.workloads.spec import MAX_CONCURRENCY, Load, Workload
from tuner.policies.settings import Policies
from tuner.simulator.fleet import Fleet
from tuner.simulator.scenario import Scenario
from tuner.simulator.simulation import Result, simulate

PRECISION = 0.03
LOWEST_MULTIPLE = 1 / 64
HIGHEST_MULTIPLE = 256.0
_SATURATED_REQUESTS = 4000
_LONGEST_TIMEOUT_S = DAY_S

Simulate = Callable[[Scenario], Result]
Standard = Literal["within", "met"]  # As measured, or at 95% confidence.


class Bracket(NamedTuple):
    """Multiples of a scenario's traffic."""

    passing: float  # 0 if even the least that was tried failed.
    failing: float  # Infinite if even the most passed.


def simulate_or_stop(scenario: Scenario, wants_stop: Callable[[float], bool]) -> Result:
    """`wants_stop` gets the share done. Half a simulation proves nothing, so stopping raises."""
    if wants_stop(0.0):
        raise Stopped
    result = simulate(scenario, on_progress=lambda _, share: wants_stop(share))
    if result.conditions.stopped_at_s is not None:
        raise Stopped
    return result


def rate_unit(scenario: Scenario) -> str:
    """That of `offered_rps`."""
    return "sessions/s" if scenario.workload.has_sessions else "req/s"


def usual_turns(workload: Workload) -> float:
    """About how many requests an arrival brings."""
    if not workload.has_sessions:
        return 1
    sampled = sampled_sessions(workload)
    return 1 + sum(len(turns) - 1 for turns in sampled) / len(sampled)


def arrivals(scenario: Scenario) -> tuple[float, float]:
    """How many requests, or sessions, an open load offers, warm-up included, and over how many seconds."""
    load, trace = scenario.load, scenario.workload.data
    most = load.requests and math.ceil(load.requests / usual_turns(scenario.workload))
    if load.rate_rps is not None:
        span_s = load.warmup_s + (load.duration_s or (most or 0) / load.rate_rps)
        return load.rate_rps * span_s, span_s
    assert isinstance(trace, Trace)
    rows = load.trace_rows(trace)
    due_s = (np.asarray(trace.starts_s[rows.start : rows.stop]) - trace.starts_s[rows.start]) / load.speed
    if trace.has_sessions:
        due_s = due_s[np.asarray(trace.turns[rows.start : rows.stop]) <= 1]
    count = int(np.searchsorted(due_s, load.last_due_s))
    if most:
        count = min(count, int(np.searchsorted(due_s, load.warmup_s)) + most)
    return count, float(due_s[count - 1])


def offered_rps(scenario: Scenario) -> float | None:
    """None for a trace whose requests all come at once."""
    count, span_s = arrivals(scenario)
    return count / span_s if span_s else None


def scaled(scenario: Scenario, multiple: float) -> Scenario:
    """A trace plays faster or slower. A rate changes, and the run gets neither shorter nor fewer requests."""
    load = scenario.load
    if load.rate_rps is not None:
        load = replace(
            load,
            rate_rps=load.rate_rps * multiple,
            duration_s=load.duration_s and load.duration_s / min(multiple, 1),
            requests=load.requests and math.ceil(load.requests * max(multiple, 1)),
        )
        return replace(scenario, load=load)
    load = replace(load, duration_s=load.duration_s and load.duration_s / multiple, warmup_s=load.warmup_s / multiple)
    if isinstance(trace := scenario.workload.data, Trace) and trace.has_sessions:
        # A higher speed would shorten the think times too, and hide that more sessions need more memory.
        trace = replace(trace, start_s=(np.asarray(trace.starts_s) / multiple).tobytes())
        scenario, to_s = replace(scenario, workload=replace(scenario.workload, data=trace)), load.trace_to_s
        load = replace(load, trace_from_s=load.trace_from_s / multiple, trace_to_s=to_s and to_s / multiple)
    else:
        load = replace(load, speed=load.speed * multiple)
    # A fault still starts at the same request, or a faster replay would end before it.
    faults = tuple(
        replace(each, from_s=each.from_s / multiple, to_s=each.to_s and each.to_s - each.from_s * (1 - 1 / multiple))
        for each in scenario.fleet.faults
    )
    return replace(scenario, load=load, fleet=replace(scenario.fleet, faults=faults))


def most_per_replica_rps(scenario: Scenario, run: Simulate) -> float | None:
    """The most that a replica finishes, however long requests may wait. Traffic above it builds a backlog for ever.

    A short run can end before that backlog breaks the SLO, so the SLO alone would let too few replicas pass.
    """
    workload, fleet = scenario.workload, scenario.fleet
    # One bare replica, given requests at random, cannot show hits that depend on their order, or on the router.
    has_blocks = isinstance(workload.data, Trace) and workload.data.block_ids and scenario.settings.prefix_caching
    is_helped = any(fault.slowness < 1 for fault in fleet.faults) or fleet.fallback_replicas
    if workload.has_sessions or has_blocks or is_helped or scenario.policies.degrade_above:
        return None
    most = min(scenario.settings.max_num_seqs, MAX_CONCURRENCY // 2)
    sizes = {most, *(size for size in (most // 4, most // 16) if size >= 8)}  # A full batch is not always the fastest.
    return max(_saturated_rps(scenario, size, run) for size in sorted(sizes)) / scenario.fan_out


def _saturated_rps(scenario: Scenario, size: int, run: Simulate) -> float:
    policies = Policies()
    if scenario.fleet.batching == "static":
        batching = ("bins", "lengths", "prediction_error", "straggler_factor")
        policies = Policies(**{name: getattr(scenario.policies, name) for name in batching})
    users = min(size * (policies.bins + 1), MAX_CONCURRENCY)  # So many that a full batch always waits.
    load = Load(
        concurrency=users,
        requests=users * (max(10, _SATURATED_REQUESTS // users) + 4),
        timeout_s=_LONGEST_TIMEOUT_S,
        clip_to_context=scenario.load.clip_to_context,
        seed=scenario.load.seed,
    )
    settings = dataclasses.replace(scenario.settings, max_num_seqs=size)
    fleet = Fleet(batching=scenario.fleet.batching)
    bare = replace(scenario, settings=settings, load=load, slo=(), fleet=fleet, policies=policies, fan_out=1)
    ended_s = np.sort(run(bare).records["ended_s"])[2 * users - 1 : -2 * users]  # Less the filling and the draining.
    return (len(ended_s) - 1) / float(ended_s[-1] - ended_s[0])


def backlog(scenario: Scenario, report: Report, per_replica_rps: float | None) -> str:
    """Why the fleet does not keep up, or nothing if it does."""
    most_rps = per_replica_rps and per_replica_rps * scenario.fleet.replicas
    if most_rps and (rate_rps := offered_rps(scenario)) and rate_rps > most_rps:
        rate, most = format_digits(rate_rps, 4), format_digits(most_rps, 4)
        return f"A backlog grows: {rate} req/s arrive, and at most about {most} can finish."
    if warns(report, "latency_rising"):
        return "A backlog grows: latency rose all through the run."
    return ""


def holds(report: Report, standard: Standard) -> bool:
    return bool(report["within_slo"]) and (standard == "within" or report["verdict"] == MET)


@dataclasses.dataclass
class TrafficSearch:
    """Each simulation is judged by every SLO, so one search narrows the next."""

    scenario: Scenario
    slos: Sequence[Slo]
    standard: Standard
    run: Simulate
    per_replica_rps: float | None
    doubt: Callable[[Scenario, Report], str] | None = None  # Any further reason why one that holds should not pass.

    def __post_init__(self) -> None:
        self._passed: dict[Slo, dict[float, bool]] = {slo: {} for slo in self.slos}

    def highest_multiple(self, slo: Slo, *, start: float = 1.0) -> Bracket:
        """A good guess as `start` saves most of the simulations."""
        passing, failing = self._bracket(slo)
        if passing < start < failing and not self._try(start):
            self._try(1.0)
        step = 1 + PRECISION
        while True:
            passing, failing = bracket = self._bracket(slo)
            if failing <= passing * (1 + PRECISION) * 1.0001:
                return bracket
            # Strides grow away from the guess, until they would pass the middle of what is still open.
            middle = math.sqrt(passing * failing) if passing else 0.0
            if start <= passing:
                multiple = min(passing * step, middle, HIGHEST_MULTIPLE)
            else:
                multiple = max(failing / step, middle, LOWEST_MULTIPLE)
            step = min(step**2, 2.0)
            if multiple in self._passed[slo] or not self._try(multiple):
                return bracket

    def note(self, multiple: float, result: Result) -> None:
        """Takes in a simulation of that multiple."""
        scenario = scaled(self.scenario, multiple)
        for slo, passed in self._passed.items():
            report = result.report(replace(scenario, slo=slo))
            keeps_up = holds(report, self.standard) and not backlog(scenario, report, self.per_replica_rps)
            passed[multiple] = keeps_up and not (self.doubt and self.doubt(scenario, report))

    def _bracket(self, slo: Slo) -> Bracket:
        """A pass above a failure was luck, and does not count."""
        passed = self._passed[slo]
        failing = min((multiple for multiple in passed if not passed[multiple]), default=math.inf)
        passing = max((multiple for multiple in passed if multiple < failing), default=0.0)
        return Bracket(passing, failing)

    def _try(self, multiple: float) -> bool:
        """False for more or less traffic than a run can hold."""
        scenario = scaled(self.scenario, multiple)
        try:
            scenario.load.check(scenario.workload)
        except BadInput:
            return False
        self.note(multiple, self.run(scenario))
        return True
