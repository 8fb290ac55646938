"""What a twin of the server says about settings: which is best so far, which to try next, and at what rate."""

import math
from dataclasses import dataclass

import numpy as np

from benchmarks.engines.knobs import Knobs, Value
from tuner.plan import StudyPlan
from tuner.searches.auto.setting import Setting
from tuner.searches.auto.surrogate import Prediction, Surrogate, fit_surrogate
from tuner.searches.base import Search
from tuner.trials import Trial

ADVISED_KNOBS = ("spec_width", "max_num_batched_tokens", "max_num_seqs")  # Those that a twin may choose.
_FEWEST_FITTED, _MOST_FITTED = 3, 6  # Trials.
_CLOSE_SPREAD = 0.02
_FEWEST_IN_A_TRIAL = 20
_RANKING_REQUESTS = 1500, 6000  # The fewest and the most...
_TURNOVERS = 8  # ...and otherwise this many times the requests in flight.
_RATE_REQUESTS = 16_000
_SMALL_TOKEN_BUDGET = 1024
_WORTH_A_STEP = 1.004
_MODEL_DOUBT = 0.015  # In the speed.
_SAFETY, _SAFETY_TO_LEARN = 1.6, 0.5  # In standard deviations.
_LEAST_BUDGET_S = 240.0  # To look for knobs on a twin. Of less, fitting would take too large a share.


@dataclass(frozen=True, kw_only=True)
class Advice:
    changes: Knobs
    gain: float  # As a share of the goodput.
    load: float
    foreseen: set[str]  # The knobs that were searched.
    is_close: bool  # The twin matches its trials so well that little else is left to find along those.


