"""Reports side by side, and whether one is worse than an earlier one by more than noise and by enough to matter."""

import math
from typing import Any

from benchmarks.reports.objectives import ALPHA
from benchmarks.reports.summary import Report
from benchmarks.reports.wording import format_rate
from benchmarks.slo import METRIC_LABELS
from benchmarks.stats.intervals import Interval, difference
from benchmarks.stats.quantiles import share_lower, share_upper
from benchmarks.units import format_ms, format_share

# A machine drifts a little between any two runs, which the noise within each does not show.
_LEAST_RATE_CHANGE = 0.05
_LEAST_LATENCY_CHANGE = 0.10
_LEAST_SHARE_OF_LIMIT = 0.05
_LEAST_FAILURE_RISE = 0.01

Figure = tuple[float, Interval] | None


def compare_reports(reports: list[Report]) -> list[dict[str, Any]]:
    """Each against the first."""
    rows = [compared_row("Throughput", "req/s", [_rate_figure(report, "throughput") for report in reports])]
    slos = {frozenset(objective["spec"] for objective in report["objectives"]) for report in reports}
    if len(slos) == 1 and reports[0]["objectives"]:  # Goodputs under different SLOs measure different things.
        rows.append(compared_row("Goodput", "req/s", [_rate_figure(report, "goodput") for report in reports]))
    for metric in ("ttft", "tpot", "e2e"):
        for name in ("p50", "p95", "p99"):
            latencies = (report[f"{metric}_ms"] for report in reports)
            figures = [each and (each[name], each["intervals"][name]) for each in latencies]
            rows.append(compared_row(f"{name} {METRIC_LABELS[metric]}", "ms", figures))
    return rows


def compared_row(label: str, unit: str, figures: list[Figure]) -> dict[str, Any]:
    cells = [
        {"value": figure and figure[0], "interval": figure and figure[1]}
        | _against(figures[0] if place else None, figure)
        for place, figure in enumerate(figures)
    ]
    return {"label": label, "unit": unit, "cells": cells}


def regressions(before: Report, after: Report) -> list[str]:
    """A sentence for each. Both runs have the same load."""
    return [*_more_failures(before["requests"], after["requests"]), *_slowdowns(before, after)]


def _rate_figure(report: dict[str, Any], name: str) -> Figure:
    return None if report[f"{name}_rps"] is None else (report[f"{name}_rps"], report[f"{name}_interval_rps"])


def _against(first: Figure, other: Figure) -> dict[str, Any]:
    if first is None or other is None:
        return {"change": None, "exceeds_noise": None, "reading": ""}
    found = difference(*first, *other)
    change = found.change / first[0] if first[0] else None
    if found.exceeds_noise:
        reading = "beyond the noise"
    elif math.isinf(found.low if found.change > 0 else found.high):
        reading = "too few requests to tell"
    else:
        reading = "within the noise"
    amount = "" if change is None else f"{change:+.1%}, "
    return {"change": change, "exceeds_noise": found.exceeds_noise, "reading": amount + reading}


def _more_failures(before: dict[str, int], after: dict[str, int]) -> list[str]:
    """Latencies describe the successful requests, and the noise of a rate can hide a tenth that fails."""
    if not (before["sent"] and after["sent"]):
        return []
    old, new = (each["failed"] / each["sent"] for each in (before, after))
    exceeds_noise = share_lower(new, after["sent"], ALPHA / 2) > share_upper(old, before["sent"], ALPHA / 2)
    if exceeds_noise and new - old > _LEAST_FAILURE_RISE:
        return [f"Failed requests rose from {format_share(old)} to {format_share(new)}."]
    return []


def _slowdowns(before: Report, after: Report) -> list[str]:
    """More goodput excuses a higher latency while the SLO holds: that is what tuning trades."""
    name = "goodput" if after["objectives"] else "throughput"
    old, new = before[f"{name}_rps"], after[f"{name}_rps"]
    found = []
    if old is not None and new is not None:
        change = difference(old, before[f"{name}_interval_rps"], new, after[f"{name}_interval_rps"])
        if change.exceeds_noise and abs(change.change) > _LEAST_RATE_CHANGE * old:
            if new > old and after["within_slo"]:
                return []
            if new < old:
                found.append(f"{name.capitalize()} fell from {format_rate(old)} to {format_rate(new)}.")
    limits_ms = {each["metric"]: each["limit_ms"] for each in after["objectives"]} or {"ttft": 0.0, "e2e": 0.0}
    rises = (_rise(before, after, metric, limit_ms) for metric, limit_ms in limits_ms.items())
    return [*found, *filter(None, rises)]


def _rise(before: Report, after: Report, metric: str, limit_ms: float) -> str:
    """The highest percentile that differs decides, since a better tail is worth a slower median."""
    old, new = before[f"{metric}_ms"], after[f"{metric}_ms"]
    for name in ("p99", "p95", "p50") if old and new else ():
        change = difference(old[name], old["intervals"][name], new[name], new["intervals"][name])
        least_ms = max(_LEAST_LATENCY_CHANGE * old[name], _LEAST_SHARE_OF_LIMIT * limit_ms)
        if change.exceeds_noise and abs(change.change) > least_ms:
            rose = f"{name} {METRIC_LABELS[metric]} rose from {format_ms(old[name])} to {format_ms(new[name])}."
            return rose if change.change > 0 else ""
    return ""
