"""An assessment in words, for pages and commands, and what its charts draw."""

import math
import time
from typing import Any

from django.conf import settings

from benchmarks.monitoring.buckets import FLAG_ADVICE, inside_buckets, next_bound
from benchmarks.monitoring.compliance import COVERAGE_TO_PASS, goodput_rps, histogram_key, late_share
from benchmarks.monitoring.histograms import VITALS
from benchmarks.monitoring.wording import format_failures, format_latency, format_rates, format_seconds
from benchmarks.reports.objectives import INCONCLUSIVE, MET, MISSED
from benchmarks.reports.wording import VERDICT_MARKS
from benchmarks.slo import METRIC_LABELS
from benchmarks.units import DAY_S, HOUR_S, format_share, format_span
from console.monitoring.assessment import all_stages
from console.monitoring.history import Slice, frozen_because, slices_of
from console.monitoring.incident import describe_change, moment
from console.monitoring.models import Monitor, Source, State
from console.monitoring.prometheus import bounds_of, buckets_flag
from console.monitoring.services import settings_of

RANGES_S = {"15m": 900, "1h": HOUR_S, "6h": 6 * HOUR_S, "24h": DAY_S, "3d": 3 * DAY_S, "30d": 30 * DAY_S}

_SLICES = 120
_MOST_MARKS = 50
_OPENINGS = {MET: "Meets its SLO", MISSED: "Misses its SLO", INCONCLUSIVE: "Inconclusive"}
_WITHOUT_FIGURES = {
    State.NO_DATA.value: "? No data",
    State.OWN_LOAD.value: "? tailtuner is loading it, so real traffic cannot be told apart",
    State.STOPPED.value: "Stopped",
}


def verdict_of(assessment: dict[str, Any]) -> str:
    return str(assessment["now"]["verdict"] if assessment["now"] else INCONCLUSIVE)


def monitor_json(monitor: Monitor) -> dict[str, Any]:
    """Its present assessment, with its settings and what is wrong."""
    assessment = monitor.status.as_shown(time.time())
    return {
        "target": monitor.target.name,
        "settings": settings_of(monitor),
        "verdict": verdict_of(assessment),
        "problem": monitor.status.problem or None,
        "frozen_because": frozen_because(monitor.target) or None,
        "buckets_flag": buckets_advice(monitor)[1] or None,
    } | assessment


def headline(assessment: dict[str, Any]) -> str:
    if not (now := assessment["now"]):
        return _WITHOUT_FIGURES[assessment["state"]]
    opening = f"{VERDICT_MARKS[now['verdict']]} {_OPENINGS[now['verdict']]}" + " (simulated)" * assessment["simulated"]
    span = f"in the last {format_span(round(now['span_s']))}"
    if not now["requests"]:
        return f"{opening}: no request was seen {span}"
    p99 = f"p99 {METRIC_LABELS[now['metric']]} {format_latency(now['p99_s'])}"
    requests = f"{now['requests']:,} requests {span}{format_failures(now['failed'])}"
    return f"{opening}: {p99}, goodput {format_rates(now['goodput_rps'])}, {requests}"


def why_in_doubt(now: dict[str, Any] | None) -> str:
    if not (now and now["requests"] and now["verdict"] == INCONCLUSIVE):
        return ""
    if now["coverage"] < COVERAGE_TO_PASS:
        return "Too little of that time was seen to be sure."
    shares = (each["late_share"] for each in now["objectives"] if each["verdict"] == INCONCLUSIVE)
    if any(not each or each[0] < each[1] for each in shares):
        return "For some of them, the metrics cannot tell whether they were within the limit."
    return "They are too few to be sure."


def caveats(monitor: Monitor, assessment: dict[str, Any]) -> list[str]:
    """What the figures cannot say."""
    now, said = assessment["now"], []
    if now and now["coverage"] < 0.9:
        said.append(f"Only {format_share(now['coverage'])} of that time was seen. To pass takes 80%.")
    if monitor.source == Source.GATEWAY:
        return said
    if now and now.get("rejected"):
        said.append(f"The server rejected {now['rejected']:,} more as their callers' errors (4xx), which do not count.")
    if now and now["replicas"] > 1 and monitor.source == Source.SCRAPE:
        said.append(
            f"At least {now['replicas']} replicas answer this URL, and each reading sees one of them. "
            "To see them all, use a Prometheus that reads each."
        )
    bounds = bounds_of(monitor)
    for each in (inside := inside_buckets(monitor.limits, bounds)):
        above, label = next_bound(bounds[each.metric], each.limit_s), METRIC_LABELS.get(each.metric)
        limit = f"The {f'{label} limit' if label else f'{each.metric} budget'} of {format_seconds(each.limit_s)}"
        below = format_seconds(max((bound for bound in bounds[each.metric] if bound < each.limit_s), default=0))
        alerts = f", and alerts count only those above {format_seconds(above)}" if label and above < math.inf else ""
        said.append(
            f"{limit} is beyond the server's last bucket, so nothing is surely late and nothing alerts."
            if above == math.inf
            else f"{limit} cuts the server's bucket from {below} to {format_seconds(above)}. The {each.unit} in it "
            f"may be late or not{alerts}."
        )
    if inside:
        said.append("A limit on a bucket's bound is exact.")
    if now and now.get("left"):
        said.append(
            f"{now['left']:,} lost their caller during the reply. The server does not say whether callers timed out or "
            "pressed Stop in good time, so alerts count them as late. A gateway's records can tell."
        )
    blind = "The server's metrics leave out requests that it never got, and time spent before it."
    return [*said, blind + ("" if monitor.probe else " A probe would notice a server that nobody can reach.")]


