"""A finished report in words, the same on a page, in a terminal and in a factsheet. Its callers need no NumPy."""

from collections.abc import Mapping
from typing import Any

from benchmarks.units import format_ms

VERDICT_MARKS = {"met": "✓", "missed": "✗", "inconclusive": "?"}
STILL_FILLING = ("sessions_unsteady", "warmup_short")  # Warnings of a load that had not reached its steady state.

_DOUBTFUL = ("client_limited", "client_delayed", "stopped_early")
_SKEWED = ("short_replies", "tpot_unmeasured", "outside_measured_range", "poor_fit", "true_lengths", "degraded")
_WHY_INCONCLUSIVE = {
    "stopped_early": "The run ended early.",
    "client_limited": "The load generator was the bottleneck, so these figures cannot judge the server.",
    "warmup_failures": "Requests from the warm-up hung and failed.",
    "cut_off": "Requests were cut off at the run's end.",
    "sessions_unsteady": "The sessions had not reached their steady load.",
    "warmup_short": "The server was still filling, since replies outlast the warm-up.",
    "twin_error": "The twin's error at this load could change the verdict.",
}
_VERDICT_WORDS = {"met": "Meets SLO", "missed": "Misses SLO", "inconclusive": "Inconclusive"}


def warns(report: Mapping[str, Any] | None, *codes: str) -> bool:
    """Whether it has any of these warnings."""
    return any(warning["code"] in codes for warning in (report or {}).get("warnings", ()))


def forbids_met(report: Mapping[str, Any] | None) -> bool:
    """Its requests cannot show that an SLO is met, however fast they were."""
    return warns(report, "client_limited", "stopped_early", "warmup_failures", "cut_off", *STILL_FILLING)


def is_doubtful(report: Mapping[str, Any] | None) -> bool:
    """Its figures may describe the load generator, or a part of the run, and so are no reference for another's."""
    return warns(report, *_DOUBTFUL)


def comparison_caveats(report: Mapping[str, Any]) -> list[str]:
    """The messages of the warnings that could alone explain a difference from another report."""
    return [warning["message"] for warning in report["warnings"] if warning["code"] in (*_DOUBTFUL, *_SKEWED)]


def format_rate(rate_rps: float | None, *, in_sessions: bool = False) -> str:
    if rate_rps is None:
        return "no data"
    unit = "sessions/s" if in_sessions else "req/s"
    return f"{rate_rps:,.1f} {unit}" if rate_rps >= 10 else f"{rate_rps:.2f} {unit}"


def deciding_objective(report: dict[str, Any]) -> dict[str, Any]:
    """Of those with the report's verdict, the one nearest to its limit or furthest past it."""
    return tightest_objective([each for each in report["objectives"] if each["verdict"] == report["verdict"]])


def tightest_objective(objectives: list[dict[str, Any]]) -> dict[str, Any]:
    return max(objectives, key=lambda each: (not each["within"], (each["value_ms"] or 0) / each["limit_ms"]))


def describe_objective(objective: dict[str, Any]) -> str:
    is_unmeasured = objective.get("unknown") and objective["value_ms"] is None
    value = "not measured" if is_unmeasured else format_ms(objective["value_ms"])
    return f"{objective['label']} {value}, limit {format_ms(objective['limit_ms'])}"


def headline(report: dict[str, Any]) -> str:
    requests = report["requests"]
    lost = {"failed": requests["failed"], "cut off by the stop": requests["unfinished"]}
    count = f"{requests['sent']:,} requests" + "".join(f", {many:,} {how}" for how, many in lost.items() if many)
    simulated = " (simulated)" if report["source"] == "simulated" else ""
    if verdict := report["verdict"]:
        return (
            f"{VERDICT_MARKS[verdict]} {_VERDICT_WORDS[verdict]}{simulated}: "
            f"{describe_objective(deciding_objective(report))}, goodput {format_rate(report['goodput_rps'])}, {count}"
        )
    p99 = format_ms(report["e2e_ms"] and report["e2e_ms"]["p99"])
    return f"No SLO was set{simulated}: p99 e2e {p99}, throughput {format_rate(report['throughput_rps'])}, {count}"


def why_inconclusive(report: dict[str, Any]) -> str:
    if report["verdict"] != "inconclusive":
        return ""
    if why := next((why for code, why in _WHY_INCONCLUSIVE.items() if warns(report, code)), ""):
        return why
    objective = deciding_objective(report)
    unit = objective.get("unit", "requests")
    if (unknown := objective.get("unknown", 0)) > objective["misses"] and not objective["within"]:
        total = objective["count"] + unknown
        return f"{objective['label']} is not known for {unknown:,} of {total:,} {unit}, and they may have been late."
    if not objective["count"]:
        return f"No request falls under {objective['label']}."
    side = f"{'Within' if objective['within'] else 'Over'} the limit as {report['source']}"
    if objective["within"] and objective["count"] < objective["needed"]:
        return f"{side}, but 95% confidence takes at least {objective['needed']:,} {unit}."
    return f"{side}, but the run is too short to show that with 95% confidence. Run for longer."


def format_interval(bounds: list[float | None] | None) -> str:
    if not bounds:
        return "no data"
    low, high = (None if bound is None else f"{bound:,.0f}" if bound >= 100 else f"{bound:.3g}" for bound in bounds)
    return f"{low} to {high}" if high else f"{low} or more"
