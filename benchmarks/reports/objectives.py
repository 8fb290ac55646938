"""Records judged against an SLO."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from benchmarks.records import Floats, Mask, Records
from benchmarks.slo import POOLED, Objective, Slo
from benchmarks.stats.gaps import GapSample, count_steps
from benchmarks.stats.quantiles import Sample, samples_needed

MET, MISSED, INCONCLUSIVE = "met", "missed", "inconclusive"
ALPHA = 0.05

_NEARLY_ALL = 0.9
_GAP_BLOCKS = 512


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
    most = _NEARLY_ALL * np.count_nonzero(records.ok)
    return any(unknown_count(records, each) > most for each in slo if each.metric != POOLED)


def latency_sample(records: Records, metric: str) -> Sample | None:
    """Of what was measured, without the failures."""
    if metric == POOLED:
        return _gap_sample([records], Objective(metric=metric, percentile=99, limit_s=1), with_failures=False)
    values_s = records.latency_s(metric)
    return _sample([records], [values_s], ordered=records.sorted_latency_s(metric))


def judged_sample(
    parts: Sequence[Records], objective: Objective, *, unknown_s: float = np.nan, skipped: int = 0
) -> Sample | None:
    """What was not measured, or `skipped` in a file, counts as `unknown_s`: 0, infinite, or NaN to leave it out."""
    if objective.metric == POOLED:
        return _gap_sample(parts, objective, unknown_s=unknown_s, skipped=skipped)
    return _sample(parts, [_judged_s(part, objective, unknown_s) for part in parts], np.full(skipped, unknown_s))


def judged_latencies_s(records: Records, objective: Objective) -> Floats:
    values_s = _judged_s(records, objective, np.nan)
    return values_s[~np.isnan(values_s)]


def _judged_s(records: Records, objective: Objective, unknown_s: float) -> Floats:
    """A failure is infinitely slow, and so is a request that was already late when it was cut off.

    A reply of one token has no TPOT, and so no say in it.
    """
    metric = objective.metric
    is_lost = records.failed | _cut_off_late(records, metric, objective.limit_s)
    values_s = np.where(is_lost, np.inf, records.latency_s(metric))
    if not np.isnan(unknown_s):
        values_s[records.unmeasured(metric)] = unknown_s
    values_s[~in_scope(records, objective)] = np.nan
    return values_s


def _sample(
    parts: Sequence[Records], rows_s: list[Floats], *more_s: Floats, ordered: Floats | None = None
) -> Sample | None:
    """`rows_s` has a value for each row of each part, or NaN."""
    if all(np.isnan(each).all() for each in rows_s):
        return None
    values_s, sessions = np.concatenate([*rows_s, *more_s]), None
    known = ~np.isnan(values_s)
    if any(part["session"].any() for part in parts):
        numbers = np.concatenate([part["session"] * len(parts) + place for place, part in enumerate(parts)])
        numbers = np.pad(numbers, (0, len(values_s) - len(numbers)))
        sessions = np.where(numbers >= len(parts), numbers, -np.arange(len(numbers)))[known]  # Others stand alone.
    return Sample(values_s[known], ordered=ordered, sessions=sessions)


def unknown_count(records: Records, objective: Objective) -> int:
    """The requests, or the gaps, that fall under it and may have been late or not."""
    unknown = records.unmeasured(objective.metric) & in_scope(records, objective)
    return int((records["output_tokens"][unknown] - 1).sum() if objective.metric == POOLED else unknown.sum())


def verdict_on(parts: Sequence[Records], objective: Objective, alpha: float = ALPHA, *, skipped: int = 0) -> str:
    """A verdict must hold whatever became of the requests that were not measured, or `skipped` in a file."""
    at_worst, at_best = (judged_sample(parts, objective, unknown_s=each, skipped=skipped) for each in (np.inf, 0.0))
    verdict = _verdict(at_worst, at_best, objective, alpha)
    return INCONCLUSIVE if verdict == MET and any(part.unfinished.any() for part in parts) else verdict


def judge(records: Records, objective: Objective, *, skipped: int = 0) -> dict[str, Any]:
    sample, level, limit_s = judged_sample([records], objective), objective.percentile / 100, objective.limit_s
    count, misses, unknown = 0, 0, unknown_count(records, objective)
    value_s, upper_s, needed = None, np.inf, samples_needed(objective.allowed_share)
    if sample:
        count, misses, needed = sample.count, sample.misses(limit_s), sample.needed(objective.allowed_share, limit_s)
        if sample.finite_count:
            value_s, upper_s = sample.percentile(level), sample.upper_bound(level, ALPHA)
    unknown += skipped * (max(1, count // max(len(records), 1)))
    verdict = verdict_on([records], objective, skipped=skipped) if unknown else _verdict(sample, sample, objective)
    allowed = objective.allowed_share * (count + unknown) + 1e-9
    return {
        "spec": str(objective),
        "label": objective.label,
        "metric": objective.metric,
        "percentile": objective.percentile,
        "limit_ms": limit_s * 1000,
        "value_ms": None if value_s is None else value_s * 1000,
        "upper_ms": upper_s * 1000 if np.isfinite(upper_s) else None,
        "unit": "gaps" if objective.metric == POOLED else "requests",  # Of the next four.
        "count": count,
        "misses": misses,
        "unknown": unknown,
        "needed": needed,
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
    for metric in {objective.metric for objective in slo} - {POOLED}:
        limits_s = np.full(len(records), np.inf)
        # The last to apply holds: the highest percentile, and of two limits at one percentile the tighter.
        for objective in sorted(slo, key=lambda each: (each.percentile, -each.limit_s)):
            if objective.metric == metric:
                limits_s[in_scope(records, objective)] = objective.limit_s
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
        "max_itl": records["max_itl_s"],
        "e2e_per_token": waited_s / most_tokens,
    }
    return unfinished & (least_s[metric] > limits_s)


def _gap_sample(
    parts: Sequence[Records],
    objective: Objective,
    *,
    unknown_s: float = np.nan,
    skipped: int = 0,
    with_failures: bool = True,
) -> GapSample | None:
    """A failure counts as a reply of the usual length, all of whose gaps are infinite."""
    records = parts[0] if len(parts) == 1 else _in_turn(parts)
    if not len(records):
        return None
    scope, unknown = in_scope(records, objective), records.unmeasured(POOLED)
    seen, blocks = scope & records.has_gaps, min(len(records), _GAP_BLOCKS)
    counts, gaps = records.gap_counts(seen, blocks)
    starts_s = (records["due_s"] + records["ttft_s"])[seen]
    steps = count_steps(starts_s, records["ended_s"][seen], gaps[seen])
    counts = np.pad(counts, ((0, 2), (0, 0)))
    unseen = np.where(scope & unknown, records["output_tokens"] - 1, 0)
    usual = max(1, round((gaps.sum() + unseen.sum()) / max(np.count_nonzero(gaps + unseen), 1)))
    added = [(-1, usual * (scope & records.failed))] if with_failures else []
    if not np.isnan(unknown_s):
        added.append((-1 if unknown_s else 0, unseen))
        counts[added[-1][0]] += skipped * usual / blocks
    for place, weights in added:
        rows = np.flatnonzero(weights)
        counts[place] += np.bincount(rows * blocks // len(records), weights[rows], blocks)
        gaps += weights
    if not gaps.any():
        return None
    return GapSample(
        counts,
        replies=gaps.sum() ** 2 / (gaps @ gaps),  # Kish's count: a few long replies may hold most of the gaps.
        steps=steps + (~seen & (gaps > 0)).sum() * usual,
        longest_s=float(records["max_itl_s"][seen].max(initial=0)) if seen.any() else np.nan,
        total_s=float((records["ended_s"][seen] - starts_s).sum()),
    )


def _in_turn(parts: Sequence[Records]) -> Records:
    """Each part has its own clock, so each is moved to after the one before."""
    moved, start_s = [], 0.0
    for part in parts:
        moved.append(Records(part.rows.copy(), part.labels, part.gap_table))
        for column in ("due_s", "ended_s"):
            moved[-1].rows[column] += start_s
        start_s = moved[-1]["ended_s"].max(initial=start_s)
    return Records.join(moved)


def in_scope(records: Records, objective: Objective) -> Mask:
    if not objective.output_range:
        return np.ones(len(records), bool)
    tokens = np.where(records.ok, records["output_tokens"], records["asked_output_tokens"])
    return (tokens >= (objective.min_output_tokens or 0)) & (tokens <= (objective.max_output_tokens or np.inf))
