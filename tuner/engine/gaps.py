"""The gaps between a simulated reply's chunks, at a cost that does not grow with its tokens.

A histogram is one integer, with a bin's count in each 32 bits. Replies that decode together have the same gaps, so each
takes the difference between the engine's histogram as it ends and as it began.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from benchmarks.record_layout import GAP_BINS_PER_E, GAP_COUNT_BITS, GAP_KNEE_S, MAX_GAP_COUNT, gap_bin

_BITS = 32


@dataclass(slots=True, eq=False)
class Gaps:
    """One reply's."""

    histogram: int = 0
    longest_s: float = math.nan
    longest_ended_s: float = math.nan
    last_chunk_s: float = math.nan
    joined_at: int | None = None  # The engine's histogram at `last_chunk_s`, while it takes part in every step.

    @property
    def counts(self) -> dict[int, int]:
        """By bin."""
        return {number: count for number, count in enumerate(memoryview(self.as_bytes()).cast("I")) if count}

    def as_bytes(self) -> bytes:
        return self.histogram.to_bytes(4 * (self.histogram.bit_length() // _BITS + 1), "little")

    def add_chunks(self, count: int, last_s: float) -> None:
        """Evenly spaced, since the one before."""
        if (gap_s := (last_s - self.last_chunk_s) / count) >= 0:
            self.add(count << _BITS * gap_bin(gap_s), gap_s, last_s)
        self.last_chunk_s = last_s

    def add(self, histogram: int, longest_s: float, longest_ended_s: float) -> None:
        self.histogram += histogram
        if not longest_s <= self.longest_s:
            self.longest_s, self.longest_ended_s = longest_s, longest_ended_s


class StepLog:
    """An engine's steps, as the replies that are decoding see them. Whoever keeps the time calls `end_steps`."""

    def __init__(self) -> None:
        self._steps, self._growth = 1, 0.0
        self._histogram, self._now_s = 0, 0.0
        self._peaks_s: list[float] = []  # The steps that are longer than all later ones...
        self._peaks_ended_s: list[float] = []  # ...and when they ended.

    def begin_steps(self, steps: int, growth: float) -> None:
        """Each is longer than the one before by `growth`, a share of their whole time."""
        self._steps, self._growth = steps, growth

    def end_steps(self, now_s: float) -> None:
        steps, took_s = self._steps, now_s - self._now_s
        growth_s = self._growth * took_s
        last_s = took_s / steps + growth_s * (steps - 1) / 2
        peaks_s, peaks_ended_s = self._peaks_s, self._peaks_ended_s
        while peaks_s and peaks_s[-1] <= last_s:
            del peaks_s[-1], peaks_ended_s[-1]
        peaks_s.append(last_s)
        peaks_ended_s.append(now_s)
        number = gap_bin(last_s)
        while steps > 1 and growth_s:  # From the last step backwards, a bin at a time.
            above = int((last_s - GAP_KNEE_S * math.expm1(number / GAP_BINS_PER_E)) / growth_s) + 1
            if above >= steps:
                break
            self._histogram += above << _BITS * number
            steps, last_s = steps - above, last_s - above * growth_s
            number = gap_bin(last_s)
        self._histogram += steps << _BITS * number
        self._steps, self._growth, self._now_s = 1, 0.0, now_s

    def end_all_but_last(self, last_ends_s: float) -> None:
        if (steps := self._steps) > 1:
            took_s = last_ends_s - self._now_s
            last_s = took_s / steps + self._growth * took_s * (steps - 1) / 2
            self.begin_steps(steps - 1, self._growth * took_s / (took_s - last_s))
            self.end_steps(last_ends_s - last_s)

    def join(self, gaps: Gaps) -> None:
        """It has a chunk now: its first, or its first since it was preempted."""
        gaps.add_chunks(1, self._now_s)
        gaps.joined_at = self._histogram

    def leave(self, gaps: Gaps) -> None:
        if gaps.joined_at is not None and self._now_s > gaps.last_chunk_s:
            peak = bisect_right(self._peaks_ended_s, gaps.last_chunk_s)
            gaps.add(self._histogram - gaps.joined_at, self._peaks_s[peak], self._peaks_ended_s[peak])
            gaps.last_chunk_s = self._now_s
        gaps.joined_at = None


def gap_columns(replies: Sequence[Gaps]) -> dict[str, Any]:
    """As `Records.from_columns` takes them."""
    import numpy as np  # The emulator has no use for it, and starts faster without.

    rows = list(map(Gaps.as_bytes, replies))
    counts, starts = np.frombuffer(b"".join(rows), "<u4"), np.cumsum([0, *map(len, rows)]) // 4
    places = np.flatnonzero(counts != 0)
    sizes = np.diff(np.searchsorted(places, starts))
    entries = (places - np.repeat(starts[:-1], sizes)) << GAP_COUNT_BITS | np.minimum(counts[places], MAX_GAP_COUNT)
    return {
        "gaps": entries.astype("<u4").tobytes(),
        "gap_bins": sizes,
        "max_itl_s": [each.longest_s for each in replies],
    }
