"""Tries settings and loads on a twin of the server, far more of them and for far longer than a study could."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from benchmarks.engines.knobs import Knobs
from benchmarks.records import Records
from benchmarks.reports.objectives import judged_latencies_s
from tuner.engine.profiles import EngineSettings, modelled_part
from tuner.plan import StudyPlan
from tuner.twin.engine import TwinEngine
from tuner.twin.replay import replay
from tuner.twin.stretch import Counts, ReplayTraffic, Timings

_AIMED_STRAIN = 0.96
_BELOW_SATURATION = 0.985
_CLOSE_ENOUGH = 0.02  # In the strain.
_MOST_RUNS = 5


class Showing(NamedTuple):
    """How a setting did under one load."""

    load: float
    strain: float
    carried_rps: float


@dataclass(frozen=True, kw_only=True)
class Rehearsal:
    """Every run has the same requests and the same luck, so settings differ by their knobs alone."""

    plan: StudyPlan
    engine: TwinEngine
    lengths: Counts  # The prompt and output tokens of requests that were measured.
    requests: int

    def slowed(self, log_slowness: float) -> "Rehearsal":
        return replace(self, engine=self.engine.slowed(math.exp(log_slowness)))

    def play(self, knobs: Knobs, load: float) -> Showing:
        traffic = self._traffic(load)
        timings, users = self._replay(knobs, traffic), traffic.concurrency or 0
        steady = slice(edge := min(users, self.requests // 4), self.requests - edge)
        e2e_s = (timings.ended_s - timings.sent_s)[steady]
        records = Records.from_columns(
            due_s=timings.sent_s[steady],
            ttft_s=(timings.first_s - timings.sent_s)[steady],
            e2e_s=e2e_s,
            output_tokens=traffic.output_tokens[steady],
        )
        strains = [
            float(np.percentile(values_s, each.percentile)) / each.limit_s
            for each in self.plan.slo
            if len(values_s := judged_latencies_s(records, each))
        ]
        return Showing(load, max([1e-3, *strains]), users / float(e2e_s.mean()) if users else load)

    def knee(self, knobs: Knobs, near: float) -> Showing:
        """The load that leaves just the aimed headroom. The inverse of a strain is about linear in the load."""
        loads = self.plan.load_dimension
        assert loads
        highest = min(loads.highest, self.requests / 4) if self.is_closed else loads.highest
        steepness = 0.8 if self.is_closed else 4.0
        below: Showing | None = None
        above: Showing | None = None
        for _ in range(_MOST_RUNS):
            near = max(min(round(near) if self.is_closed else near, highest), loads.lowest)
            if near in (each.load for each in (below, above) if each):
                break
            shown = self.play(knobs, near)
            below, above = (shown, above) if _room(shown) >= 0 else (below, shown)
            if abs(_room(shown)) < _CLOSE_ENOUGH:
                break
            if below and above:
                near = _between(below, above, lambda share: min(max(share, 0.2), 0.8)).load
            else:
                near *= min(max((1 + _room(shown)) ** (1 / steepness), 0.4), 2.5)
                steepness /= 1.5
        if below and above:
            return _between(below, above, lambda share: share)
        return shown if below else shown._replace(carried_rps=self.worth_rps(shown))

    def capacity_rps(self, knobs: Knobs, knee: Showing) -> float:
        """Under open arrivals, a loose limit would hide a backlog that grows slowly."""
        if self.is_closed:
            return knee.carried_rps
        first_s, filled = self._replay(knobs, self._traffic(math.inf)).first_s, self.requests // 5
        saturation_rps = (len(first_s) - filled) / max(float(first_s[-1] - first_s[filled]), 1e-9)
        return min(knee.carried_rps, _BELOW_SATURATION * saturation_rps)

    def worth_rps(self, shown: Showing) -> float:
        """A rough capacity from one run, good enough to rank settings under the same load."""
        room = _AIMED_STRAIN / shown.strain
        return float(shown.carried_rps * room ** (0.1 if self.is_closed and room > 1 else 0.25))

    def settings(self, knobs: Knobs) -> EngineSettings:
        return self.engine.settings_for(modelled_part(self.plan.own_knobs | knobs))

    @property
    def is_closed(self) -> bool:
        return "rate" not in self.plan.start

    def _traffic(self, load: float) -> ReplayTraffic:
        rng, asked = np.random.default_rng(self.plan.load.seed), self.plan.load
        prompts, outputs = rng.permutation(np.resize(self.lengths, (self.requests, 2))).T
        if self.is_closed:
            reply_s = float(outputs.mean()) * self.engine.profile.step_s
            sent_s = np.arange(self.requests) * reply_s / load
            return ReplayTraffic(sent_s=sent_s, prompt_tokens=prompts, output_tokens=outputs, concurrency=int(load))
        gaps = np.ones(self.requests)
        if self.plan.has_random_arrivals:
            gaps = rng.gamma(asked.burstiness if asked.arrivals == "gamma" else 1, size=self.requests)
        return ReplayTraffic(sent_s=np.cumsum(gaps / gaps.mean()) / load, prompt_tokens=prompts, output_tokens=outputs)

    def _replay(self, knobs: Knobs, traffic: ReplayTraffic) -> Timings:
        return replay(traffic, self.engine.profile, self.settings(knobs), awaited=self.requests)


def _room(shown: Showing) -> float:
    return _AIMED_STRAIN / shown.strain - 1


def _between(below: Showing, above: Showing, bounded: Callable[[float], float]) -> Showing:
    share = bounded(_room(below) / (_room(below) - _room(above)))
    return Showing(*(low + share * (high - low) for low, high in zip(below, above, strict=True)))
