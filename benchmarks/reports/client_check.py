"""Whether the load generator kept up, which decides whether a run can judge the server at all."""

from typing import Any

import numpy as np

from benchmarks.records import Floats, Records
from benchmarks.reports.conditions import ClientState
from benchmarks.slo import Objective, Slo
from benchmarks.stats.quantiles import percentiles
from benchmarks.units import format_ms

_LEAST_TOLERANCE_S = 0.010
_MOST_TOLERANCE_S = 0.100
_SHARE_OF_LIMIT = 0.05
_FEWEST_LATE = 3  # One hiccup of the machine is not a bottleneck.
_REMEDY = "Give it more cores or a machine of its own, or lower the load."


def check_client(due: Records, slo: Slo, state: ClientState | None) -> tuple[dict[str, Any] | None, str]:
    """The client's figures, and what limited it, if anything did."""
    if state is None:
        return None, ""
    sent = ~np.isnan(due["sent_s"])
    lags_s = due["lag_s"][sent].astype(float)
    figures = {
        "processes": state.processes,
        "cpu_share": state.cpu_share,
        "resent": state.resent,
        "send_lag_ms": _spread_ms((due["sent_s"] - due["due_s"])[sent]),
        "own_delay_ms": _spread_ms(lags_s),
    }
    if state.shortage:
        remedy = "Raise the limit (ulimit -n), or cap the requests in flight."
        return figures, f"The load generator ran out of {state.shortage}, so requests waited for it. {remedy}"
    late = int((lags_s > _tolerance_s(due, slo)).sum())
    if late >= _FEWEST_LATE and late > 0.01 * len(lags_s):
        return figures, (
            f"The load generator fell behind: its own delay was {format_ms(float(percentiles(lags_s, 99)) * 1000)} "
            f"at p99, with {state.cpu_share:.0%} of a core in use. The latencies include that delay. {_REMEDY}"
        )
    if blamed := next((objective for objective in slo if _missed_only_by_lag(due, objective)), None):
        return figures, f"{blamed.label} is over its limit only because of the load generator's own delay. {_REMEDY}"
    return figures, ""


def _tolerance_s(due: Records, slo: Slo) -> float:
    scales_s = [objective.limit_s for objective in slo if objective.metric in ("ttft", "e2e")]
    if not scales_s and due.ok.any():
        scales_s = [float(percentiles(due["ttft_s"][due.ok], 99))]
    return min(max(_SHARE_OF_LIMIT * min(scales_s, default=np.inf), _LEAST_TOLERANCE_S), _MOST_TOLERANCE_S)


def _missed_only_by_lag(due: Records, objective: Objective) -> bool:
    if objective.metric not in ("ttft", "e2e") or objective.output_range:
        return False
    values_s = np.where(due.ok, due.latency_s(objective.metric), np.inf)
    lags_s = np.where(due["lag_s"] > _LEAST_TOLERANCE_S, due["lag_s"], 0.0)
    allowed = objective.allowed_share * len(due)
    return bool((values_s - lags_s > objective.limit_s).sum() <= allowed < (values_s > objective.limit_s).sum())


def _spread_ms(values_s: Floats) -> dict[str, float] | None:
    if not len(values_s):
        return None
    p50, p99, highest = percentiles(values_s, [50, 99, 100]) * 1000
    return {"p50": float(p50), "p99": float(p99), "max": float(highest)}
