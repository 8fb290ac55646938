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
    if metric != POOLED:
        return _sample(records.latency_s(metric), records["session"])
    if POOLED not in records.kept and len(records.gap_table):
        records.kept[POOLED] = _gap_sample(records, records.has_gaps, np.nan, 0)
    return records.kept.get(POOLED)


def judged_sample(
    parts: Sequence[Records], objective: Objective, *, unknown_s: float = np.nan, skipped: int = 0
) -> Sample | None:
    """A failure is infinitely slow, and so is a request that was already late when it was cut off.

    A reply of one token has no TPOT, and so no say in it. One that was not measured, or `skipped` in a file, counts
    as `unknown_s`: 0 or infinite, or NaN to leave it out.
    """
    records, metric = parts[0] if len(parts) == 1 else _in_turn(parts), objective.metric
    if metric == POOLED:
        return _gap_sample(records, in_scope(records, objective), unknown_s, skipped)
    values_s = records.latency_s(metric)
    values_s[records.failed | _cut_off_late(records, metric, objective.limit_s)] = np.inf
    values_s[records.unmeasured(metric)] = unknown_s
    values_s[~in_scope(records, objective)] = np.nan
    if skipped and not np.isnan(values_s).all():
        return _sample(np.append(values_s, np.full(skipped, unknown_s)), np.pad(records["session"], (0, skipped)))
    return _sample(values_s, records["session"])


def unknown_count(records: Records, objective: Objective) -> int:
    """The requests, or the gaps, that fall under it and may have been late or not."""
    unknown = records.unmeasured(objective.metric) & in_scope(records, objective)
    return int((records["output_tokens"][unknown] - 1).sum() if objective.metric == POOLED else unknown.sum())


def verdict_on(parts: Sequence[Records], objective: Objective, alpha: float = ALPHA, *, skipped: int = 0) -> str:
    """A verdict must hold whatever became of the requests that were not measured, or `skipped` in a file."""
    at_worst, at_best = (judged_sample(parts, objective, unknown_s=each, skipped=skipped) for each in (np.inf, 0.0))
    verdict = _verdict(at_worst, at_best, objective, alpha)
    return INCONCLUSIVE if verdict == MET and any(part.unfinished.any() for part in parts) else verdict


def judge(
    records: Records, objective: Objective, *, skipped: int = 0, allowance: float | None = None
) -> dict[str, Any]:
    """`allowance` is for a run that had its share of bad luck, as `Sample` has it."""
    sample, level, limit_s = judged_sample([records], objective), objective.percentile / 100, objective.limit_s
    count, misses, unknown = 0, 0, unknown_count(records, objective)
    value_s, upper_s, needed = None, np.inf, samples_needed(objective.allowed_share)
    if sample:
        sample.allowance = None if unknown or skipped else allowance
        count, misses, needed = sample.count, sample.misses(limit_s), sample.needed(objective.allowed_share, limit_s)
        if sample.finite_count:
            value_s, upper_s = sample.percentile(level), sample.upper_bound(level, ALPHA)
    unknown += skipped * max(1, count // max(len(records), 1))  # Each as a reply of the usual length.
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
        "unit": objective.unit,  # Of the next four.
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


def _sample(values_s: Floats, sessions: Floats) -> Sample | None:
    if not (known := ~np.isnan(values_s)).all():
        values_s, sessions = values_s[known], sessions[known]
    return Sample(values_s, sessions if sessions.any() else None) if len(values_s) else None


def _gap_sample(records: Records, scope: Mask, unknown_s: float, skipped: int) -> GapSample | None:
    """A failure counts as a reply of the usual length, all of whose gaps are infinite."""
    seen, blocks = scope & records.has_gaps, min(len(records), _GAP_BLOCKS) or 1
    counts, gaps = records.gap_counts(seen, blocks)
    starts_s, ends_s = (records["due_s"] + records["ttft_s"])[seen], records["ended_s"][seen]
    steps, counts = count_steps(starts_s, ends_s, gaps[seen]), np.pad(counts, ((0, 2), (0, 0)))
    unseen = (records["output_tokens"] - 1) * (scope & records.unmeasured(POOLED))
    usual = max(1, round((gaps.sum() + unseen.sum()) / max(np.count_nonzero(gaps + unseen), 1)))
    for gap_s, weights, more in ((np.inf, usual * (scope & records.failed), 0), (unknown_s, unseen, usual * skipped)):
        if not np.isnan(gap_s):
            rows = np.flatnonzero(weights)
            by_block = np.bincount(rows * blocks // len(records), weights[rows], blocks)
            counts[-1 if gap_s else 0] += by_block + more / blocks
            gaps, steps = gaps + weights, steps + weights.sum()
    if not gaps.any():
        return None
    replies = gaps.sum() ** 2 / (gaps @ gaps)  # Kish's count: a few long replies may hold most of the gaps.
    longest_s, total_s = records["max_itl_s"][seen].max(initial=0), (ends_s - starts_s).sum()
    return GapSample(counts, longest_s=float(longest_s), replies=replies, steps=steps, total_s=total_s)


def _in_turn(parts: Sequence[Records]) -> Records:
    """Each part has its own clock and numbers its own sessions, so each is moved to after those before."""
    joined = Records.empty()
    for part in parts:
        rows = part.rows.copy()
        for column in ("due_s", "ended_s"):
            rows[column] += np.nanmax(joined["ended_s"], initial=0)
        rows["session"][rows["session"] > 0] += joined["session"].max(initial=0)
        joined = Records.join([joined, Records(rows, part.labels, part.gap_table)])
    return joined


def in_scope(records: Records, objective: Objective) -> Mask:
    if not objective.output_range:
        return np.ones(len(records), bool)
    tokens = np.where(records.ok, records["output_tokens"], records["asked_output_tokens"])
    return (tokens >= (objective.min_output_tokens or 0)) & (tokens <= (objective.max_output_tokens or np.inf))
