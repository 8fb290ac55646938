"""The report of a run: the one place where records become figures."""

import math
from typing import Any

import numpy as np
from msgspec.structs import replace

from benchmarks.records import Records
from benchmarks.reports.conditions import Conditions, Window, filled_at_s, find_window
from benchmarks.reports.energy import summarise_energy
from benchmarks.reports.luck import allowance
from benchmarks.reports.objectives import (
    ALPHA,
    INCONCLUSIVE,
    MET,
    bad_requests,
    good_requests,
    hides_goodput,
    judge,
    latency_sample,
    worst,
)
from benchmarks.reports.server_state import summarise_samples
from benchmarks.reports.sessions import summarise_prefix_cache, summarise_sessions
from benchmarks.reports.stalls import explain_stalls
from benchmarks.reports.tail import explain_tail
from benchmarks.reports.warnings import check_client, find_warnings, missing_evidence
from benchmarks.reports.wording import STILL_FILLING, forbids_met
from benchmarks.slo import METRIC_LABELS, Slo
from benchmarks.stats.intervals import rate_interval
from benchmarks.stats.quantiles import Sample
from benchmarks.workloads.spec import Load

REPORT_FORMAT = 1
PERCENTILES = {"p50": 0.5, "p95": 0.95, "p99": 0.99}
_LEAST_FILLED = 0.25  # Of the window, for a rate.

Report = dict[str, Any]


def summarise(records: Records, *, load: Load, slo: Slo, conditions: Conditions) -> Report:
    """`records` are the whole run's, warm-up included, in the order due."""
    window = find_window(records, load, conditions.stopped_at_s)
    return summarise_window(records, window, load=load, slo=slo, conditions=conditions)


def summarise_window(records: Records, window: Window, *, load: Load, slo: Slo, conditions: Conditions) -> Report:
    """For a caller that draws more from the same window, which keeps what was sorted."""
    due, ok_count, unfinished = window.due, int(window.due.ok.sum()), int(window.due.unfinished.sum())
    if unfinished and conditions.stopped_at_s is None and not load.is_timed:
        conditions = replace(conditions, stopped_at_s=window.end_s)  # An export without its window does not say when.
    objectives = [judge(due, objective, skipped=conditions.skipped_rows) for objective in slo]
    is_within = any(each["count"] for each in objectives) and all(each["within"] for each in objectives)
    for place, objective in enumerate(slo if is_within and not unfinished else ()):
        if objectives[place]["verdict"] == INCONCLUSIVE and (factor := allowance(records, window, load, objective)):
            objectives[place] = judge(due, objective, skipped=conditions.skipped_rows, allowance=factor)
    client, doubts = check_client(due, slo, conditions.client, load=load, is_within=is_within)
    server_metrics = summarise_samples(conditions.server_samples, window.start_s, window.end_s)
    trusted = conditions.stopped_at_s is None and not forbids_met({"warnings": doubts})
    if not trusted:
        objectives = [objective | {"verdict": INCONCLUSIVE} for objective in objectives]
    elif lacks := list(missing_evidence(records, window, load)):
        doubts, trusted = [*doubts, *lacks], all(each["code"] in STILL_FILLING for each in lacks)
        objectives = [each | {"verdict": INCONCLUSIVE} if each["verdict"] == MET else each for each in objectives]
    # A request that was cut off in time is neither good nor bad, so no share counts it.
    settled = due.where(np.flatnonzero(~due.unfinished | bad_requests(due, slo))) if unfinished else due
    can_count_good = len(settled) and not hides_goodput(due, slo)
    rates = _rates(records, window, slo, load)
    energy, energy_warnings = summarise_energy(conditions, window, rates)
    report: Report = {
        "format": REPORT_FORMAT,
        "source": conditions.source,
        "verdict": worst([objective["verdict"] for objective in objectives]),
        "within_slo": bool(trusted and ok_count and is_within) if slo else None,
        "objectives": objectives,
        "window": {"start_s": window.start_s, "end_s": window.end_s, "span_s": window.span_s},
        "requests": {"sent": len(due), "ok": ok_count, "failed": int(due.failed.sum()), "unfinished": unfinished},
        "prompt_tokens": int(due["prompt_tokens"].sum(where=due.ok, dtype=np.int64)),
        "output_tokens": int(due["output_tokens"].sum(where=due.ok, dtype=np.int64)),
        **{f"{metric}_ms": _latency_figures(latency_sample(due, metric)) for metric in METRIC_LABELS},
        **rates,
        **_offered_and_achieved(due, window, load),
        "attainment": float(good_requests(settled, slo).mean()) if can_count_good else None,
        "energy": energy,
        "client": client,
        "server_metrics": server_metrics,
        "tail": explain_tail(settled, slo, server_metrics),
        "stalls": explain_stalls(records, window, slo, conditions.server_samples),
        "sessions": summarise_sessions(window),
        "prefix_cache": summarise_prefix_cache(due, server_metrics, conditions.cache_block_tokens),
        "errors": _errors(due),
    }
    return report | {"warnings": doubts + find_warnings(report, due, load, conditions) + energy_warnings}


