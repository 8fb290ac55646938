"""Percentiles, interpolated as NumPy and `vllm bench serve` do."""

import math

import numpy as np
from numpy.typing import ArrayLike

from benchmarks.records import Floats

_FEWEST_TO_SAMPLE = 4096
_SAMPLE_STEP = 37
_MARGIN_SIGMAS = 3


def percentiles(values: Floats, ranks: ArrayLike) -> Floats:
    """A few of them; `ranks` go from 0 to 100. It is several times faster than sorting, or than np.percentile."""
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
