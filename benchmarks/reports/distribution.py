"""The shape of a run's latencies, and the requests at the far end."""

import math
from typing import Any

import numpy as np

from benchmarks.records import Records
from benchmarks.slo import METRIC_LABELS
from benchmarks.stats.percentiles import percentiles_of_sorted

_POINTS_PER_NINE = 30
_SLOWEST = 10


def percentile_curves(due: Records) -> dict[str, dict[str, list[float]]]:
    """Latency against "nines" (1 is p90, 2 is p99), which gives the tail as much room as the bulk."""
    curves = {}
    for metric in METRIC_LABELS:
        values_ms = due.sorted_latency_s(metric) * 1000
        if len(values_ms) > 1:
            reach = math.log10(len(values_ms))
            nines = np.linspace(0, reach, math.ceil(reach * _POINTS_PER_NINE) + 1)
            curves[metric] = {
                "nines": nines.round(4).tolist(),
                "ms": percentiles_of_sorted(values_ms, 100 - 100 * 10**-nines).round(2).tolist(),
            }
    return curves


def slowest_requests(due: Records) -> list[dict[str, Any]]:
    """By the time from due to ended, so that timeouts are among them."""
    waited_s = np.nan_to_num(due["ended_s"] - due["due_s"])
    least_s = np.partition(waited_s, -_SLOWEST)[-_SLOWEST] if len(due) > _SLOWEST else -np.inf
    candidates = np.flatnonzero(waited_s >= least_s)
    slowest = candidates[np.argsort(-waited_s[candidates], kind="stable")[:_SLOWEST]]
    return [
        {
            "due_s": float(row["due_s"]),
            "ttft_ms": None if math.isnan(row["ttft_s"]) else float(row["ttft_s"]) * 1000,
            "ended_ms": float(waited_s[index]) * 1000,
            "prompt_tokens": int(row["prompt_tokens"]) or None,
            "output_tokens": int(row["output_tokens"]),
            "status": due.labels[row["status"]] or "ok",
        }
        for index, row in zip(slowest, due.rows[slowest], strict=True)
    ]
