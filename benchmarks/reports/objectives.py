"""Records judged against an SLO."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from benchmarks.records import Floats, Mask, Records
from benchmarks.slo import Objective, Slo
from benchmarks.stats.quantiles import Sample, samples_needed

MET, MISSED, INCONCLUSIVE = "met", "missed", "inconclusive"
ALPHA = 0.05

_NEARLY_ALL = 0.9


def good_requests(records: Records, slo: Slo) -> Mask:
    """Successful, and shown to be within the limit of each metric's highest percentile that applies to it."""
    good = records.ok
    for metric, limits_s in _limits_s(records, slo):
        good &= ~(records.latency_s(metric) > limits_s) & ~(records.unmeasured(metric) & np.isfinite(limits_s))
    return good


def bad_requests(records: Records, slo: Slo) -> Mask:
    """Failed, or shown to be late. One that was cut off in time, or not measured, is neither good nor bad."""
    bad = records.failed
    for metric, limits_s in _limits_s(records, slo):
        bad |= (records.latency_s(metric) > limits_s) | _cut_off_late(records, metric, limits_s)
    return bad


def hides_goodput(records: Records, slo: Slo) -> bool:
    """Nearly no success has a figure that the SLO limits, so a count of the good ones would say nothing."""
    return any(unknown_count(records, each) > _NEARLY_ALL * np.count_nonzero(records.ok) for each in slo)


def judged_latencies_s(records: Records, objective: Objective, *, unknown_s: float = np.nan) -> Floats:
    """A failure is infinitely slow, and so is a request that was already late when it was cut off.

    A reply of one token has no TPOT, and so no say in it. One that was not measured counts as `unknown_s`, if given.
    """
    metric = objective.metric
    is_lost = records.failed | _cut_off_late(records, metric, objective.limit_s)
    values_s = np.where(is_lost, np.inf, records.latency_s(metric))
    if not np.isnan(unknown_s):
        values_s[records.unmeasured(metric)] = unknown_s
    return values_s[_in_scope(records, objective) & ~np.isnan(values_s)]


def unknown_count(records: Records, objective: Objective) -> int:
    """The requests that fall under it, and may have been late or not."""
    return int(np.count_nonzero(records.unmeasured(objective.metric) & _in_scope(records, objective)))


def verdict_on(parts: Sequence[Records], objective: Objective, alpha: float = ALPHA, *, skipped: int = 0) -> str:
    """A verdict must hold whatever became of the requests that were not measured, or `skipped` in a file."""

    def sample(unknown_s: float) -> Sample | None:
        known = [judged_latencies_s(part, objective, unknown_s=unknown_s) for part in parts]
        return Sample(np.concatenate([*known, np.full(skipped, unknown_s)])) if any(map(len, known)) else None

    verdict = _verdict(sample(np.inf), sample(0.0), objective, alpha)
    return INCONCLUSIVE if verdict == MET and any(part.unfinished.any() for part in parts) else verdict


def judge(records: Records, objective: Objective, *, skipped: int = 0) -> dict[str, Any]:
    values_s, level, limit_s = judged_latencies_s(records, objective), objective.percentile / 100, objective.limit_s
    misses, unknown = int((values_s > limit_s).sum()), unknown_count(records, objective) + skipped
    sample, value_s, upper_s = None, None, np.inf
    if len(values_s):
        sample = Sample(values_s, ordered=None if objective.output_range else _ordered_s(records, objective, values_s))
        if np.isfinite(values_s).any():
            value_s, upper_s = sample.percentile(level), sample.upper_bound(level, ALPHA)
    verdict = verdict_on([records], objective, skipped=skipped) if unknown else _verdict(sample, sample, objective)
    allowed = objective.allowed_share * (len(values_s) + unknown) + 1e-9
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
        "unknown": unknown,
        "needed": samples_needed(objective.allowed_share),
        "within": misses + unknown <= allowed and (value_s or 0.0) <= limit_s,
        "verdict": verdict,
    }


def worst(verdicts: list[str]) -> str | None:
    return next((verdict for verdict in (MISSED, INCONCLUSIVE, MET) if verdict in verdicts), None)


def _verdict(at_worst: Sample | None, at_best: Sample | None, objective: Objective, alpha: float = ALPHA) -> str:
    level, limit_s = objective.percentile / 100, objective.limit_s
    if at_worst and at_worst.is_surely_within(level, limit_s, alpha):
        return MET
    return MISSED if at_best and at_best.is_surely_beyond(level, limit_s, ALPHA) else INCONCLUSIVE


def _limits_s(records: Records, slo: Slo) -> Iterator[tuple[str, Floats]]:
    """Each request's, by metric."""
    for metric in {objective.metric for objective in slo}:
        limits_s = np.full(len(records), np.inf)
        # The last to apply holds: the highest percentile, and of two limits at one percentile the tighter.
        for objective in sorted(slo, key=lambda each: (each.percentile, -each.limit_s)):
            if objective.metric == metric:
                limits_s[_in_scope(records, objective)] = objective.limit_s
        yield metric, limits_s


def _cut_off_late(records: Records, metric: str, limits_s: Floats | float) -> Mask:
    """Those that would have been late even had the rest of the reply come at that moment."""
    if not (unfinished := records.unfinished).any():
        return unfinished
    waited_s, ttft_s = records["ended_s"] - records["due_s"], records["ttft_s"]
    most_tokens = np.where(records["asked_output_tokens"] > 1, records["asked_output_tokens"], np.nan)
    least_s = {
        "ttft": np.fmin(ttft_s, waited_s),
        "tpot": (waited_s - ttft_s) / (most_tokens - 1),
        "e2e": waited_s,
        "e2e_per_token": waited_s / most_tokens,
    }
    return unfinished & (least_s[metric] > limits_s)


def _ordered_s(records: Records, objective: Objective, values_s: Floats) -> Floats:
    return np.append(records.sorted_latency_s(objective.metric), values_s[np.isinf(values_s)])


def _in_scope(records: Records, objective: Objective) -> Mask:
    if not objective.output_range:
        return np.ones(len(records), bool)
    tokens = np.where(records.ok, records["output_tokens"], records["asked_output_tokens"])
    return (tokens >= (objective.min_output_tokens or 0)) & (tokens <= (objective.max_output_tokens or np.inf))
