"""Live traffic beside the workload that a target was tuned for."""

import math

import msgspec

from benchmarks.monitoring.histograms import Histogram, Tally
from benchmarks.workloads.lengths import Z_99

FEWEST_REQUESTS = 100
_LENGTH_RATIO = 1.5
_KNEE_SHARE = 0.8  # How near to its knee a replica is planned to run.


class Tuning(msgspec.Struct, frozen=True, kw_only=True):
    """What a study's best run measured."""

    study: int
    prompt_tokens: float  # Means.
    output_tokens: float
    rate_rps: float
    knee_rps: float | None  # None if it was measured with other settings, or against another SLO.
    is_closed_loop: bool
    simulated: bool


def find_drifts(tally: Tally, tuning: Tuning, *, replicas: int) -> list[str] | None:
    """None while there are too few requests to say."""
    if tally.requests < FEWEST_REQUESTS:
        return None
    drifts = []
    for key, subject in (("prompt_tokens", "Prompts"), ("output_tokens", "Replies")):
        live, tuned = tally[key].mean, getattr(tuning, key)
        if live and not tuned / _LENGTH_RATIO <= live <= tuned * _LENGTH_RATIO:
            drifts.append(f"{subject} average {live:,.0f} tokens, and it was tuned for {tuned:,.0f}.")
    if (each_rps := (tally.demand_rps or 0) / max(replicas, 1)) > tuning.rate_rps:
        drifts.append(f"A replica gets {each_rps:,.1f} req/s, and it was tuned for up to {tuning.rate_rps:,.1f}.")
    return drifts


def replicas_needed(tally: Tally, tuning: Tuning | None) -> int | None:
    if not (tuning and tuning.knee_rps) or tally.demand_rps is None:
        return None
    return max(1, math.ceil(tally.demand_rps / (_KNEE_SHARE * tuning.knee_rps) - 1e-9))


def lengths_like(histogram: Histogram) -> str | None:
    """Lengths for a workload, with the exact mean and a tail that ends in the bucket of the 99th percentile."""
    tail, mean = histogram.percentile(99), histogram.mean
    if not (tail and mean):
        return None
    longest = math.sqrt(max(tail.low, 1) * (tail.high or max(tail.low, 1)))
    if len(histogram.counts) == 1 or longest <= mean:
        return str(max(1, round(mean)))
    median = mean
    for _ in range(20):
        sigma = min(math.log(longest / median) / Z_99, 2.0)
        median = mean / math.exp(sigma**2 / 2)
    return f"lognormal:{max(1, round(median))},{math.ceil(longest)}"
