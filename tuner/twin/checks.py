"""Compares a replay with what was measured."""

import numpy as np

from benchmarks.records import Floats
from tuner.twin.stretch import Stretch, Timings
from tuner.twin.twin import Check, CheckedFigure

_LABELS = {"ttft": "TTFT", "tpot": "TPOT", "e2e": "e2e"}
_PERCENTILES = (50, 99)


def latencies_s(stretch: Stretch, timings: Timings) -> dict[str, Floats]:
    """Of the scored requests, from when each was sent: a wait in the client is not the engine's doing."""
    rows = np.flatnonzero(stretch.scored)
    sent_s, first_s, ended_s = timings.sent_s[rows], timings.first_s[rows], timings.ended_s[rows]
    later = stretch.output_tokens[rows] - 1
    return {
        "ttft": first_s - sent_s,
        "tpot": (ended_s - first_s)[later > 0] / later[later > 0],
        "e2e": ended_s - sent_s,
    }


def check(stretch: Stretch, predicted: Timings) -> Check:
    real_rps, twin_rps = (_throughput_rps(stretch, timings) for timings in (stretch.measured, predicted))
    pairs = [("throughput", "Throughput", "req/s", real_rps, twin_rps)]
    both_s = [latencies_s(stretch, timings) for timings in (stretch.measured, predicted)]
    for metric, label in _LABELS.items():
        for level in _PERCENTILES if len(both_s[0][metric]) else ():
            real_ms, twin_ms = (1000 * float(np.percentile(each[metric], level)) for each in both_s)
            pairs.append((f"{metric}_p{level}", f"p{level} {label}", "ms", real_ms, twin_ms))
    figures = (
        CheckedFigure(name=name, label=label, unit=unit, measured=real, predicted=twin, error=twin / real - 1)
        for name, label, unit, real, twin in pairs
        if real > 0
    )
    return Check(run=stretch.name, requests=stretch.count, figures=tuple(figures))


def _throughput_rps(stretch: Stretch, timings: Timings) -> float:
    if stretch.window_s:
        start_s, end_s = stretch.window_s
        return int(((timings.ended_s >= start_s) & (timings.ended_s <= end_s)).sum()) / (end_s - start_s)
    rows = np.flatnonzero(stretch.scored)
    return len(rows) / float(timings.ended_s[rows].max() - timings.sent_s[rows].min())
