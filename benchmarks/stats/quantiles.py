"""Percentiles of correlated latencies, and bounds on them. docs/reference/measurements.md gives the method."""

import math
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betaincinv

from benchmarks.records import Floats

_FEWEST_TO_SAMPLE = 4096
_SAMPLE_STEP = 37
_MARGIN_SIGMAS = 3
_MAX_BLOCKS = 4096
_BULK_LEVEL = 0.8  # Low enough that every run has many requests above it, from which to judge the correlation.
_SHORT_RUN_PENALTY = 4.0
_TAIL_ALLOWANCE = 1.7
_FEW_SPELLS = 75.0  # With fewer independent spells than this, the run's own spread understates the tail's.
_FURTHEST_BOUND = 3.0  # Times the slowest request. Further out, a bound is the tail model's and no longer the run's.


def percentiles(values: Floats, ranks: ArrayLike) -> Floats:
    """A few, with `ranks` from 0 to 100. As np.percentile and `vllm bench serve` give them, but much faster."""
    if len(values) < _FEWEST_TO_SAMPLE:
        return percentiles_of_sorted(np.sort(values), ranks)
    sample, places = np.sort(values[::_SAMPLE_STEP]), _places(len(values), ranks)
    neighbours = np.array([_neighbours(values, sample, place) for place in places.flat])
    below, above = neighbours.T.reshape(2, *places.shape)
    return below + places % 1 * (above - below)


def percentiles_of_sorted(ordered: Floats, ranks: ArrayLike) -> Floats:
    places = _places(len(ordered), ranks)
    below, above = ordered[np.floor(places).astype(int)], ordered[np.ceil(places).astype(int)]
    return below + places % 1 * (above - below)


def samples_needed(allowed_share: float, alpha: float = 0.05) -> int:
    """With no miss at all: 299 for p99."""
    return math.ceil(math.log(alpha) / math.log1p(-allowed_share))


def share_upper(share: float, count: float, alpha: float) -> float:
    """Clopper and Pearson's one-sided bound, for a count that need not be whole."""
    return 1.0 if share >= 1 else float(betaincinv(share * count + 1, (1 - share) * count, 1 - alpha))


def share_lower(share: float, count: float, alpha: float) -> float:
    return 1 - share_upper(1 - share, count, alpha)


def effective_count(count: float, effect: float) -> float:
    """A run that is short beside its own correlation underestimates it, so the estimate is raised to match."""
    return max(1.0, count / (effect * (1 + _SHORT_RUN_PENALTY * math.sqrt((effect - 1) / count))))


