"""A confidence interval for events per second."""

import math

import numpy as np
from scipy.special import gammaincinv, stdtrit

from benchmarks.records import Floats

_SLICE_COUNTS = (4, 8)


def rate_interval(times_s: Floats, start_s: float, end_s: float) -> tuple[float, float]:
    """95%, by batch means. Long slices outlast a queue's memory; the wider of two slicings is taken."""
    span_s, count = end_s - start_s, len(times_s)
    if count < 4 * max(_SLICE_COUNTS):  # Too few to slice, so they are taken as Poisson.
        fewest = float(gammaincinv(count, 0.025)) if count else 0.0
        return fewest / span_s, float(gammaincinv(count + 1, 0.975)) / span_s
    margin = 1 / span_s
    for slices in _SLICE_COUNTS:
        rates = np.histogram(times_s, slices, (start_s, end_s))[0] * slices / span_s
        margin = max(margin, float(stdtrit(slices - 1, 0.975) * rates.std(ddof=1)) / math.sqrt(slices))
    return max(0.0, count / span_s - margin), count / span_s + margin
