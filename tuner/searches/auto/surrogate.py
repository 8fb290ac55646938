"""A twin as a surrogate for the server: it is fitted to a study's trials, and used only if it reproduces them.

It tries far more settings and loads than a study could, and for far longer.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from benchmarks.engines.knobs import Knobs
from benchmarks.reports.objectives import judged_sample
from benchmarks.slo import GAP_METRICS
from tuner.engine.profiles import EngineSettings, modelled_part
from tuner.plan import StudyPlan
from tuner.trials import Trial
from tuner.twin.identify import identify_roughly
from tuner.twin.replay import TwinEngine, replay
from tuner.twin.stretch import Counts, ReplayTraffic, Stretch, Timings, latencies_s
from tuner.twin.twin import check

_AIMED_SLO_RATIO = 0.96
_BELOW_SATURATION = 0.985
_CLOSE_ENOUGH = 0.02  # In the SLO ratio.
_MOST_RUNS = 5

_FEWEST_REQUESTS = 150
_FITTED_REQUESTS = 250  # Of each trial.
_TOLERATED_ERRORS = {"p50": 0.1, "p99": 0.2}
_TOLERATED_SPREAD = 0.03  # Of the speed from trial to trial. More may be a cost that the model lacks, and not noise.
_USUAL_SPREAD = 0.012


class Prediction(NamedTuple):
    """How a setting does under one load."""

    load: float
    slo_ratio: float
    throughput_rps: float


@dataclass(frozen=True, kw_only=True)
class TwinSimulation:
    """Every run has the same requests and the same luck, so settings differ by their knobs alone."""

    plan: StudyPlan
    engine: TwinEngine
    lengths: Counts  # Of requests that were measured.
    requests: int

    def slowed(self, log_slowness: float) -> "TwinSimulation":
        return replace(self, engine=self.engine.slowed(math.exp(log_slowness)))

    def predict(self, knobs: Knobs, load: float) -> Prediction:
        traffic = self._traffic(load)
        timings, users = self._replay(knobs, traffic), traffic.concurrency or 0
        steady = slice(edge := min(users, self.requests // 4), self.requests - edge)
        records = timings.as_records(traffic).where(steady)
        slo_ratios = [
            sample.percentile(each.percentile / 100) / each.limit_s
            for each in self.plan.slo
            if (sample := judged_sample([records], each))
        ]
        return Prediction(load, max([1e-3, *slo_ratios]), users / float(records["e2e_s"].mean()) if users else load)

    def knee(self, knobs: Knobs, near: float) -> Prediction:
        """The load that leaves just the aimed headroom. The inverse of an SLO ratio is about linear in the load."""
        loads = self.plan.load_dimension
        assert loads
        highest = min(loads.highest, self.requests / 4) if self.is_closed else loads.highest
        steepness = 0.8 if self.is_closed else 4.0
        below: Prediction | None = None
        above: Prediction | None = None
        for _ in range(_MOST_RUNS):
            near = max(min(round(near) if self.is_closed else near, highest), loads.lowest)
            if near in (each.load for each in (below, above) if each):
                break
            prediction = self.predict(knobs, near)
            below, above = (prediction, above) if _room(prediction) >= 0 else (below, prediction)
            if abs(_room(prediction)) < _CLOSE_ENOUGH:
                break
            if below and above:
                near = _between(below, above, lambda share: min(max(share, 0.2), 0.8)).load
            else:
                near *= min(max((1 + _room(prediction)) ** (1 / steepness), 0.4), 2.5)
                steepness /= 1.5
        if below and above:
            return _between(below, above, lambda share: share)
        return prediction if below else prediction._replace(throughput_rps=self.rough_capacity_rps(prediction))

    def capacity_rps(self, knobs: Knobs, knee: Prediction) -> float:
        """Under open arrivals, a loose limit would hide a backlog that grows slowly."""
        if self.is_closed:
            return knee.throughput_rps
        first_s, filled = self._replay(knobs, self._traffic(math.inf)).first_s, self.requests // 5
        saturation_rps = (len(first_s) - filled) / max(float(first_s[-1] - first_s[filled]), 1e-9)
        return min(knee.throughput_rps, _BELOW_SATURATION * saturation_rps)

    def rough_capacity_rps(self, prediction: Prediction) -> float:
        """From one run, good enough to rank settings under the same load."""
        room = _AIMED_SLO_RATIO / prediction.slo_ratio
        return float(prediction.throughput_rps * room ** (0.1 if self.is_closed and room > 1 else 0.25))

    def settings(self, knobs: Knobs) -> EngineSettings:
        return self.engine.settings_for(modelled_part(self.plan.own_knobs | knobs))

    @property
    def is_closed(self) -> bool:
        return "rate" not in self.plan.start

    def _traffic(self, load: float) -> ReplayTraffic:
        rng, asked = np.random.default_rng(self.plan.load.seed), self.plan.load
        lengths = rng.permutation(np.resize(self.lengths, (self.requests, 3)))
        if self.is_closed:
            reply_s = float(lengths[:, 1].mean()) * self.engine.profile.step_s
            sent_s = np.arange(self.requests) * reply_s / load
            return ReplayTraffic(sent_s=sent_s, lengths=lengths, concurrency=int(load))
        gaps = np.ones(self.requests)
        if self.plan.has_random_arrivals:
            gaps = rng.gamma(asked.burstiness if asked.arrivals == "gamma" else 1, size=self.requests)
        return ReplayTraffic(sent_s=np.cumsum(gaps / gaps.mean()) / load, lengths=lengths)

    def _replay(self, knobs: Knobs, traffic: ReplayTraffic) -> Timings:
        profile, settings = self.engine.profile, self.settings(knobs)
        return replay(traffic, profile, settings, awaited=self.requests, times_gaps=_judges_gaps(self.plan))


@dataclass(frozen=True, kw_only=True)
class Surrogate:
    """A twin that reproduces some trials, allowing each a speed of its own."""

    plan: StudyPlan
    engine: TwinEngine
    lengths: Counts
    slowness: list[tuple[Trial, float]]  # Logarithms, against the twin.
    spread: float

    def simulation(self, requests: int) -> TwinSimulation:
        return TwinSimulation(plan=self.plan, engine=self.engine, lengths=self.lengths, requests=requests)


def fit_surrogate(plan: StudyPlan, trials: list[Trial], *, lengths_from: list[Trial]) -> Surrogate | None:
    stretches = [trial.stretch for trial in trials if trial.stretch]
    # What sessions hit depends on the load and the memory, which a replay with the trials' hits cannot foresee.
    if sum(each.count for each in stretches) < _FEWEST_REQUESTS or any(each.traffic.followed_by for each in stretches):
        return None
    try:
        engine = identify_roughly([each.split(min(_FITTED_REQUESTS / each.count, 1))[0] for each in stretches])
    except (ValueError, RuntimeError):  # SciPy's solvers found nothing. The study goes on without a twin.
        return None
    matches = [_matched_speed(engine, each, times_gaps=_judges_gaps(plan)) for each in stretches]
    weights = np.sqrt([each.count for each in stretches])
    errors = [_misfit(plan, each, timings) for each, (_, timings) in zip(stretches, matches, strict=True)]
    logs = np.array([log for log, _ in matches])
    mean = float(np.average(logs, weights=weights))
    spread = math.sqrt((float(((logs - mean) ** 2).sum()) + 2 * _USUAL_SPREAD**2) / (len(logs) + 1))
    if not (spread <= _TOLERATED_SPREAD and np.average(errors, weights=weights) <= 1):
        return None
    return Surrogate(
        plan=plan,
        engine=engine.slowed(math.exp(mean)),
        lengths=_lengths(lengths_from),
        slowness=list(zip(trials, (logs - mean).tolist(), strict=True)),
        spread=spread,
    )


def _lengths(trials: list[Trial]) -> Counts:
    """Probes share their requests, which must not count many times over. A trial cut short has lost its longest."""
    kept = [(trial, trial.stretch) for trial in sorted(trials, key=lambda trial: trial.count) if trial.stretch]
    whole = [(trial, each) for trial, each in kept if trial.report["requests"]["ok"] == trial.count]
    by_seed = {trial.proposal.load.seed: each for trial, each in whole or kept}
    return np.concatenate([each.traffic.lengths[np.flatnonzero(each.scored)] for each in by_seed.values()])


def _misfit(plan: StudyPlan, stretch: Stretch, timings: Timings) -> float:
    """The worst error in what the SLO rests on, as a share of what is tolerated."""
    names = {"tpot_p50", "e2e_p50", *(f"{each.metric.removesuffix('_per_token')}_p99" for each in plan.slo)}
    figures = [figure for figure in check(stretch, timings).figures if figure.name in names]
    return max(abs(figure.error) / _TOLERATED_ERRORS[figure.name[-3:]] for figure in figures)


def _judges_gaps(plan: StudyPlan) -> bool:
    return any(each.metric in GAP_METRICS for each in plan.slo)


def _matched_speed(engine: TwinEngine, stretch: Stretch, *, times_gaps: bool) -> tuple[float, Timings]:
    """The logarithm of the slowness at which a replay has the trial's typical e2e, and that replay."""
    wanted = np.log(latencies_s(stretch, stretch.measured)["e2e"]).mean()
    tried: list[tuple[float, float, Timings]] = []
    log, slope = 0.0, 3.0
    for _ in range(3):
        timings = engine.slowed(math.exp(log)).replay(stretch, times_gaps=times_gaps)
        error = float(np.log(latencies_s(stretch, timings)["e2e"]).mean() - wanted)
        if tried and log != tried[-1][1]:
            slope = max((error - tried[-1][0]) / (log - tried[-1][1]), 1.0)
        tried.append((error, log, timings))
        if abs(error) < 0.005:
            break
        log -= min(max(error / slope, -0.2), 0.2)
    return min(tried, key=lambda each: abs(each[0]))[1:]


def _room(prediction: Prediction) -> float:
    return _AIMED_SLO_RATIO / prediction.slo_ratio - 1


def _between(below: Prediction, above: Prediction, bounded: Callable[[float], float]) -> Prediction:
    share = bounded(_room(below) / (_room(below) - _room(above)))
    return Prediction(*(low + share * (high - low) for low, high in zip(below, above, strict=True)))
