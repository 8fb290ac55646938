"""The rate of random arrivals that a setting can take, from the knee of its evenly paced probes and its long trials."""

import math

from tuner.searches.auto.knee import falls_behind
from tuner.trials import Trial

_SAFETY = 1.5  # In standard deviations of the number of requests that arrive while a slow one is served.
_PRIOR_WEIGHT = 1.5  # In long trials.
_AIMED_STRAIN = 0.76  # Random arrivals bring rare bad spells, which most trials lack.
_STEEPNESS = 4.0  # Near a queue's knee, 1% more load is taken to give this many per cent more latency.
_LEAST_STEP, _MOST_STEP = 0.88, 1.1


def safe_rate_rps(*, even_knee_rps: float, slow_reply_s: float, gap_variation: float, trials: list[Trial]) -> float:
    """The square-root staffing rule gives a first estimate, and each trial another. One p99 is too noisy to follow."""
    spare = _SAFETY * gap_variation / math.sqrt(max(even_knee_rps * slow_reply_s, 1))
    total, weights = _PRIOR_WEIGHT * (math.log(even_knee_rps) - spare), _PRIOR_WEIGHT
    for trial in trials:
        asked_rps = trial.proposal.load.rate_rps or 0.0
        step = _LEAST_STEP if falls_behind(trial) else (_AIMED_STRAIN / trial.strain) ** (1 / _STEEPNESS)
        met_rps = math.sqrt(asked_rps * (trial.report["offered_rps"] or asked_rps))  # What arrived is part of its luck.
        total += math.log(met_rps * min(max(step, _LEAST_STEP), _MOST_STEP))
        weights += 1
    return min(math.exp(total / weights), unrefuted_rate_rps(trials))


def unrefuted_rate_rps(long_trials: list[Trial]) -> float:
    """Some way below every rate that missed the SLO, and further below one that collapsed."""
    rates_rps = (
        (trial.proposal.load.rate_rps or 0.0) * (0.92 if trial.strain >= 1.3 or trial.warns("stopped_early") else 0.96)
        for trial in long_trials
        if not trial.within_slo
    )
    return min(rates_rps, default=math.inf)
