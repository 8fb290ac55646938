"""The gaps between a simulated reply's chunks, at a cost that does not grow with its tokens.

Replies that decode together have the same gaps. So each takes the engine's histogram as it ends, less that as it began.
"""

import math
from array import array
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import repeat, zip_longest
from typing import Any

from benchmarks.record_layout import GAP_BINS, GAP_COUNT_BITS, MAX_GAP_COUNT, gap_at_s

_BIN_ENDS_S = [gap_at_s(number) for number in range(1, GAP_BINS)]
_WRAP = 2**32  # Of an engine's counts. Their differences stay right.


@dataclass(slots=True, eq=False)
class Gaps:
    """One reply's. Its histogram is `after` less `before`, each with 32 bits for every bin up to its last."""

    before: bytes = b""
    after: bytes = b""
    longest_s: float = math.nan
    longest_ended_s: float = math.nan
    last_chunk_s: float = math.nan
    joined_at: bytes | None = None  # The engine's histogram at `last_chunk_s`, while it takes part in every step.

    @property
    def counts(self) -> dict[int, int]:
        """By bin."""
        pairs = enumerate(zip_longest(array("I", self.after), array("I", self.before), fillvalue=0))
        return {number: (after - before) % _WRAP for number, (after, before) in pairs if after != before}

    def add_chunks(self, count: int, last_s: float) -> None:
        """Evenly spaced, since the one before."""
        gap_s, self.last_chunk_s, after = (last_s - self.last_chunk_s) / count, last_s, array("I", self.after)
        _count(after, bisect_right(_BIN_ENDS_S, gap_s), count)
        self.after = after.tobytes()
        if not gap_s <= self.longest_s:
            self.longest_s, self.longest_ended_s = gap_s, last_s


class StepLog:
    """An engine's steps, as the replies that are decoding see them. Whoever keeps the time calls `end_steps`."""

    def __init__(self) -> None:
        self.in_hand = 1, 0.0  # How many steps, and by what share of their whole time each exceeds the one before.
        self._histogram, self._now_s = array("I"), 0.0
        self._peaks_s: list[float] = []  # The steps that are longer than all later ones...
        self._peaks_ended_s: list[float] = []  # ...and when they ended.

    def end_steps(self, now_s: float) -> None:
        steps, growth = self.in_hand
        last_s = now_s - self._now_s if steps else 0.0
        if steps > 1:
            growth_s = growth * last_s
            last_s = last_s / steps + growth_s * (steps - 1) / 2
        peaks_s, peaks_ended_s = self._peaks_s, self._peaks_ended_s
        while peaks_s and peaks_s[-1] <= last_s:
            del peaks_s[-1], peaks_ended_s[-1]
        peaks_s.append(last_s)
        peaks_ended_s.append(now_s)
        number = bisect_right(_BIN_ENDS_S, last_s)
        while steps > 1 and number and last_s - growth_s * (steps - 1) < _BIN_ENDS_S[number - 1]:
            above = min(int((last_s - _BIN_ENDS_S[number - 1]) / growth_s) + 1, steps - 1)  # Backwards, bin by bin.
            _count(self._histogram, number, above)
            steps, last_s = steps - above, last_s - above * growth_s
            number = bisect_right(_BIN_ENDS_S, last_s)
        _count(self._histogram, number, steps)
        self.in_hand, self._now_s = (1, 0.0), now_s

    def end_all_but_last(self, last_ends_s: float) -> None:
        (steps, growth), took_s = self.in_hand, last_ends_s - self._now_s
        if steps > 1:
            last_s = took_s / steps + growth * took_s * (steps - 1) / 2
            self.in_hand = steps - 1, growth * took_s / (took_s - last_s)
            self.end_steps(last_ends_s - last_s)

    def join(self, gaps: Gaps) -> None:
        """It has a chunk now: its first, or its first since it was preempted."""
        if gaps.last_chunk_s < self._now_s:
            gaps.add_chunks(1, self._now_s)
        gaps.joined_at, gaps.last_chunk_s = self._histogram.tobytes(), self._now_s

    def leave(self, gaps: Gaps) -> None:
        before, gaps.joined_at = gaps.joined_at, None
        if before is None or self._now_s <= gaps.last_chunk_s:
            return
        histogram, peak = self._histogram, bisect_right(self._peaks_ended_s, gaps.last_chunk_s)
        if gaps.after:
            histogram = histogram[:]
            for number, count in gaps.counts.items():
                _count(histogram, number, count)
        gaps.before, gaps.after, gaps.last_chunk_s = before, histogram.tobytes(), self._now_s
        if not self._peaks_s[peak] <= gaps.longest_s:
            gaps.longest_s, gaps.longest_ended_s = self._peaks_s[peak], self._peaks_ended_s[peak]


def gap_columns(replies: Sequence[Gaps]) -> dict[str, Any]:
    """As `Records.from_columns` takes them."""
    import numpy as np  # The emulator has no use for it, and starts faster without.

    afters = [each.after for each in replies]
    lengths = list(map(len, afters))
    befores = map(bytes.ljust, [each.before for each in replies], lengths, repeat(b"\0"))
    after, before = (np.frombuffer(b"".join(each), np.uint32) for each in (afters, befores))
    starts, places = np.cumsum([0, *lengths]) // 4, np.flatnonzero(after != before)
    sizes, counts = np.diff(np.searchsorted(places, starts)), np.minimum(after[places] - before[places], MAX_GAP_COUNT)
    entries = (places - np.repeat(starts[:-1], sizes)) << GAP_COUNT_BITS | counts
    longest_s = [each.longest_s for each in replies]
    return {"gaps": entries.astype("<u4").tobytes(), "gap_bins": sizes, "max_itl_s": longest_s}


def _count(histogram: "array[int]", number: int, count: int) -> None:
    try:
        histogram[number] += count
    except (IndexError, OverflowError):
        histogram.frombytes(bytes(4 * max(number + 1 - len(histogram), 0)))
        histogram[number] = (histogram[number] + count) % _WRAP
