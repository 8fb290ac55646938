"""Tries rates of random arrivals on a twin of one setting, for far longer than a study could on the server."""

import math
from dataclasses import dataclass

import numpy as np

from benchmarks.records import Records
from benchmarks.reports.objectives import judge
from tuner.plan import StudyPlan
from tuner.twin.checks import check, latencies_s
from tuner.twin.engine import Engine
from tuner.twin.identify import identify_roughly
from tuner.twin.replay import replay
from tuner.twin.stretch import Stretch, Timings, Traffic

_FEWEST_REQUESTS = 200
_FITTED_REQUESTS = 300  # Of each trial.
_REHEARSED_REQUESTS = 8000
_BISECTIONS = 4
_TOLERATED_ERRORS = {"p50": 0.1, "p99": 0.2}
_TOLERATED_SPREAD = 0.025  # Of the speed from trial to trial. More may be a cost that the model lacks, and not noise.
_USUAL_SPREAD = 0.012
_MODEL_DOUBT = 0.012  # In the rate.
_SAFETY = 1.6  # In standard deviations.
_AIMED_STRAIN = 0.93
_BELOW_SATURATION = 0.985


@dataclass(frozen=True, kw_only=True)
class Rehearsal:
    """A twin that reproduces the trials, slowed to the speed that the server can be relied on for."""

    plan: StudyPlan
    engine: Engine
    stretches: list[Stretch]

    def safe_rate_rps(self, lowest_rps: float, highest_rps: float) -> float:
        """The highest rate in this range that leaves headroom on the twin."""
        traffic = self._traffic()
        high = min(highest_rps, _BELOW_SATURATION * self._saturation_rps(traffic))
        if (high_room := self._room(traffic, high)) >= 0 or high <= lowest_rps:
            return high
        low, low_room = lowest_rps, None
        for _ in range(_BISECTIONS):
            if (room := self._room(traffic, middle := (low + high) / 2)) >= 0:
                low, low_room = middle, room
            else:
                high, high_room = middle, room
        return low if low_room is None else low + (high - low) * low_room / (low_room - high_room)

    def _traffic(self) -> Traffic:
        """At one request a second exactly, with the lengths of the trials' requests."""
        rng, load = np.random.default_rng(self.plan.load.seed), self.plan.load
        gaps_s = rng.gamma(load.burstiness if load.arrivals == "gamma" else 1, size=_REHEARSED_REQUESTS)
        lengths = np.concatenate(
            [np.c_[each.prompt_tokens, each.output_tokens][each.scored] for each in self.stretches]
        )
        prompts, outputs = rng.permutation(np.resize(lengths, (_REHEARSED_REQUESTS, 2))).T
        return Traffic(sent_s=np.cumsum(gaps_s / gaps_s.mean()), prompt_tokens=prompts, output_tokens=outputs)

    def _play(self, traffic: Traffic, rate_rps: float, count: int) -> Timings:
        paced = Traffic(
            sent_s=traffic.sent_s / rate_rps, prompt_tokens=traffic.prompt_tokens, output_tokens=traffic.output_tokens
        )
        return replay(paced, self.engine.profile, self.engine.settings_for(self.stretches[-1].knobs), awaited=count)

    def _saturation_rps(self, traffic: Traffic) -> float:
        """A loose limit would hide a backlog that grows slowly."""
        first_s = self._play(traffic, math.inf, _REHEARSED_REQUESTS).first_s
        filled = _REHEARSED_REQUESTS // 8
        return (len(first_s) - filled) / max(float(first_s[-1] - first_s[filled]), 1e-9)

    def _room(self, traffic: Traffic, rate_rps: float) -> float:
        """Above 0 within the aim. The inverse of a strain is about linear in the rate."""
        timings = self._play(traffic, rate_rps, _REHEARSED_REQUESTS)
        records = Records.from_columns(
            due_s=timings.sent_s,
            ttft_s=timings.first_s - timings.sent_s,
            e2e_s=timings.ended_s - timings.sent_s,
            output_tokens=traffic.output_tokens,
        )
        figures = [judge(records, objective) for objective in self.plan.slo]
        return _AIMED_STRAIN / max(1e-9, *((each["value_ms"] or 0) / each["limit_ms"] for each in figures)) - 1


def rehearsal_of(plan: StudyPlan, stretches: list[Stretch]) -> Rehearsal | None:
    """None unless a twin reproduces these trials of one setting, allowing each a speed of its own."""
    if sum(each.count for each in stretches) < _FEWEST_REQUESTS:
        return None
    engine = identify_roughly([each.split(min(_FITTED_REQUESTS / each.count, 1))[0] for each in stretches])
    matches = [_matched_speed(engine, each) for each in stretches]
    weights = np.sqrt([each.count for each in stretches])
    errors = [_misfit(plan, each, timings) for each, (_, timings) in zip(stretches, matches, strict=True)]
    logs = np.array([log for log, _ in matches])
    mean = float(np.average(logs, weights=weights))
    spread = math.sqrt((float(((logs - mean) ** 2).sum()) + 2 * _USUAL_SPREAD**2) / (len(logs) + 1))
    if spread > _TOLERATED_SPREAD or np.average(errors, weights=weights) > 1:
        return None
    doubt = math.sqrt(spread**2 * (1 + 1 / len(logs)) + _MODEL_DOUBT**2)
    return Rehearsal(plan=plan, engine=engine.slowed(math.exp(mean + _SAFETY * doubt)), stretches=stretches)


def _misfit(plan: StudyPlan, stretch: Stretch, timings: Timings) -> float:
    """The worst error in what the SLO rests on, as a share of what is tolerated."""
    names = {"tpot_p50", "e2e_p50", *(f"{each.metric.removesuffix('_per_token')}_p99" for each in plan.slo)}
    figures = [figure for figure in check(stretch, timings).figures if figure.name in names]
    return max(abs(figure.error) / _TOLERATED_ERRORS[figure.name[-3:]] for figure in figures)


def _matched_speed(engine: Engine, stretch: Stretch) -> tuple[float, Timings]:
    """The logarithm of the slowness at which a replay has the trial's typical e2e, and that replay."""
    wanted = np.log(latencies_s(stretch, stretch.measured)["e2e"]).mean()
    tried: list[tuple[float, float, Timings]] = []
    log, slope = 0.0, 3.0
    for _ in range(3):
        timings = engine.slowed(math.exp(log)).replay(stretch)
        error = float(np.log(latencies_s(stretch, timings)["e2e"]).mean() - wanted)
        if tried and log != tried[-1][1]:
            slope = max((error - tried[-1][0]) / (log - tried[-1][1]), 1.0)
        tried.append((error, log, timings))
        if abs(error) < 0.005:
            break
        log -= min(max(error / slope, -0.2), 0.2)
    return min(tried, key=lambda each: abs(each[0]))[1:]
