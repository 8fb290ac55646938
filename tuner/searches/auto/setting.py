"""One setting of the engine's knobs, and what its own trials say of it without a twin: its score, and its safe load."""

import math

from benchmarks.engines.knobs import Knobs
from benchmarks.engines.parallelism import PARALLEL_KNOBS
from tuner.goals import GOALS
from tuner.plan import StudyPlan
from tuner.searches.auto.knee import Curve, falls_behind
from tuner.trials import Trial

_MODELLED_MARK = " Its load was found on"  # `holds` reads it from stored reasons, so these words must stay.
FROM_THE_MODEL = f"{_MODELLED_MARK} the search's model of the server."
SEARCH_SLO_RATIO = 0.95  # Settings are compared at this share of the limit...
_AIMED_SLO_RATIO, _AIMED_AT_RANDOM = 0.92, 0.76  # ...and a load chosen for this. Probes lack a rate's worst spells.
_COLLAPSE = 1.3  # An SLO ratio.
_BELOW_A_CRASH, _BELOW_A_COLLAPSE, _BELOW_A_MISS = 0.8, 0.9, 0.96
_ACCEPTED_SLO_RATIO, _ACCEPTED_ON_FEW, _MANY_REQUESTS = 0.97, 0.88, 1000
_UNAFFORDABLE = 1000  # Times a price.


class Setting:
    """`reply_tokens` is the mean reply length over the whole study."""

    def __init__(self, plan: StudyPlan, knobs: Knobs, trials: list[Trial], reply_tokens: float) -> None:
        self._plan, self._loads, self._reply_tokens = plan, plan.load_dimension, reply_tokens
        self.knobs, self.trials = knobs, trials
        self.served = [trial for trial in trials if trial.count]
        self.judged = [trial for trial in self.served if not (trial.is_glimpse or trial.is_unjudged)]
        # A server that dies only above loads that it has served, or under the user's first, is still of use below.
        died = [trial.load for trial in trials if trial.failed]
        self.failed = bool(died) and min(died) <= min((trial.load for trial in self.served), default=math.inf)
        missed = (
            trial.load * (_BELOW_A_COLLAPSE if trial.slo_ratio > _COLLAPSE else _BELOW_A_MISS)
            for trial in self.judged
            if trial.proposal.role != "probe" and trial.number > 1 and not is_sustained(plan, trial)
            if trial.proposal.role != "proof"
            or trial.slo_ratio > _COLLAPSE
            or not plan.has_random_arrivals  # Its bursts are rare ones.
        )
        self.ceiling = min([*missed, *(_BELOW_A_CRASH * load for load in died)], default=math.inf)
        self.curve = Curve(self._loads, plan.sessions, self.judged) if self._loads and self.judged else None

    def at(self, load: float) -> Knobs:
        loads = {self._loads.name: self._loads.at_most(min(load, self.ceiling))} if self._loads else {}
        return self._plan.start | self.knobs | loads

    def in_role(self, *roles: str) -> list[Trial]:
        return [trial for trial in self.trials if trial.proposal.role in roles and trial.number > 1]

    def holds(self, trial: Trial) -> bool:
        """Sustained, with headroom. A twin shows what one trial cannot, and so do many random arrivals."""
        higher = (each for each in self.in_role("confirmation") if each.load > trial.load)
        if trial.proposal.role == "proof" and trial.within_slo and any(map(self.holds, higher)):
            return True  # A late burst can look like a backlog.
        is_shown = _MODELLED_MARK in trial.proposal.why or trial.report.get("verdict") == "met"
        if is_shown or not self._loads or trial.load <= self._loads.lowest:
            return is_sustained(self._plan, trial)
        accepted = _ACCEPTED_SLO_RATIO
        if self._plan.has_random_arrivals:
            accepted = 1.0 if trial.count / self._plan.sessions.turns >= _MANY_REQUESTS else _ACCEPTED_ON_FEW
        return is_sustained(self._plan, trial) and trial.slo_ratio <= accepted

    def most_telling_trial(self) -> Trial:
        """The one that best shows what holds the setting back: its highest load short of a collapse."""
        near = [trial for trial in self.judged or self.served if trial.slo_ratio < 2.5]
        return max(near, key=_load) if near else min(self.served or self.trials, key=_load)

    def knee(self) -> float:
        if self.curve:
            return self.curve.best_load(SEARCH_SLO_RATIO, self._reply_tokens)
        return self.most_telling_trial().load

    def next_load(self) -> float | None:
        """Where a probe would teach the most; None once the knee is known well enough."""
        load = self.curve and self.curve.next_load(SEARCH_SLO_RATIO, self._reply_tokens)
        return load if load and load <= self.ceiling else None

    def score(self) -> float:
        """What it would give for the goal at its best load, scaled down by any distance from the SLO."""
        if self.failed or not self.judged:
            return 0.0
        if not (self.curve and self._loads):
            return self._score_at_given_load(max(self.judged, key=lambda trial: trial.count))
        load = self._loads.at_most(min(self.knee(), self.ceiling))
        score = self.curve.rate_at(load, self._reply_tokens)
        if self._plan.goal == "energy":
            nearest_first = sorted(self.judged, key=lambda trial: abs(trial.load - load))
            watts = ((each.report["energy"] or {}).get("mean_watts") for each in nearest_first)
            score /= next(filter(None, watts), math.inf)
        slo_ratio = self.curve.slo_ratio_at(load) if load == self._loads.lowest else 0.0
        return self.for_its_price(score * _shortfall(slo_ratio), slo_ratio)

    def for_its_price(self, score: float, slo_ratio: float) -> float:
        """No saving makes up for missing the SLO."""
        if not (prices_settings(self._plan) and self.served):
            return score
        return score / self.served[0].dearness / (_UNAFFORDABLE if slo_ratio > 1 else 1)

    def safe_load(self) -> float:
        """With headroom."""
        aim = _AIMED_AT_RANDOM if self._plan.has_random_arrivals else _AIMED_SLO_RATIO
        return self.curve.best_load(aim, self._reply_tokens) if self.curve else self.knee()

    def _score_at_given_load(self, trial: Trial) -> float:
        if self._plan.goal in ("energy", "latency"):
            merit = GOALS[self._plan.goal].merit(trial.report)
        elif trial.proposal.load.concurrency is None:
            # Every setting completes a given open load, so at one price the most headroom is best.
            merit = trial.slo_ratio**-0.05 if prices_settings(self._plan) else 1 / trial.slo_ratio
        else:
            merit = trial.report["throughput_rps"] or 0.0
        is_overloaded = trial.proposal.load.rate_rps and falls_behind(trial)  # A longer trial would be far worse.
        slo_ratio = max(trial.slo_ratio, 1) * 2 if is_overloaded else trial.slo_ratio
        return self.for_its_price(merit * _shortfall(slo_ratio), slo_ratio)


def prices_settings(plan: StudyPlan) -> bool:
    """Its settings differ in their GPUs, and their cost decides."""
    return plan.goal == "cost" and any(each.name in PARALLEL_KNOBS for each in plan.space)


def is_sustained(plan: StudyPlan, trial: Trial) -> bool:
    """Within the SLO under the arrivals that were asked for, with no backlog building up."""
    load = trial.proposal.load
    return trial.within_slo and load.arrivals == plan.load.arrivals and not (load.rate_rps and falls_behind(trial))


def _shortfall(slo_ratio: float) -> float:
    return max(slo_ratio / SEARCH_SLO_RATIO, 1) ** -3


def _load(trial: Trial) -> float:
    return trial.load