def buckets_advice(monitor: Monitor) -> tuple[str, str]:
    """A sentence, and the flag that it ends in. A gateway's records are exact without one."""
    guess = (
        "" if monitor.status.remembered.bounds else "Until the server is read, its buckets are taken to be the usual. "
    )
    return guess + FLAG_ADVICE, "" if monitor.source == Source.GATEWAY else buckets_flag(monitor)


def chart_data(monitor: Monitor, range_s: float, now_s: float) -> dict[str, Any]:
    """Times are in Unix milliseconds."""
    start_s = max(now_s - range_s, min(monitor.status.began_s, now_s - settings.MONITOR_INTERVAL_S))
    slices = slices_of(monitor.pk, start_s, now_s, step_s=(now_s - start_s) / _SLICES)
    seen, stages = [each for each in slices if each.tally.seen_s > 0], all_stages(monitor)
    tallies = [each.tally for each in seen]
    return {
        "range": [start_s * 1000, now_s * 1000],
        "spans": [_span_ms(each, each.tally.seen_s) for each in seen],
        "own_load": [_span_ms(each, each.tally.own_load_s) for each in slices if each.tally.own_load_s > 0],
        "objectives": [
            {
                "label": objective.label,
                "unit": objective.unit,
                "ms": objective.limit_s * 1000,
                "allowed_share": objective.allowed_share,
                "values_s": [each[histogram_key(objective)].percentile(objective.percentile) for each in tallies],
                "late_shares": [late_share(each, objective) for each in tallies],
            }
            for objective in monitor.slo
        ],
        "stages": [{"name": stage.name, "means_s": [each[stage.key].mean for each in tallies]} for stage in stages],
        "arrivals_rps": [each.demand_rps for each in tallies],
        "rates_rps": [each.rate_rps for each in tallies],
        "goodputs_rps": [goodput_rps(each, monitor.slo) for each in tallies],
        "prompt_tokens": [each["prompt_tokens"].mean for each in tallies],
        "output_tokens": [each["output_tokens"].mean for each in tallies],
        "requests": [each.requests for each in tallies],
        "failed": [each.failed for each in tallies],
        "vitals": _vitals(slices),
        "rollouts": _rollout_spans(monitor, start_s, now_s),
        "marks": _setting_marks(monitor, start_s)
        + [{"at": each.end_s * 1000, "label": "", "text": "Restart"} for each in slices if each.has_restart],
    }


def _vitals(slices: list[Slice]) -> dict[str, Any]:
    """With spans of their own, since they go on under our own load."""
    times_s = ((each, max(each.tally.vitals.get(VITALS[key], 0) for key in ("running", "waiting"))) for each in slices)
    read = [(each, read_s) for each, read_s in times_s if read_s > 0]
    values = {key: [each.tally.vital(key) for each, _ in read] for key in VITALS}
    return {"spans": [_span_ms(*each) for each in read], **values}


def _rollout_spans(monitor: Monitor, start_s: float, now_s: float) -> list[dict[str, Any]]:
    begun = monitor.target.rollout_set.exclude(ended_at__lt=moment(start_s))
    rows = begun.values_list("pk", "started_at", "ended_at", "is_live")[:_MOST_MARKS]
    return [
        {
            "rollout": pk,
            "span": [began.timestamp() * 1000, (ended or moment(now_s)).timestamp() * 1000],
            "live": is_live,
        }
        for pk, began, ended, is_live in rows
        if began
    ]


def _span_ms(piece: Slice, length_s: float) -> list[float]:
    """Only as long as the time that was seen, so that the rest shows as a gap."""
    return [max(piece.start_s, piece.end_s - length_s) * 1000, piece.end_s * 1000]


def _setting_marks(monitor: Monitor, start_s: float) -> list[dict[str, Any]]:
    history = list(monitor.target.history.all()[: _MOST_MARKS + 1])
    pairs = zip(history[:_MOST_MARKS], [*history[1:], None], strict=False)
    start = moment(start_s)
    texts = ((each.since, f"{each.why}: {describe_change(each, earlier)}") for each, earlier in pairs)
    return [{"at": at.timestamp() * 1000, "label": "settings", "text": text} for at, text in texts if at >= start]
