"""Percentiles, interpolated as NumPy and `vllm bench serve` do."""

import numpy as np
from numpy.typing import ArrayLike

from benchmarks.records import Floats


def percentiles(values: Floats, ranks: ArrayLike) -> Floats:
    """`ranks` go from 0 to 100. Sorting is several times faster than the partitioning that np.percentile does."""
    return percentiles_of_sorted(np.sort(values), ranks)


def percentiles_of_sorted(ordered: Floats, ranks: ArrayLike) -> Floats:
    places = np.asarray(ranks) / 100 * (len(ordered) - 1)
    below, above = ordered[np.floor(places).astype(int)], ordered[np.ceil(places).astype(int)]
    return below + places % 1 * (above - below)
