"""Whether a run is worse than an earlier one of the same load, by more than noise and by enough to matter."""

from benchmarks.reports.objectives import ALPHA
from benchmarks.reports.summary import Report
from benchmarks.reports.wording import format_rate
from benchmarks.slo import METRIC_LABELS
from benchmarks.stats.differences import difference
from benchmarks.stats.quantiles import share_lower, share_upper
from benchmarks.units import format_ms, format_share

# A machine drifts a little between any two runs, which the noise within each does not show.
_LEAST_RATE_CHANGE = 0.05
_LEAST_LATENCY_CHANGE = 0.10
_LEAST_SHARE_OF_LIMIT = 0.05
_LEAST_FAILURE_RISE = 0.01


def regressions(before: Report, after: Report) -> list[str]:
    """A sentence for each."""
    return [*_more_failures(before["requests"], after["requests"]), *_slowdowns(before, after)]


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
