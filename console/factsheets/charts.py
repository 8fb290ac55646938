"""A factsheet's charts, as points."""

from datetime import datetime

from benchmarks.slo import METRIC_LABELS
from benchmarks.units import DAY_S, format_ms
from console.factsheets.blocks import Chart, Series
from console.factsheets.document import Factsheet, Period

_TICKS = {0.301: "p50", 1: "p90", 2: "p99", 3: "p99.9", 4: "p99.99", 5: "p99.999"}
_DATE_TICKS = 4


def distribution_charts(sheet: Factsheet) -> list[Chart]:
    """The first is of the metric that is nearest to its limit."""
    by_strain = sorted(sheet.result.objectives, key=lambda each: -(each.value_ms or 0) / each.limit_ms)
    metrics = dict.fromkeys([*(each.metric for each in by_strain), "e2e", "ttft", "tpot"])
    return [chart for metric in metrics if (chart := _distribution(sheet, metric))]


def _distribution(sheet: Factsheet, metric: str) -> Chart | None:
    after, before = sheet.result.latency(metric), sheet.before and sheet.before.latency(metric)
    if not after or not after.curve_ms:
        return None
    name = "After" if sheet.before else sheet.result.source.capitalize()
    series = [Series(name, after.curve_nines, after.curve_ms, "main")]
    if before and before.curve_ms:
        series.append(Series("Before", before.curve_nines, before.curve_ms, "other"))
    end = max(each.x[-1] for each in series)
    ticks = [(float(nines), label) for nines, label in _TICKS.items() if nines <= end]
    return Chart(f"{METRIC_LABELS[metric]} by percentile", "ms", ticks, [*series, *_limits(sheet, metric, 0, end)])


def period_chart(sheet: Factsheet, period: Period) -> Chart | None:
    if not (runs := [each for each in period.runs if each.e2e_p99_ms is not None]):
        return None
    first_s, last_s = (each.date.timestamp() for each in (runs[0], runs[-1]))
    margin_s = max((last_s - first_s) / 12, 180)
    first_s, span_s = first_s - margin_s, last_s - first_s + 2 * margin_s
    form = "%m-%d %H:%M" if span_s < 4 * DAY_S else "%Y-%m-%d"
    shares = [(place + 0.5) / _DATE_TICKS for place in range(_DATE_TICKS)]
    zone = runs[0].date.tzinfo
    ticks = [(share, f"{datetime.fromtimestamp(first_s + share * span_s, zone):{form}}") for share in shares]
    places = [(each.date.timestamp() - first_s) / span_s for each in runs]
    points = Series("A run's p99", places, [each.e2e_p99_ms or 0 for each in runs], "points")
    return Chart("p99 e2e over the period (UTC)", "ms", ticks, [points, *_limits(sheet, "e2e", 0, 1)])


def _limits(sheet: Factsheet, metric: str, start: float, end: float) -> list[Series]:
    return [
        Series(f"SLO: {each.label} ≤ {format_ms(each.limit_ms)}", [start, end], [each.limit_ms] * 2, "limit")
        for each in sheet.result.objectives
        if each.metric == metric
    ]