class Sample:
    """Latencies in the order due. A request that failed is infinitely slow."""

    # Set where the run has had its share of bad luck: the factor that allows for what luck leaves unexplained.
    allowance: float | None = None

    def __init__(self, values: Floats, sessions: Floats | None = None) -> None:
        """`sessions` has each one's number, or 0 for none."""
        self.values, self._sorted, self._sessions, self.count = values, np.sort(values), sessions, len(values)
        self._requests: float = len(values)
        self._finite = self._sorted[: np.searchsorted(self._sorted, np.inf)]
        self.finite_count = len(self._finite)
        self.mean, self.max = (float(self._finite.mean()), float(self._finite[-1])) if len(self._finite) else (0.0, 0.0)

    def percentiles(self, ranks: ArrayLike) -> Floats:
        """Of the finite values, as are `mean` and `max`."""
        return percentiles_of_sorted(self._finite, ranks)

    def percentile(self, level: float) -> float:
        return float(self.percentiles(100 * level))

    def misses(self, limit: float) -> int:
        return self.count - int(np.searchsorted(self._sorted, limit, "right"))

    def needed(self, allowed_share: float, limit: float) -> int:
        """The count at which it could be shown to be within the limit."""
        return math.ceil(samples_needed(allowed_share) * self.count / self._observations(limit))

    def upper_bound(self, level: float, alpha: float) -> float:
        """Infinite when there are too few independent requests to give one, as when a queue grows all run."""
        if math.isinf(least := self._least_bound(level, alpha)):
            return math.inf
        value = max(self._ranked(level), least)
        # The slowest request seen is bound enough for a percentile in the bulk.
        beyond = min(self._tail_bound(level, value, alpha), self._ranked(1) if level < _BULK_LEVEL else math.inf)
        bound = max(self._ranked(self._level_bound(level, self._independent(value), alpha)), beyond, least)
        return bound if bound <= _FURTHEST_BOUND * self._ranked(1) else math.inf

    def lower_bound(self, level: float, alpha: float) -> float:
        if self._observations(value := self._ranked(level)) < samples_needed(level, alpha):
            return 0.0
        independent = self._independent(value, at_least=self.bulk_effect)
        return self._ranked(1 - self._level_bound(1 - level, independent, alpha), below=True)

    def is_surely_within(self, level: float, limit: float, alpha: float) -> bool:
        share_is_small = share_upper(self._share_above(limit), self._independent(limit), alpha) <= 1 - level + 1e-12
        return share_is_small and self._tail_bound(level, limit, alpha) <= limit

    def is_surely_beyond(self, level: float, limit: float, alpha: float) -> bool:
        share = self._share_above(limit, surely=True)
        # By Markov's inequality, so large a share is rare however the requests are correlated.
        return share * alpha >= 1 - level - 1e-12 or share_lower(share, self._independent(limit), alpha) > 1 - level

    def _share_above(self, limit: float, *, surely: bool = False) -> float:
        return self.misses(limit) / self.count

    def _effect(self, limit: float) -> float:
        size, late, share = -(-self.count // _MAX_BLOCKS), self.values > limit, self._share_above(limit)
        in_blocks = late[: self.count - self.count % size].view(np.uint8).reshape(-1, size)
        blocks = in_blocks.sum(axis=1, dtype=np.uint32) / size
        effect = design_effect(blocks - blocks.mean(), share, size)
        if self._sessions is not None and 0 < share < 1 and (is_turn := self._sessions > 0).any():
            # A session's turns may be alike, however far apart they are due.
            by_turn = late[is_turn] - share
            by_session = np.bincount(self._sessions[is_turn], by_turn)
            effect += max(0.0, (by_session @ by_session - by_turn @ by_turn) / (self.count * share * (1 - share)))
        return effect

    @cached_property
    def bulk_effect(self) -> float:
        """About how many requests in a row are alike."""
        return self._effect(self._ranked(_BULK_LEVEL))

    def _observations(self, limit: float) -> float:
        """The most that are independent as to that limit, whatever correlation they show."""
        return self.count

    def _least_bound(self, level: float, alpha: float) -> float:
        """The lowest limit for which there are enough observations."""
        return 0.0 if self.count >= samples_needed(1 - level, alpha) else math.inf

    def _independent(self, limit: float, *, at_least: float = 1.0) -> float:
        return min(effective_count(self._requests, max(self._effect(limit), at_least)), self._observations(limit))

    def _tail_bound(self, level: float, limit: float, alpha: float) -> float:
        """The bound for independent requests, moved out along an exponential tail for what correlation hides.

        A queue's worst spells are rare, so a run may hold none and show no miss; its correlation still shows.
        """
        count = self._observations(limit)
        seen_level = self._level_bound(level, count, alpha)
        seen = self._ranked(seen_level)
        if not math.isfinite(seen):
            return math.inf
        independent = min(effective_count(self._requests, self.bulk_effect), count)
        hidden = share_upper(1 - seen_level, independent, alpha) / share_upper(1 - seen_level, count, alpha)
        scale = (self.percentile(0.9) - self.percentile(0.5)) / math.log(5)
        bound = seen + scale * math.log(hidden) * (_TAIL_ALLOWANCE + _FEW_SPELLS / independent)
        return min(bound, seen * self.allowance) if self.allowance else bound

    def _level_bound(self, level: float, independent: float, alpha: float) -> float:
        """The lowest level of the sample that is at or above the true `level`, with confidence 1 - alpha."""
        low, high = 0.0, 1 - level
        for _ in range(24):
            middle = (low + high) / 2
            low, high = (middle, high) if share_upper(middle, independent, alpha) <= 1 - level else (low, middle)
        return 1 - low

    def _ranked(self, level: float, *, below: bool = False) -> float:
        rank = math.floor(level * self.count) if below else math.ceil(level * self.count) - 1
        return float(self._sorted[min(max(rank, 0), self.count - 1)])


def _places(count: int, ranks: ArrayLike) -> Floats:
    return np.asarray(np.asarray(ranks) / 100 * (count - 1))


def _neighbours(values: Floats, sample: Floats, place: float) -> tuple[float, float]:
    """The two values around that place in their order, exactly. The sample only says which are worth sorting."""
    share = place / (len(values) - 1)
    middle, margin = share * len(sample), 2 + _MARGIN_SIGMAS * math.sqrt(len(sample) * share * (1 - share))
    low = sample[int(middle - margin)] if middle >= margin else -np.inf
    high = sample[int(middle + margin)] if middle + margin < len(sample) else np.inf
    is_lower = values < low
    near, skipped = np.sort(values[~is_lower & (values <= high)]), int(np.count_nonzero(is_lower))
    below, above = math.floor(place), math.ceil(place)
    if not skipped <= below <= above < skipped + len(near):  # The sample misled.
        near, skipped = np.sort(values), 0
    return near[below - skipped], near[above - skipped]


def design_effect(blocks: Floats, share: float, size: float) -> float:
    """By what factor correlation widens the variance of a share. At least 1.

    `blocks` are its deviations in blocks of `size` requests, in the order due. The factor is the integrated
    autocorrelation time, summed over Geyer's initial positive sequence.
    """
    if len(blocks) < 8 or share in (0.0, 1.0):
        return 1.0
    spectrum = np.fft.rfft(blocks, 2 * len(blocks))
    covariances = np.fft.irfft(spectrum * spectrum.conj())[: len(blocks) // 2 * 2] / len(blocks)
    pairs = covariances.reshape(-1, 2).sum(axis=1)
    leading = pairs[: int(np.argmax(pairs <= 0))] if (pairs <= 0).any() else pairs
    long_run_variance = 2 * np.minimum.accumulate(leading).sum() - covariances[0]
    return max(1.0, float(size * long_run_variance / (share * (1 - share))))