def _latency_figures(sample: Sample | None) -> dict[str, Any] | None:
    if not sample:
        return None
    figures, intervals = {"mean": sample.mean * 1000}, {}
    for name, level in PERCENTILES.items():
        value, high = sample.percentile(level) * 1000, sample.upper_bound(level, ALPHA / 2) * 1000
        low = min(sample.lower_bound(level, ALPHA / 2) * 1000, value)
        figures[name], intervals[name] = value, [low, max(high, value) if math.isfinite(high) else None]
    return figures | {"max": sample.max * 1000, "count": sample.count, "intervals": intervals}


def _rates(records: Records, window: Window, slo: Slo, load: Load) -> Report:
    """A run that begins empty completes nothing for a reply's time, which must not read as a slow server."""
    completed, ended_s = window.completed(records), np.ascontiguousarray(records["ended_s"])
    filled_s, shares = filled_at_s(records, window, load), None
    start_s = window.start_s if load.concurrency else filled_s
    span_s = window.end_s - start_s
    has_rate = filled_s < window.end_s and span_s >= _LEAST_FILLED * window.span_s
    if load.concurrency and filled_s > start_s:  # Its users still finish in waves, so a reply counts by its part.
        inside_s = np.minimum(ended_s, window.end_s) - np.maximum(records["due_s"], start_s)
        shares = np.maximum(inside_s, 0) / np.maximum(ended_s - records["due_s"], 1e-9)
    rates: Report = {}
    for name, tokens_name, kind in (
        ("throughput", "output_tokens_per_s", records.ok),
        ("goodput", "good_output_tokens_per_s", good_requests(records, slo)),
    ):
        in_window = completed & kind
        times_s = ended_s[counted := in_window & (ended_s >= start_s)]
        count, tokens = float(len(times_s)), float(records["output_tokens"].sum(where=counted, dtype=np.int64))
        interval = list(rate_interval(times_s, start_s, window.end_s)) if has_rate else None
        if shares is not None and interval and count:
            count, tokens = float(shares[kind].sum()), float(shares[kind] @ records["output_tokens"][kind])
            interval = [each * count / len(times_s) for each in interval]
        rates[f"{name}_count"] = int(np.count_nonzero(in_window))
        rates[f"{name}_rps"] = count / span_s if has_rate else None
        rates[f"{name}_interval_rps"] = interval
        rates[tokens_name] = tokens / span_s if has_rate else None
    if hides_goodput(window.due, slo):
        rates |= dict.fromkeys(("goodput_rps", "goodput_interval_rps", "good_output_tokens_per_s"))
    return rates


def _offered_and_achieved(due: Records, window: Window, load: Load) -> Report:
    """The rates at which requests (not sessions) were due, and really left. A closed loop offers no rate."""
    offered_rps = achieved_rps = None
    sent_s = due["sent_s"][~np.isnan(due["sent_s"])]
    due_span_s = window.span_s if load.is_timed else float(np.ptp(due["due_s"])) if len(due) else 0.0
    if due_span_s and len(sent_s):
        ends = 0 if load.is_timed else 1  # N requests have N - 1 gaps.
        offered_rps = (len(due) - ends) / due_span_s if load.concurrency is None else None
        achieved_rps = (len(sent_s) - ends) / max(due_span_s, float(sent_s.max()) - window.start_s)
    return {"offered_rps": offered_rps, "achieved_rps": achieved_rps}


def _errors(due: Records) -> list[dict[str, Any]]:
    errors = []
    for status in np.unique(due["status"][due.failed]):
        messages = due["error"][due["status"] == status]
        example = due.labels[int(np.bincount(messages).argmax())]
        errors.append({"kind": due.labels[status], "count": len(messages), "example": example})
    return sorted(errors, key=lambda error: -error["count"])
