"""Scores an engine by how far its replays are from the runs, and improves its profile with the scheduler in the loop.

The method is Gauss-Newton, with steps wide enough to see past the scheduler's jumps.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.optimize import lsq_linear

from benchmarks.errors import Stopped
from benchmarks.records import Floats
from tuner.twin.replay import TwinEngine
from tuner.twin.stretch import Stretch, Timings, latencies_s

_LEVELS = np.array([2, 10, 30, 50, 70, 90, 99])
_LEVEL_WEIGHTS = np.array([0.3, 0.3, 0.3, 1.0, 0.3, 0.4, 1.0])
_IS_HEADLINE = np.isin(_LEVELS, (50, 99))
_USUAL_SCATTER, _SCATTERS = 0.05, (0.004, 0.1)
_REQUEST_WEIGHT = 0.7  # Of all of a run's single requests together, against one percentile.
_OUTLIER = 0.1  # Errors beyond this share count less and less.
_TINY_S = 1e-6

_DAMPINGS = (0.03, 0.3, 1.0)
_EXACT = 1e-7


@dataclass(frozen=True)
class Scored:
    engine: TwinEngine
    log_ratios: Floats  # The logarithm of each predicted figure over the measured one.
    errors: Floats  # The same, weighed.

    @property
    def loss(self) -> float:
        return float(self.errors @ self.errors)


class Scorer:
    """Single requests tell the costs apart. Percentiles still agree where a replay's order of events diverges."""

    def __init__(self, stretches: Sequence[Stretch], should_stop: Callable[[], bool]) -> None:
        self._stretches, self._should_stop = stretches, should_stop
        measured = [each_s for stretch in stretches for each_s in _present_s(stretch, stretch.measured)]
        self._measured, self._counts = _features(measured), [len(each) for each in measured]
        self._is_headline = np.r_[np.zeros(sum(self._counts), bool), np.tile(_IS_HEADLINE, len(measured))]
        self._weigh([_USUAL_SCATTER] * len(measured), stress=1.0)

    def score(self, engine: TwinEngine) -> Scored:
        predicted = []
        for stretch in self._stretches:
            if self._should_stop():
                raise Stopped
            predicted += _present_s(stretch, engine.replay(stretch))
        return self._scored(engine, _features(predicted) - self._measured)

    def calibrate(self, scored: Scored, *, stress: float = 1.0) -> Scored:
        """From now on, single latencies count by how well their kind is predicted, and p50 and p99 `stress` times.

        A TPOT is often exact, where a TTFT depends on the luck of arriving early or late in a step.
        """
        kinds = np.split(scored.log_ratios, np.cumsum(self._counts))[:-1]
        self._weigh([float(np.clip(np.percentile(np.abs(each), 80), *_SCATTERS)) for each in kinds], stress=stress)
        return self._scored(scored.engine, scored.log_ratios)

    def worst_headline(self, scored: Scored) -> float:
        return float(np.abs(scored.log_ratios[self._is_headline]).max())

    def _weigh(self, scatters: list[float], *, stress: float) -> None:
        pairs = zip(self._counts, scatters, strict=True)
        singles = [np.full(count, _REQUEST_WEIGHT * _USUAL_SCATTER / scatter / count**0.5) for count, scatter in pairs]
        levels = np.tile(_LEVEL_WEIGHTS * np.where(_IS_HEADLINE, stress, 1), len(scatters))
        self._weights = np.concatenate([*singles, levels]) / np.sqrt(len(self._stretches))

    def _scored(self, engine: TwinEngine, log_ratios: Floats) -> Scored:
        return Scored(engine, log_ratios, self._weights * log_ratios / (1 + (log_ratios / _OUTLIER) ** 2) ** 0.25)


def _present_s(stretch: Stretch, timings: Timings) -> list[Floats]:
    return [each_s for each_s in latencies_s(stretch, timings).values() if len(each_s)]


def _features(latencies: list[Floats]) -> Floats:
    """The logarithms of all the latencies, then of each kind's percentiles."""
    levels = [np.interp(_LEVELS * (len(each) - 1) / 100, np.arange(len(each)), np.sort(each)) for each in latencies]
    return np.log(np.concatenate([*latencies, *levels]) + _TINY_S)


class FreeField(NamedTuple):
    """A field of the profile that may move."""

    name: str
    unit: float  # A change that would about double some latency.
    lowest: float = 0.0
    highest: float = np.inf
    # A cost that weighs on all steps alike can hardly be told from the step's own. So it is tried in exchange for
    # this much of `step_s` a unit, and this many times further.
    displaces_s: float = 0.0
    reach: float = 1.0


def refine(scorer: Scorer, start: Scored, free: Sequence[FreeField], span: float) -> Scored:
    """One round. `span` is the share of its unit by which each field is tried. `step_s` comes first."""
    if start.loss < _EXACT:
        return start
    units, lowest, highest, displaces_s, reach = (np.array(column) for column in list(zip(*free, strict=True))[1:])
    here = np.array([getattr(start.engine.profile, each.name) for each in free])
    down, up = (lowest - here) / units, (highest - here) / units

    def score(move: Floats) -> Scored:
        values = np.clip(here + move * units, lowest, highest).tolist()
        changes = {each.name: value for each, value in zip(free, values, strict=True)}
        return scorer.score(start.engine.with_profile(**changes))

    moves = np.diag(span * reach)
    moves[1:, 0] = -(span * reach * displaces_s / units[0])[1:]
    for move in moves:
        if ((move < down) | (move > up)).any():
            move[:] = -move if ((-move >= down) & (-move <= up)).all() else np.clip(move, down, up)
    tried = [score(move) for move in moves]
    slopes = (np.linalg.pinv(moves) @ np.array([each.errors - start.errors for each in tried])).T
    for damping in _DAMPINGS:
        rows = np.r_[slopes, damping * span * np.linalg.pinv(moves).T]
        wanted = np.r_[-start.errors, np.zeros(len(free))]
        tried.append(score(lsq_linear(rows, wanted, (np.maximum(down, -1), np.minimum(up, 2)), method="bvls").x))
        if tried[-1].loss < 0.7 * start.loss:
            break
    return min([start, *tried], key=lambda each: each.loss)
