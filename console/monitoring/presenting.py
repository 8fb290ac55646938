"""An assessment in words, for pages and commands."""

from typing import Any

from benchmarks.monitoring.export import next_bound
from benchmarks.monitoring.wording import format_latency, format_rates, format_seconds
from benchmarks.reports.objectives import INCONCLUSIVE, MET, MISSED
from benchmarks.reports.wording import VERDICT_MARKS
from benchmarks.slo import METRIC_LABELS
from benchmarks.units import format_share, format_span
from console.monitoring.exporting import bounds_of
from console.monitoring.models import Monitor, Source, State

_OPENINGS = {MET: "Meets its SLO", MISSED: "Misses its SLO", INCONCLUSIVE: "Inconclusive"}
_WITHOUT_FIGURES = {
    State.NO_DATA.value: "? No data",
    State.OWN_LOAD.value: "? tailtuner is loading it, so real traffic cannot be told apart",
    State.STOPPED.value: "Stopped",
}


def verdict_of(assessment: dict[str, Any]) -> str:
    return str(assessment["now"]["verdict"] if assessment["now"] else INCONCLUSIVE)


def headline(assessment: dict[str, Any]) -> str:
    if not (now := assessment["now"]):
        return _WITHOUT_FIGURES[assessment["state"]]
    opening = f"{VERDICT_MARKS[now['verdict']]} {_OPENINGS[now['verdict']]}" + " (simulated)" * assessment["simulated"]
    span = f"in the last {format_span(round(now['span_s']))}"
    if not now["requests"]:
        return f"{opening}: no request was seen {span}"
    p99 = f"p99 {METRIC_LABELS[now['metric']]} {format_latency(now['p99_s'])}"
    return f"{opening}: {p99}, goodput {format_rates(now['goodput_rps'])}, {now['requests']:,} requests {span}"


def caveats(monitor: Monitor, assessment: dict[str, Any]) -> list[str]:
    """What the figures cannot say."""
    now, said = assessment["now"], []
    if now and now["coverage"] < 0.9:
        said.append(f"Only {format_share(now['coverage'])} of that time was seen. To pass takes 80%.")
    if monitor.source == Source.GATEWAY:
        return said
    bounds = bounds_of(monitor)
    limits = {(each.metric, each.limit_s) for each in monitor.watched}
    for metric, limit_s in sorted(each for each in limits if each[0] in bounds):
        above, limit = (
            next_bound(bounds[metric], limit_s),
            f"The {METRIC_LABELS[metric]} limit of {format_seconds(limit_s)}",
        )
        if above is None:
            said.append(f"{limit} is beyond the server's last bucket, so no request is surely late and nothing alerts.")
        elif above > limit_s + 1e-9:
            below = format_seconds(max((bound for bound in bounds[metric] if bound < limit_s), default=0))
            said.append(
                f"{limit} cuts the server's bucket from {below} to {format_seconds(above)}. Requests in it may be late "
                f"or not, and alerts count only those above {format_seconds(above)}. A limit on a bound is exact."
            )
    blind = "The server's metrics leave out requests that it refused or never got, and time spent before it."
    return [*said, blind + ("" if monitor.probe else " A probe would notice a server that refuses everything.")]
