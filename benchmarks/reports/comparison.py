"""Reports side by side, each against the first."""

import math
from typing import Any

from benchmarks.slo import METRIC_LABELS
from benchmarks.stats.differences import Interval, difference

Figure = tuple[float, Interval] | None


def compare_reports(reports: list[dict[str, Any]]) -> list[dict[str, Any]]:
    rows = [compared_row("Throughput", "req/s", [_rate(report, "throughput") for report in reports])]
    slos = {frozenset(objective["spec"] for objective in report["objectives"]) for report in reports}
    if len(slos) == 1 and reports[0]["objectives"]:  # Goodputs under different SLOs measure different things.
        rows.append(compared_row("Goodput", "req/s", [_rate(report, "goodput") for report in reports]))
    for metric in ("ttft", "tpot", "e2e"):
        for name in ("p50", "p95", "p99"):
            latencies = (report[f"{metric}_ms"] for report in reports)
            figures = [each and (each[name], each["intervals"][name]) for each in latencies]
            rows.append(compared_row(f"{name} {METRIC_LABELS[metric]}", "ms", figures))
    return rows


def _rate(report: dict[str, Any], name: str) -> Figure:
    return None if report[f"{name}_rps"] is None else (report[f"{name}_rps"], report[f"{name}_interval_rps"])


def compared_row(label: str, unit: str, figures: list[Figure]) -> dict[str, Any]:
    cells = [
        {"value": figure and figure[0], "interval": figure and figure[1]}
        | _against(figures[0] if place else None, figure)
        for place, figure in enumerate(figures)
    ]
    return {"label": label, "unit": unit, "cells": cells}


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
