"""The luck of random arrivals. Their process is known, so a run can be checked for its share of the worst bursts."""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from benchmarks.records import Floats

_LOOKS = 2048


class Arrivals(NamedTuple):
    """Requests, or the starts of sessions, in a window that begins at 0."""

    due_s: Floats
    prompt_tokens: Floats
    output_tokens: Floats
    span_s: float
    rate_rps: float  # Of the process, not of this run.
    gap_variance: float  # Over the square of the mean gap: 1 for Poisson arrivals.
    stay_s: float  # How long one stays in the server, on average.

    def work(self, scale_s: float) -> Floats:
        """Of each, 1 on average. Prompts are what queue over short times, and replies count over longer ones."""
        prompt, output = (each / max(each.mean(), 1e-9) for each in (self.prompt_tokens + 1, self.output_tokens + 1))
        return prompt if scale_s < self.stay_s / 2 else (prompt + output) / 2

    def between(self, from_s: Floats, to_s: Floats, work: Floats) -> Floats:
        totals = np.concatenate([[0], work.cumsum()])
        return totals[np.searchsorted(self.due_s, to_s)] - totals[np.searchsorted(self.due_s, from_s)]

    def bad_luck(self, level: float, memory_s: float = 0.0) -> Floats:
        """For each time scale: by how many standard deviations its bursts at that level exceed those of the process."""
        scales_s = [self.stay_s / 12, self.stay_s / 3, self.stay_s, min(2 * self.stay_s, self.span_s / 2)]
        while scales_s[-1] < memory_s:
            scales_s.append(min(2 * scales_s[-1], memory_s))
        return np.array([self._burst(level, scale_s) for scale_s in scales_s]) - ndtri(level)

    def _burst(self, level: float, scale_s: float) -> float:
        last_s = self.span_s - self.stay_s / 4  # A burst at the very end would show in no request of the window.
        if self.span_s < 1.5 * scale_s or not len(self.due_s):
            return -np.inf
        work, ends_s, mean = self.work(scale_s), np.linspace(scale_s, last_s, _LOOKS), self.rate_rps * scale_s
        burst = float(np.quantile(self.between(ends_s - scale_s, ends_s, work), level))
        shape = mean / (float(work.var()) + self.gap_variance)  # Wilson and Hilferty's: a gamma's cube root is normal.
        return float(3 * shape**0.5 * ((burst / mean) ** (1 / 3) - 1 + 1 / (9 * shape)))
