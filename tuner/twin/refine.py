"""Improves a profile with the scheduler in the loop: Gauss-Newton, with steps wide enough to see past its jumps."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import lsq_linear

from benchmarks.records import Floats
from tuner.twin.scoring import Judge, Scored

_DAMPINGS = (0.03, 0.3, 1.0)
_EXACT = 1e-7


class Free(NamedTuple):
    """A field of the profile that may move."""

    name: str
    unit: float  # A change that would about double some latency.
    lowest: float = 0.0
    highest: float = np.inf
    # A cost that weighs on all steps alike can hardly be told from the step's own. So it is tried in exchange for
    # this much of `step_s` a unit, and this many times further.
    displaces_s: float = 0.0
    reach: float = 1.0


def refine(judge: Judge, best: Scored, free: Sequence[Free], *, spans: Sequence[float]) -> Scored:
    """One round for each span, which is the share of its unit by which each field is tried. `step_s` comes first."""
    for span in spans:
        if best.loss < _EXACT:
            break
        best = _round(judge, best, free, span)
    return best


def _round(judge: Judge, start: Scored, free: Sequence[Free], span: float) -> Scored:
    units, lowest, highest, displaces_s, reach = (np.array(column) for column in list(zip(*free, strict=True))[1:])
    here = np.array([getattr(start.engine.profile, each.name) for each in free])
    down, up = (lowest - here) / units, (highest - here) / units

    def score(move: Floats) -> Scored:
        values = np.clip(here + move * units, lowest, highest).tolist()
        changes = {each.name: value for each, value in zip(free, values, strict=True)}
        return judge.score(start.engine.with_profile(**changes))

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
