"""A rollout's guard: whether what was seen of the new settings meets the SLO.

It looks up to three times, each time at all that it has seen. The looks share a 5% chance of a wrong `met`.
"""

import math
from collections.abc import Sequence

import numpy as np

from benchmarks.monitoring.histograms import Lateness
from benchmarks.records import Records
from benchmarks.reports.comparison import averaged, regressions, why_no_evidence
from benchmarks.reports.objectives import ALPHA, INCONCLUSIVE, MET, MISSED, verdict_on, worst
from benchmarks.reports.summary import Report
from benchmarks.slo import Objective, Slo
from benchmarks.stats.quantiles import effective_count, samples_needed, share_lower, share_upper
from tuner.trials import EarlyStopRule

LOOK_LENGTHS = (1, 1, 2)  # In multiples of the watch that was asked for.
FEWEST_REQUESTS = 30  # Of real traffic, for it to count as seen.
WORSE = "worse"
_LOOK_ALPHAS = (0.03, 0.01, 0.01)
_CLEARLY_LOST_MISSES = 20
_CLEARLY_LOST_TIMES_ALLOWED = 20


def ruling(verdict: str, *, is_worse: bool, lacks_comparison: bool) -> str:
    """For rollouts and shifts alike: `missed` and `worse` roll back, and only `met` may promote."""
    if verdict == MISSED:
        return MISSED
    if is_worse:
        return WORSE
    return INCONCLUSIVE if lacks_comparison else verdict


def early_stop_rule(slo: Slo) -> EarlyStopRule:
    """Users feel a bad change for as long as it is watched, so a plain failure does not wait for the look's end."""
    allowed_share = max(objective.allowed_share for objective in slo)
    return EarlyStopRule(misses=_CLEARLY_LOST_MISSES, share=_CLEARLY_LOST_TIMES_ALLOWED * allowed_share)


def requests_needed(slo: Slo, look: int) -> int:
    """For `met`, if none is late."""
    return max(samples_needed(objective.allowed_share, _alpha(look)) for objective in slo)


def probe_verdict(seen: Sequence[Records], slo: Slo, look: int) -> str:
    """`seen` holds the requests due in each look's window. Drift between them is no doubt, if each is `met` alone."""

    def verdict(parts: Sequence[Records]) -> str:
        return worst([verdict_on(parts, objective, _alpha(look)) for objective in slo]) or INCONCLUSIVE

    return MET if len(seen) > 1 and all(verdict([each]) == MET for each in seen) else verdict(seen)


def compare_turns(old: Sequence[Report], new: Sequence[Report]) -> tuple[list[str], str]:
    """How the new settings are worse, and why that cannot be told. `new[i]` ran between `old[i]` and `old[i + 1]`.

    A steady drift moves a turn as much as the mean of the two around it. A passing one is told from a regression by
    leaving out each turn of the new settings in turn.
    """

    def sides(turns: set[int]) -> tuple[Report, Report]:
        around = turns | {turn + 1 for turn in turns}
        return averaged([old[turn] for turn in sorted(around)]), averaged([new[turn] for turn in sorted(turns)])

    if len(turns := set(range(min(len(new), len(old) - 1)))) < 2:
        return [], "Too few turns gave usable measurements."
    worse = regressions(*sides(turns))
    if worse and not all(regressions(*sides(turns - {turn})) for turn in turns):
        return [], "They were worse in some turns only."
    return worse, why_no_evidence(*sides(turns))


def is_plainly_late(slices: Sequence[Lateness], objective: Objective) -> bool:
    """`early_stop_rule`, for real traffic."""
    rule, requests = early_stop_rule((objective,)), sum(each.requests for each in slices)
    return sum(each.surely_late for each in slices) >= max(rule.misses, rule.share * requests)


def traffic_verdict(slices: Sequence[Lateness], objective: Objective, look: int) -> str:
    """From a server's histogram, in short slices of time. Late requests come in spells, so they count for less."""
    low, high = late_share_bounds(slices, _alpha(look))
    return MET if high <= objective.allowed_share else MISSED if low > objective.allowed_share else INCONCLUSIVE


def traffic_got_worse(before: Sequence[Lateness], after: Sequence[Lateness]) -> bool:
    return late_share_bounds(after, ALPHA / 2)[0] > late_share_bounds(before, ALPHA / 2)[1]


def late_share_bounds(slices: Sequence[Lateness], alpha: float) -> tuple[float, float]:
    if not (busy := [each for each in slices if each.requests]):
        return 0.0, 1.0
    requests, surely, perhaps = (np.array(column, float) for column in zip(*busy, strict=True))
    return (
        share_lower(surely.sum() / requests.sum(), _independent(surely, requests), alpha),
        share_upper(perhaps.sum() / requests.sum(), _independent(perhaps, requests), alpha),
    )


def _independent(late: np.ndarray, requests: np.ndarray) -> float:
    total, share = requests.sum(), late.sum() / requests.sum()
    if share in (0, 1) or len(requests) < 2:
        return float(total)
    spread = ((late - share * requests) ** 2).sum() * len(requests) / (len(requests) - 1)
    return effective_count(math.ceil(total), max(spread / (total * share * (1 - share)), 1.0))


def _alpha(look: int) -> float:
    """`look` counts from 0."""
    return _LOOK_ALPHAS[min(look, len(_LOOK_ALPHAS) - 1)]
