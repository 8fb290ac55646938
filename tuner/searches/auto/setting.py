"""One setting of the engine's knobs, and what its trials say about it: its score, and the load that it can take."""

import copy
import math

from benchmarks.engines.knobs import Knobs
from tuner.goals import GOALS
from tuner.plan import StudyPlan
from tuner.searches.auto.knee import Curve, falls_behind
from tuner.trials import Trial

_SAFETY = 1.5  # In standard deviations of the number of requests that arrive while a slow one is served.
_PRIOR_WEIGHT = 1.5  # In long trials.
_AIMED_RANDOM_SLO_RATIO = 0.76  # Random arrivals bring rare bad spells, which most trials lack.
_STEEPNESS = 4.0  # Near a queue's knee, 1% more load is taken to give this many per cent more latency.
_LEAST_STEP, _MOST_STEP = 0.88, 1.1

SEARCH_SLO_RATIO = 0.95  # Settings are compared at this share of the limit...
_AIMED_SLO_RATIO = 0.92  # ...and the winner's load is chosen for this one, which leaves headroom.
_BELOW_A_CRASH = 0.8


class Setting:
    """Methods that take `reply_tokens` want the mean reply length over the whole study."""

    def __init__(self, plan: StudyPlan, knobs: Knobs) -> None:
        self._plan, self._loads, self.knobs = plan, plan.load_dimension, knobs
        self.curve = Curve(self._loads, plan.sessions) if self._loads else None
        self.trials: list[Trial] = []
        self.failed = False
        self.ceiling = math.inf  # No higher load is recommended: one was refuted.

    def add(self, trial: Trial) -> None:
        self.trials.append(trial)
        if trial.failed:
            # A server that dies only above loads that it has served is still of use below them.
            died_above = self.served and self.load_of(trial) > max(map(self.load_of, self.served))
            self.failed |= not died_above
            self.ceiling = min(self.ceiling, _BELOW_A_CRASH * self.load_of(trial))
        # Under random arrivals the curve is of evenly paced probes, with which long trials cannot be mixed.
        is_apart = (
            self._plan.has_random_arrivals
            and trial.proposal.role != "probe"
            and (_is_long(trial) or len(self.trials) > 1)
        )
        if self.curve and trial.count and not is_apart:
            self.curve.add(trial)

    def variant(self, changes: Knobs) -> "Setting":
        """A setting that should behave as this one does, and starts from its curve."""
        other = Setting(self._plan, self.knobs | changes)
        other.curve = copy.deepcopy(self.curve)
        return other

    def at(self, load: float) -> Knobs:
        return self._plan.start | self.knobs | ({self._loads.name: load} if self._loads else {})

    def load_of(self, trial: Trial) -> float:
        return float(trial.knobs[self._loads.name]) if self._loads else 0.0

    @property
    def served(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.count]

    @property
    def lacks_even_knee(self) -> bool:
        """It was probed only under random arrivals, for a twin."""
        probes = [trial for trial in self.served if trial.proposal.role == "probe"]
        return self._plan.has_random_arrivals and {trial.proposal.load.arrivals for trial in probes} == {
            self._plan.load.arrivals
        }

    def most_telling_trial(self) -> Trial | None:
        """The trial that best shows what holds the setting back: its highest load short of a collapse."""
        near = [trial for trial in self.served if trial.slo_ratio < 2.5]
        return max(near, key=self.load_of) if near else min(self.served, key=self.load_of, default=None)

    def knee(self, reply_tokens: float) -> float:
        if not (self.curve and self._loads):
            return 0.0
        return self._loads.at_most(
            min(self.curve.best_load(SEARCH_SLO_RATIO, mean_output_tokens=reply_tokens), self.ceiling)
        )

    def score(self, reply_tokens: float) -> float:
        """What it would give for the goal at its best load, scaled down by any distance from the SLO."""
        if not self.served:
            return 0.0
        if not (self.curve and self._loads):
            return self._score_at_given_load(max(self.served, key=lambda trial: trial.count))
        load = self.knee(reply_tokens)
        score = self.curve.rate_at(load, reply_tokens)
        if self._plan.goal == "energy":
            nearest_first = sorted(self.served, key=lambda trial: abs(self.load_of(trial) - load))
            score /= next(
                filter(None, ((each.report["energy"] or {}).get("mean_watts") for each in nearest_first)), math.inf
            )
        return score * (_shortfall(self.curve.slo_ratio_at(load)) if load == self._loads.lowest else 1)

    def safe_load(self, reply_tokens: float) -> float:
        """The load to recommend, with headroom."""
        if not (self.curve and self._loads):
            return 0.0
        long_trials = [trial for trial in self.served if _is_long(trial)]
        if self._plan.has_random_arrivals:
            load = self._safe_random_rate(
                self.curve,
                [each for each in long_trials if self.load_of(each) < self._loads.highest or not each.within_slo],
            )
        else:
            curve = self.curve
            if long_trials and all(trial.slo_ratio < 1 for trial in long_trials):  # Then no short probe holds it back.
                curve = Curve(self._loads, self._plan.sessions)
                for trial in long_trials:
                    curve.add(trial)
            # Short probes can show a plateau that is only noise, so the first long trial goes up to the knee.
            load = curve.best_load(_AIMED_SLO_RATIO, mean_output_tokens=reply_tokens, trusts_plateau=bool(long_trials))
        return self._loads.at_most(min(load, self.ceiling))

    def highest_rate_rps(self) -> float:
        """However much a twin promises: near what was tried, and below what was refuted."""
        long_trials = [trial for trial in self.served if _is_long(trial)]
        near_tried_rps = (1.12 if long_trials else 1.3) * max(map(self.load_of, self.served))
        return min(near_tried_rps, _unrefuted_rate_rps(long_trials), self.ceiling)

    def _safe_random_rate(self, curve: Curve, long_trials: list[Trial]) -> float:
        answered = [trial for trial in self.served if trial.report["e2e_ms"]]
        near = min(answered, key=lambda trial: abs(math.log(trial.slo_ratio)), default=None)
        load = self._plan.load
        return _safe_rate_rps(
            even_knee_rps=curve.load_at(1.0),
            slow_reply_s=near.report["e2e_ms"]["p99"] / 1000 / min(near.slo_ratio, 1) if near else 0,
            gap_variation=load.burstiness**-0.5 if load.arrivals == "gamma" else 1,
            trials=long_trials,
        )

    def _score_at_given_load(self, trial: Trial) -> float:
        if self._plan.goal in ("energy", "latency"):
            merit = GOALS[self._plan.goal].merit(trial.report)
        elif trial.proposal.load.concurrency is None:
            merit = 1 / trial.slo_ratio  # Every setting completes a given open load, so the most headroom is best.
        else:
            merit = trial.report["throughput_rps"] or 0.0
        is_overloaded = trial.proposal.load.rate_rps and falls_behind(trial)  # A longer trial would be far worse.
        return merit * _shortfall(max(trial.slo_ratio, 1) * 2 if is_overloaded else trial.slo_ratio)


