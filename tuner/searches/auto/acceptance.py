"""When a trial is good enough to recommend, and when it is enough better than the baseline."""

import math

from benchmarks.reports.objectives import ALPHA
from benchmarks.stats.differences import difference
from benchmarks.stats.quantiles import samples_needed
from tuner.goals import GOALS
from tuner.plan import StudyPlan
from tuner.searches.auto.knee import falls_behind
from tuner.trials import Trial

WORTH_A_CHANGE = 1.015
_ACCEPTED_STRAIN = 0.97
_ACCEPTED_ON_FEW = 0.88
_MANY_REQUESTS = 1000
_WIDE_LEAD = 1.15
_FEW = samples_needed(0.01, ALPHA / 2)  # For an interval of a p99.


def is_sustained(plan: StudyPlan, trial: Trial) -> bool:
    """Within the SLO under the arrivals that were asked for, with no backlog building up."""
    load = trial.proposal.load
    return trial.within_slo and load.arrivals == plan.load.arrivals and not (load.rate_rps and falls_behind(trial))


def passes(plan: StudyPlan, trial: Trial) -> bool:
    """Sustained, with headroom. Under random arrivals most of that is in the chosen rate, given enough requests."""
    accepted = _ACCEPTED_STRAIN
    if plan.has_random_arrivals:
        accepted = 1.0 if trial.within_slo and trial.report["requests"]["ok"] >= _MANY_REQUESTS else _ACCEPTED_ON_FEW
    return is_sustained(plan, trial) and trial.strain <= accepted


def lead_needed(*, rival_lacks_knee: bool, tames_bursts: bool) -> float:
    """For a setting to take the lead on its evenly paced probes. Those flatter it, and hide what a burst would do."""
    return WORTH_A_CHANGE * (1.06 if rival_lacks_knee else 1) * (0.92 if tames_bursts else 1)


def beats(plan: StudyPlan, winner: Trial, baseline: Trial) -> bool:
    winner_rps, baseline_rps = winner.proposal.load.rate_rps, baseline.proposal.load.rate_rps
    if plan.goal in ("goodput", "cost") and winner_rps and baseline_rps:  # Both serve what they are offered.
        return winner_rps > WORTH_A_CHANGE * baseline_rps
    goal = GOALS[plan.goal]
    before, after = (goal.figure(trial.report, 1.0) for trial in (baseline, winner))
    if not before or not after:
        return False
    change, lead = difference(*before, *after), goal.merit(winner.report) / (goal.merit(baseline.report) or 1e-12)
    is_open = math.isinf(change.low) or math.isinf(change.high)
    # A p99 of many requests that has no upper bound is too noisy to win on its lead alone.
    if is_open and (plan.goal != "latency" or min(each.report["requests"]["ok"] for each in (baseline, winner)) < _FEW):
        return lead > _WIDE_LEAD
    return change.exceeds_noise and lead > WORTH_A_CHANGE
