"""Random and grid search, which learn nothing from their trials."""

import math
from collections.abc import Iterable
from itertools import product
from random import Random

from benchmarks.engines.knobs import Knobs
from tuner.searches.base import Proposals, Search
from tuner.space import Dimension

_MAX_DRAWS = 2000
_MOST_LEVELS = 8


class RandomSearch(Search):
    def propose(self) -> Proposals:
        yield self.trial_of(self.plan.start, "The baseline.")
        rng = Random(self.plan.load.seed)
        for _ in range(_MAX_DRAWS):
            knobs = self.plan.start | {dimension.name: dimension.draw(rng) for dimension in self.plan.space}
            if self.allows(knobs) and all(trial.knobs != knobs for trial in self.trials):
                yield self.trial_of(knobs, "Drawn at random.")
        self.ending = "Every mix of values has been drawn."


class Grid(Search):
    """As fine as the budget allows. The load varies fastest, since it needs no restart."""

    def propose(self) -> Proposals:
        first = yield self.trial_of(self.plan.start, "The baseline.")
        measuring_s = first.outcome.measuring_s
        levels = next((n for n in range(_MOST_LEVELS, 2, -1) if self._cost_s(n, measuring_s) <= self.left_s), 2)
        settings = list(self._points(self.plan.engine_space, levels))
        Random(self.plan.load.seed).shuffle(settings)  # A grid that the budget cuts short still covers every knob.
        for setting, load in product(settings, self._points(filter(None, [self.plan.load_dimension]), levels)):
            knobs = self.plan.start | setting | load
            if knobs != self.plan.start and self.allows(knobs):
                yield self.trial_of(knobs, f"The next point of a grid with up to {levels} values for each knob.")
        self.ending = "The whole grid was measured."

    def _cost_s(self, levels: int, measuring_s: float) -> float:
        sizes = {dimension.name: len(dimension.choices) or levels for dimension in self.plan.space}
        settings = math.prod(sizes[dimension.name] for dimension in self.plan.engine_space)
        return settings * self.restart_s + math.prod(sizes.values()) * measuring_s

    @staticmethod
    def _points(space: Iterable[Dimension], levels: int) -> list[Knobs]:
        """With so few levels, the middles of equal parts of a range say more than its ends."""
        axes = {
            dimension.name: dimension.choices
            or dict.fromkeys(dimension.at((level + 0.5) / levels) for level in range(levels))
            for dimension in space
        }
        return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