def _shortfall(slo_ratio: float) -> float:
    return max(slo_ratio / SEARCH_SLO_RATIO, 1) ** -3


def _is_long(trial: Trial) -> bool:
    return trial.proposal.role in ("trial", "confirmation")


def _safe_rate_rps(*, even_knee_rps: float, slow_reply_s: float, gap_variation: float, trials: list[Trial]) -> float:
    """The square-root staffing rule gives a first estimate, and each trial another. One p99 is too noisy to follow."""
    spare = _SAFETY * gap_variation / math.sqrt(max(even_knee_rps * slow_reply_s, 1))
    total, weights = _PRIOR_WEIGHT * (math.log(even_knee_rps) - spare), _PRIOR_WEIGHT
    for trial in trials:
        asked_rps = trial.proposal.load.rate_rps or 0.0
        step = _LEAST_STEP if falls_behind(trial) else (_AIMED_RANDOM_SLO_RATIO / trial.slo_ratio) ** (1 / _STEEPNESS)
        sessions = trial.report.get("sessions")
        arrived_rps = sessions["started_rps"] if sessions else trial.report["offered_rps"]
        met_rps = math.sqrt(asked_rps * (arrived_rps or asked_rps))  # What arrived is part of its luck.
        total += math.log(met_rps * min(max(step, _LEAST_STEP), _MOST_STEP))
        weights += 1
    return min(math.exp(total / weights), _unrefuted_rate_rps(trials))


def _unrefuted_rate_rps(long_trials: list[Trial]) -> float:
    """Some way below every rate that missed the SLO, and further below one that collapsed."""
    rates_rps = (
        (trial.proposal.load.rate_rps or 0.0)
        * (0.92 if trial.slo_ratio >= 1.3 or trial.warns("stopped_early") else 0.96)
        for trial in long_trials
        if not trial.within_slo
    )
    return min(rates_rps, default=math.inf)
