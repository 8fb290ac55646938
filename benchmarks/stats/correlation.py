"""How many neighbouring requests count as one independent observation."""

import numpy as np

from benchmarks.records import Mask

_MAX_BLOCKS = 4096


def design_effect(flags: Mask) -> float:
    """By what factor correlation widens the variance of the share of `flags`, given in the order due. At least 1.

    It is the integrated autocorrelation time, summed over Geyer's initial positive sequence.
    """
    count, share = len(flags), float(np.mean(flags)) if len(flags) else 0.0
    if count < 8 or share in (0.0, 1.0):
        return 1.0
    size = -(-count // _MAX_BLOCKS)
    blocks = flags[: count - count % size].reshape(-1, size).mean(axis=1)
    spectrum = np.fft.rfft(blocks - blocks.mean(), 2 * len(blocks))
    covariances = np.fft.irfft(spectrum * spectrum.conj())[: len(blocks) // 2 * 2] / len(blocks)
    pairs = covariances.reshape(-1, 2).sum(axis=1)
    leading = pairs[: int(np.argmax(pairs <= 0))] if (pairs <= 0).any() else pairs
    long_run_variance = 2 * np.minimum.accumulate(leading).sum() - covariances[0]
    return max(1.0, float(size * long_run_variance / (share * (1 - share))))
