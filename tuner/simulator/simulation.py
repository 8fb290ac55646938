"""Runs a scenario in virtual time. The same seed gives the same records."""

import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from benchmarks.records import Floats, Records
from benchmarks.reports.conditions import Conditions
from benchmarks.reports.summary import PERCENTILES, Report, summarise
from benchmarks.reports.warnings import warning
from benchmarks.units import format_span
from benchmarks.workloads.data import Trace
from tuner.simulator.clients import Clients, Recorder, Requests
from tuner.simulator.cluster import Cluster
from tuner.simulator.events import Events
from tuner.simulator.replicas import Usage
from tuner.simulator.scenario import Scenario, check_context

_FIRST_TICK_S = 1.0
_MOST_SAMPLES = 1000
_ROWS_PER_FLUSH = 3000

OnProgress = Callable[[str, float], bool]  # Takes what is going on and the share done, and returns True to stop.


@dataclass(frozen=True, kw_only=True)
class Result:
    """A measurement's records, and what only a simulator can see."""

    records: Records  # In the order due, warm-up included.
    conditions: Conditions  # Its server samples are means over the main pool's replicas.
    inside: dict[str, Any]  # The report's "simulation": see docs/reference/simulation.md.

    def added_to(self, report: Report) -> Report:
        return report | {"simulation": self.inside, "warnings": [*report["warnings"], *_caveats(self.inside)]}

    def report(self, scenario: Scenario) -> Report:
        return self.added_to(summarise(self.records, load=scenario.load, slo=scenario.slo, conditions=self.conditions))


def unwatched(text: str, share: float) -> bool:
    return False


def simulate(scenario: Scenario, *, on_progress: OnProgress = unwatched) -> Result:
    return Simulation(scenario, on_progress).run()


class Simulation:
    def __init__(self, scenario: Scenario, on_progress: OnProgress) -> None:
        scenario.check()
        check_context(scenario)
        self._scenario, self._on_progress = scenario, on_progress
        self._events, requests, load, data = Events(), Requests(scenario), scenario.load, scenario.workload.data
        self._recorder = Recorder(data.cohorts if isinstance(data, Trace) else (), load.warmup_s)
        self._marks: list[tuple[float, Usage, dict[str, int]]] = []  # At the window's start and end.
        self._window_end_s = math.inf if load.replays_trace else load.last_due_s
        for time_s in (load.warmup_s, self._window_end_s):
            if time_s < math.inf:
                self._events.call_at(time_s, self._mark)
        self._clients = Clients(scenario, self._events, requests, self._recorder, self._checkpoint)
        self._cluster = Cluster(scenario, self._events, requests.bins, self._clients.call_ended)
        self._samples: list[dict[str, float]] = []
        self._tick_s = _FIRST_TICK_S
        self._stopped_at_s: float | None = None

    def run(self) -> Result:
        self._clients.start(self._cluster.dispatcher)
        if not self._clients.is_done:
            self._events.call_at(0.0, self._tick)
            self._events.run()
        now_s = self._events.now_s
        is_timed = self._window_end_s < math.inf and self._stopped_at_s is None
        while len(self._marks) < 2:  # A sparse load can end before its window does.
            self._mark(None, self._window_end_s if is_timed else now_s)
        if self._stopped_at_s is not None:
            self._clients.cut_off(now_s)
        self._samples.append(self._cluster.sample(now_s))
        records, waits_s = self._recorder.finish()
        conditions = Conditions(
            source="simulated",
            stopped_at_s=self._stopped_at_s,
            server_samples=self._samples,
            cache_block_tokens=self._scenario.profile.block_tokens,
        )
        return Result(records=records, conditions=conditions, inside=self._internals(waits_s))

    def _mark(self, _: None, now_s: float) -> None:
        self._marks.append((now_s, self._cluster.usage(now_s), asdict(self._cluster.dispatcher.tally)))

    def _tick(self, _: None, now_s: float) -> None:
        self._samples.append(self._cluster.sample(now_s))
        if len(self._samples) > _MOST_SAMPLES:
            self._samples, self._tick_s = self._samples[::2], 2 * self._tick_s
        self._events.call_at(now_s + self._tick_s, self._tick)

    def _checkpoint(self) -> None:
        if len(self._recorder.rows) > _ROWS_PER_FLUSH:
            self._recorder.flush()
        text = f"{format_span(self._events.now_s)} simulated, {self._clients.ended:,} requests ended"
        if self._on_progress(text, self._share_done()) and not self._clients.is_done and self._stopped_at_s is None:
            self._stopped_at_s = self._events.now_s
            self._events.stop()

    def _share_done(self) -> float:
        load, data, clients = self._scenario.load, self._scenario.workload.data, self._clients
        shares = [clients.last_measured_due_s / load.last_due_s, clients.begun / (load.requests or math.inf)]
        if load.replays_trace and isinstance(data, Trace):
            shares.append(clients.begun / len(load.trace_rows(data)))
        return min(max(shares), 1.0) * clients.ended / clients.begun

    def _internals(self, waits_s: Floats) -> dict[str, Any]:
        (from_s, before, tally_before), (to_s, after, tally_after) = self._marks
        tally = {name: count - tally_before[name] for name, count in tally_after.items()}
        fleet, policies, batches = self._scenario.fleet, self._scenario.policies, after.batches - before.batches
        requests, slots = tally.pop("requests"), self._cluster.dispatcher.limit.slots
        return {
            "replicas": fleet.replicas,
            "batching": fleet.batching,
            "lengths": policies.lengths if policies.uses_lengths else None,
            "queue_ms": _spread_ms(waits_s),
            "batch_size_mean": (after.members - before.members) / batches if batches else None,
            "utilisation": (after.busy_s - before.busy_s) / (to_s - from_s) / fleet.replicas if to_s > from_s else None,
            **tally,
            "attempts_per_request": tally["attempts"] / requests if requests else None,
            "degraded": self._clients.degraded,
            "stragglers": after.stragglers - before.stragglers,
            "final_limit": slots if slots < math.inf else None,
        }


def _spread_ms(values_s: Floats) -> dict[str, float] | None:
    if not len(values_s):
        return None
    levels = (np.quantile(values_s, [*PERCENTILES.values(), 1]) * 1000).tolist()
    return {"mean": float(values_s.mean()) * 1000} | dict(zip([*PERCENTILES, "max"], levels, strict=True))


def _caveats(inside: dict[str, Any]) -> Iterator[dict[str, str]]:
    if inside["lengths"] == "true":
        cause = "The policies knew each reply's length beforehand, which no server does, so this is an upper bound."
        yield warning("true_lengths", f"{cause} Predicted lengths show what can be had.")
    if count := inside["degraded"]:
        message = f"{count:,} replies were cut short or came from the smaller model, and count as successes."
        yield warning("degraded", message)
