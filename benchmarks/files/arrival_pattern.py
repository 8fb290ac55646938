"""The pattern of an open load whose file names only its rate."""

import math

import numpy as np
from msgspec.structs import replace

from benchmarks.records import Floats
from benchmarks.workloads.spec import BURSTINESS_RANGE, Load

_MOST_CONSTANT_VARIATION = 0.05
_STANDARD_ERRORS = 3  # Of n Poisson gaps, the variation is 1, with a standard error of about 1 / sqrt(n).


def with_arrivals_of(due_s: Floats, load: Load) -> Load:
    """The load with the pattern that fits these times. It stays Poisson unless they rule that out."""
    gaps_s = np.diff(due_s)
    if len(gaps_s) < 2 or not gaps_s.mean():
        return load
    variation = float(gaps_s.std() / gaps_s.mean())
    if variation <= _MOST_CONSTANT_VARIATION:
        return replace(load, arrivals="constant")
    if abs(variation - 1) <= _STANDARD_ERRORS / math.sqrt(len(gaps_s)):
        return load
    return replace(load, arrivals="gamma", burstiness=float(f"{np.clip(variation**-2, *BURSTINESS_RANGE):.2g}"))
