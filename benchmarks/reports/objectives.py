"""Records judged against an SLO."""

from typing import Any

import numpy as np

from benchmarks.records import Floats, Mask, Records
from benchmarks.slo import Objective, Slo
from benchmarks.stats.quantiles import Sample, samples_needed

MET, MISSED, INCONCLUSIVE = "met", "missed", "inconclusive"
ALPHA = 0.05


def good_requests(records: Records, slo: Slo) -> Mask:
    """Successful, and within the limit of each metric's highest percentile that applies to it."""
    good = records.ok
    for metric in {objective.metric for objective in slo}:
        limits_s = np.full(len(records), np.inf)
        # The last to apply holds: the highest percentile, and of two limits at one percentile the tighter.
        for objective in sorted(slo, key=lambda each: (each.percentile, -each.limit_s)):
            if objective.metric == metric:
                limits_s[_in_scope(records, objective)] = objective.limit_s
        good &= ~(records.latency_s(metric) > limits_s)
    return good


def judged_latencies_s(records: Records, objective: Objective) -> Floats:
    """A failure is infinitely slow. A reply of one token has no TPOT, and so no say in it."""
    values_s = np.where(records.ok, records.latency_s(objective.metric), np.inf)
    return values_s[_in_scope(records, objective) & ~np.isnan(values_s)]


def judge(records: Records, objective: Objective) -> dict[str, Any]:
    values_s, level, limit_s = judged_latencies_s(records, objective), objective.percentile / 100, objective.limit_s
    misses = int((values_s > limit_s).sum())
    verdict, value_s, upper_s = INCONCLUSIVE, None, np.inf
    if len(values_s):
        sample = Sample(values_s, ordered=None if objective.output_range else _ordered_s(records, objective.metric))
        if sample.is_surely_within(level, limit_s, ALPHA):
            verdict = MET
        elif sample.is_surely_beyond(level, limit_s, ALPHA):
            verdict = MISSED
        if np.isfinite(values_s).any():
            value_s, upper_s = sample.percentile(level), sample.upper_bound(level, ALPHA)
    return {
        "spec": str(objective),
        "label": objective.label,
        "metric": objective.metric,
        "percentile": objective.percentile,
        "limit_ms": limit_s * 1000,
        "value_ms": None if value_s is None else value_s * 1000,
        "upper_ms": upper_s * 1000 if np.isfinite(upper_s) else None,
        "count": len(values_s),
        "misses": misses,
        "needed": samples_needed(objective.allowed_share),
        "within": misses <= objective.allowed_share * len(values_s) + 1e-9 and (value_s or 0.0) <= limit_s,
        "verdict": verdict,
    }


def worst(verdicts: list[str]) -> str | None:
    return next((verdict for verdict in (MISSED, INCONCLUSIVE, MET) if verdict in verdicts), None)


def _ordered_s(records: Records, metric: str) -> Floats:
    return np.append(records.sorted_latency_s(metric), np.full(np.count_nonzero(~records.ok), np.inf))


def _in_scope(records: Records, objective: Objective) -> Mask:
    if not objective.output_range:
        return np.ones(len(records), bool)
    tokens = np.where(records.ok, records["output_tokens"], records["asked_output_tokens"])
    return (tokens >= (objective.min_output_tokens or 0)) & (tokens <= (objective.max_output_tokens or np.inf))