class Adviser:
    def __init__(self, surrogate: Surrogate) -> None:
        self._surrogate, self._plan = surrogate, surrogate.plan
        in_flight = max(_in_flight(trial) for trial, _ in surrogate.slowness)
        self._simulation = surrogate.simulation(int(np.clip(_TURNOVERS * in_flight, *_RANKING_REQUESTS)))
        self._knees: dict[str, tuple[Prediction, float]] = {}

    def knows(self, setting: Setting) -> bool:
        return bool(self._slowness(setting))

    def score(self, setting: Setting) -> float:
        """Where its trials were slower than the twin, part of that is taken to be the setting's own doing."""
        logs = self._slowness(setting)
        return self._knee(setting.knobs, _held_load(setting))[1] * math.exp(-sum(logs) / (len(logs) + 1))

    def advice(self, leader: Setting, values: dict[str, list[Value]]) -> Advice:
        """A search along each knob in turn. It begins with the largest batch, since a small one hides other gains."""
        if not any(trial.stretch and trial.stretch.knobs.get("spec_width") for trial, _ in self._surrogate.slowness):
            values = {name: each for name, each in values.items() if name != "spec_width"}  # Drafts must be seen first.
        knee, start_rps = self._knee(leader.knobs, _held_load(leader))
        best = leader.knobs
        if opened := self._allowed(best, "max_num_seqs", values.get("max_num_seqs", []))[-1:]:
            best = opened[0]
        (knee, best_rps), unmoved = self._knee(best, knee.load), 0
        for name in [name for name in ADVISED_KNOBS if name in values] * 2:
            other = self._best_of(self._along(best, name, values), knee.load) or best
            other_knee, other_rps = self._knee(other, knee.load)
            needs_less = name == "max_num_seqs" and other != best and _WORTH_A_STEP * other_rps > best_rps
            if needs_less or other_rps > _WORTH_A_STEP * best_rps:
                best, best_rps, knee, unmoved = other, other_rps, other_knee, 0
            if (unmoved := unmoved + 1) == len(values):
                break
        return Advice(
            changes={name: value for name, value in best.items() if value != leader.knobs.get(name)},
            gain=best_rps / start_rps - 1,
            load=knee.load if self._simulation.is_closed else best_rps,
            foreseen=set(values),
            is_close=self._surrogate.spread < _CLOSE_SPREAD and len(self._surrogate.slowness) == _MOST_FITTED,
        )

    def safe_rate_rps(self, setting: Setting, *, to_learn: bool) -> float:
        """The twin is first slowed to the speed that the server can be relied on for; less so for a trial."""
        logs, lengths = self._slowness(setting), self._surrogate.lengths[:, :2]
        luck_of_lengths = float((lengths.std(axis=0) / lengths.mean(axis=0)).mean()) / math.sqrt(len(lengths))
        doubt = math.hypot(self._surrogate.spread * math.sqrt(1 + 1 / len(logs)), luck_of_lengths, _MODEL_DOUBT)
        simulation = self._surrogate.simulation(_RATE_REQUESTS // (4 if to_learn else 1))
        simulation = simulation.slowed(float(np.mean(logs)) + (_SAFETY_TO_LEARN if to_learn else _SAFETY) * doubt)
        near_rps = 0.95 * self._knee(setting.knobs, _held_load(setting))[1]
        return simulation.capacity_rps(setting.knobs, simulation.knee(setting.knobs, near_rps))

    def _along(self, knobs: Knobs, name: str, values: dict[str, list[Value]]) -> list[Knobs]:
        """Drafts use up a small token budget, so wider ones are also tried with a larger budget."""
        candidates, now = self._allowed(knobs, name, values[name]), self._simulation.settings(knobs)
        larger = [each for each in values.get("max_num_batched_tokens", ()) if float(each) > now.max_num_batched_tokens]
        if name == "spec_width" and larger and now.max_num_batched_tokens <= _SMALL_TOKEN_BUDGET:
            wider = [each for each in candidates if float(each[name]) > now.spec_width]
            candidates += [each | {"max_num_batched_tokens": larger[0]} for each in wider[:3]]
        return candidates

    def _allowed(self, knobs: Knobs, name: str, values: list[Value]) -> list[Knobs]:
        return [knobs | {name: value} for value in values if not self._plan.refusal(knobs | {name: value})]

    def _best_of(self, rising: list[Knobs], load: float) -> Knobs | None:
        """Of values that do about as well, the lowest: it needs the least memory."""
        rates_rps = [self._simulation.rough_capacity_rps(self._simulation.predict(each, load)) for each in rising]
        good = (each for each, rps in zip(rising, rates_rps, strict=True) if _WORTH_A_STEP * rps >= max(rates_rps))
        return next(good, None)

    def _knee(self, knobs: Knobs, near: float) -> tuple[Prediction, float]:
        """And the goodput there."""
        if (key := repr(sorted(knobs.items()))) not in self._knees:
            knee = self._simulation.knee(knobs, near)
            self._knees[key] = knee, self._simulation.capacity_rps(knobs, knee)
        return self._knees[key]

    def _slowness(self, setting: Setting) -> list[float]:
        return [log for trial, log in self._surrogate.slowness if trial.setting == setting.knobs]


class Advisers:
    """Says when a study may ask a twin, and keeps the one that it fitted last. `settings` grows as the study goes."""

    def __init__(self, search: Search, settings: list[Setting]) -> None:
        self._search, self._plan, self._settings = search, search.plan, settings
        self._fitted: tuple[int, Setting, Adviser | None] = 0, settings[0], None

    @property
    def is_needed(self) -> bool:
        return self._finds_knobs_on_a_twin or self._finds_rate_on_a_twin

    def for_knobs(self, *main: Setting) -> Adviser | None:
        return self._adviser(list(main)) if self._finds_knobs_on_a_twin else None

    def for_rate(self, setting: Setting) -> Adviser | None:
        return self._adviser([setting]) if self._finds_rate_on_a_twin else None

    def _adviser(self, main: list[Setting]) -> Adviser | None:
        """A fit takes time from the budget, so the last one is used for as long as it is up to date."""
        trials, first, adviser = self._fitted
        if trials != len(self._search.trials) or not (first is main[0] or (adviser and adviser.knows(main[0]))):
            adviser = _fit_adviser(self._plan, main, [each for each in self._settings[::-1] if each not in main])
            self._fitted = len(self._search.trials), main[0], adviser
        return adviser

    @property
    def _finds_knobs_on_a_twin(self) -> bool:
        is_modelled = any(each.name in ADVISED_KNOBS for each in self._plan.engine_space)
        is_for_goodput = self._plan.goal in ("goodput", "cost")
        return self._suits_a_twin and is_modelled and is_for_goodput and self._plan.budget_s >= _LEAST_BUDGET_S

    @property
    def _finds_rate_on_a_twin(self) -> bool:
        return self._suits_a_twin and self._plan.has_random_arrivals

    @property
    def _suits_a_twin(self) -> bool:
        """It has no queue in the client, which a limit on requests in flight would make, and no sessions."""
        return bool(self._plan.load_dimension) and not self._plan.load.max_in_flight and self._plan.sessions.turns == 1


def _fit_adviser(plan: StudyPlan, main: list[Setting], others: list[Setting]) -> Adviser | None:
    """A model that is wrong for the server as a whole may still describe the main settings, so that is tried too."""
    if not _telling(main[0]):
        return None
    served = [trial for each in main + others for trial in each.served]
    wide, narrow = _chosen(main + others), _chosen(main)
    best = fit_surrogate(plan, wide, lengths_from=served)
    if (not best or best.spread > _CLOSE_SPREAD) and len(narrow) >= _FEWEST_FITTED and narrow != wide:
        both = filter(None, (best, fit_surrogate(plan, narrow, lengths_from=served)))
        best = min(both, key=lambda each: each.spread, default=None)
    return Adviser(best) if best else None


def _chosen(settings: list[Setting]) -> list[Trial]:
    """Above all the first setting's trials, then those of others that differ from it only in what a twin models."""
    alike = [_telling(each) for each in settings if _unmodelled(each) == _unmodelled(settings[0])]
    ranked = [(rank + 0.6 * place, trial) for place, trials in enumerate(alike) for rank, trial in enumerate(trials)]
    return [trial for _, trial in sorted(ranked, key=lambda each: each[0])[:_MOST_FITTED]]


def _telling(setting: Setting) -> list[Trial]:
    """Its trials with records. Long ones near the limit tell the most, and evenly paced ones hide what prompts cost."""

    def remoteness(trial: Trial) -> float:
        is_even = trial.proposal.load.arrivals == "constant"
        return abs(math.log(trial.slo_ratio / 0.9)) - 0.5 * math.log(trial.count) + 0.5 * is_even

    kept = (trial for trial in setting.served if trial.stretch and trial.stretch.count >= _FEWEST_IN_A_TRIAL)
    return sorted(kept, key=remoteness)


def _unmodelled(setting: Setting) -> Knobs:
    return {name: value for name, value in setting.knobs.items() if name not in ADVISED_KNOBS}


def _in_flight(trial: Trial) -> float:
    return float((trial.report["throughput_rps"] or 0) * trial.report["e2e_ms"]["mean"] / 1000)


def _held_load(setting: Setting) -> float:
    loads = [setting.load_of(trial) for trial in setting.served if trial.slo_ratio < 1]
    return max(loads) if loads else 0.8 * min(map(setting.load_of, setting.served))
