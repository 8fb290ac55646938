"""The gaps of many replies, pooled. They count as far fewer observations: see docs/reference/measurements.md."""

import numpy as np
from numpy.typing import ArrayLike

from benchmarks.record_layout import GAP_BINS_PER_E, GAP_KNEE_S
from benchmarks.records import Floats
from benchmarks.stats.quantiles import Sample, design_effect, samples_needed

UNSEEN_SPELL_S = 2.0  # Late gaps come in spells. A run must be long enough to have met those of this length.
_UNFORESEEN_SPELL_S = 1.0  # Where it is known to have met its share of the spells that prompts make.
_SPREAD_ALLOWANCE = 2  # Spells differ in length, so a run that met only short ones understates its own variance.


def gap_edge_s(bins: ArrayLike) -> Floats:
    """Where each bin begins."""
    return GAP_KNEE_S * np.expm1(np.asarray(bins) / GAP_BINS_PER_E)


def observations(replies: float, steps: float, limit_s: float, spell_s: float = UNSEEN_SPELL_S) -> float:
    """Streams share each step's gap, so there are no more of them than steps, or than there was room for spells."""
    return max(1.0, min(replies, steps * min(1.0, limit_s / spell_s)))


def streams_at(times_s: Floats, starts_s: Floats, ends_s: Floats) -> Floats:
    return np.searchsorted(np.sort(starts_s), times_s, "right") - np.searchsorted(np.sort(ends_s), times_s) + 0.0


def count_steps(starts_s: Floats, ends_s: Floats, gaps: Floats) -> float:
    """How many of the replies' gaps are distinct, if all that stream at the same time share theirs."""
    some = slice(None, None, 1 + len(gaps) // 4096)
    streams = np.maximum(streams_at((starts_s[some] + ends_s[some]) / 2, starts_s, ends_s), 1)
    return float(gaps.sum() / np.average(streams, weights=gaps[some])) if len(gaps) else 0.0


class GapSample(Sample):
    """A reply is one observation, whose outcome is its share of late gaps. Replies that share steps count for less."""

    def __init__(
        self, counts: Floats, *, longest_s: float, replies: float = 1, steps: float = 1, total_s: float = 0
    ) -> None:
        """`counts` has a row for each bin, then one for infinite gaps, and a column for each block of requests."""
        bins = np.flatnonzero(counts.any(axis=1))
        places = np.where(bins < len(counts) - 1, bins, np.inf) + np.array([[0], [0.5], [1]])
        edges_s = gap_edge_s(places)
        self._lows, self._sorted, self._highs = np.where(np.isinf(places), np.inf, np.fmin(edges_s, longest_s))
        totals, is_finite = counts[bins].sum(axis=1), np.isfinite(self._sorted)
        self._ends = totals.cumsum()
        self._from_bin = np.vstack([counts[bins[::-1]].cumsum(axis=0)[::-1], np.zeros(counts.shape[1])])
        self.count, self.finite_count = round(self._ends[-1]), round(totals[is_finite].sum())
        self._requests, self._steps = replies, steps
        self.max = float(self._highs.max(where=is_finite, initial=0))
        # The replies' own durations give the mean exactly, unless they hold more than gaps.
        least_s, most_s = (edges[is_finite] @ totals[is_finite] for edges in (self._lows, self._highs))
        self.mean = float(np.clip(total_s, least_s, most_s)) / max(self.finite_count, 1)

    def percentiles(self, ranks: ArrayLike) -> Floats:
        places = np.asarray(ranks) / 100 * (self.finite_count - 1)
        below, above = (self._sorted[np.searchsorted(self._ends, f(places), "right")] for f in (np.floor, np.ceil))
        return below + places % 1 * (above - below)

    def misses(self, limit: float) -> int:
        return round(self._late(self._sorted, limit).sum())

    def _share_above(self, limit: float, *, surely: bool = False) -> float:
        return float(self._late(self._lows if surely else self._highs, limit).sum() / self._from_bin[0].sum())

    def _effect(self, limit: float) -> float:
        late, gaps = self._late(self._highs, limit), self._from_bin[0]
        share = late.sum() / gaps.sum()
        return design_effect((late - share * gaps) / gaps.mean(), share, _SPREAD_ALLOWANCE * self._requests / len(gaps))

    def _observations(self, limit: float) -> float:
        return observations(self._requests, self._steps, limit, self._spell_s)

    @property
    def _spell_s(self) -> float:
        return _UNFORESEEN_SPELL_S if self.allowance else UNSEEN_SPELL_S

    def _least_bound(self, level: float, alpha: float) -> float:
        needed = samples_needed(1 - level, alpha)
        return self._spell_s * needed / self._steps if min(self._requests, self._steps) >= needed else np.inf

    def _ranked(self, level: float, *, below: bool = False) -> float:
        place = np.searchsorted(self._ends, level * self._ends[-1], "right" if below else "left")
        return float((self._lows if below else self._highs)[min(place, len(self._ends) - 1)])

    def _late(self, edges_s: Floats, limit: float) -> Floats:
        return self._from_bin[np.searchsorted(edges_s, limit, "right")]
