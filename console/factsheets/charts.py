"""A factsheet's charts, and each as SVG, for paper and for files that run no script."""

import math
from collections.abc import Iterator
from datetime import datetime
from html import escape

from benchmarks.units import DAY_S, format_ms
from console.factsheets.blocks import Chart, Series
from console.factsheets.document import Factsheet, Period
from console.runs.summaries import metric_heading

_PERCENTILE_TICKS = {0.301: "p50", 1: "p90", 2: "p99", 3: "p99.9", 4: "p99.99", 5: "p99.999"}
_DATE_TICKS = 4
_LEFT, _RIGHT, _BOTTOM = 46, 14, 20
_LEGEND_ROW, _CHAR_WIDTH = 14, 5.9
_MUTED, _GRID = "#586174", "#dce0e8"
_STROKES = {
    "main": 'stroke="#3556d4" stroke-width="2"',
    "other": 'stroke="#b96a14" stroke-width="1.8" stroke-dasharray="1.5 3"',
    "limit": 'stroke="#b4231d" stroke-width="1.2" stroke-dasharray="6 4"',
}


def distribution_charts(sheet: Factsheet) -> list[Chart]:
    """The first is of the metric that is nearest to its limit."""
    by_strain = sorted(sheet.on_front.objectives, key=lambda each: -(each.value_ms or 0) / each.limit_ms)
    metrics = dict.fromkeys([*(each.metric for each in by_strain), "e2e", "ttft", "tpot", "itl", "max_itl"])
    return [chart for metric in metrics if (chart := _distribution(sheet, metric))]


def _distribution(sheet: Factsheet, metric: str) -> Chart | None:
    after, before = sheet.on_front.latency(metric), sheet.before and sheet.before.latency(metric)
    if not after or not after.curve_ms:
        return None
    name = "Proved" if sheet.proved else "After" if sheet.before else sheet.result.source.capitalize()
    series = [Series(name, after.curve_nines, after.curve_ms, "main")]
    if before and before.curve_ms:
        series.append(Series("Before", before.curve_nines, before.curve_ms, "other"))
    end = max(each.x[-1] for each in series)
    ticks = [(float(nines), label) for nines, label in _PERCENTILE_TICKS.items() if nines <= end]
    return Chart(f"{metric_heading(metric)} by percentile", "ms", ticks, [*series, *_limits(sheet, metric, 0, end)])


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


def chart_svg(chart: Chart, *, is_wide: bool) -> str:
    width, height = 820 if is_wide else 400, 170
    legend, top = _legend(chart.series, width)
    highest = max(value for each in chart.series for value in each.y)
    step = _round_step(highest or 1)
    steps = math.ceil(highest / step * 1.02) or 1
    x_end = max(1, *(value for each in chart.series for value in each.x))

    def x_at(value: float) -> float:
        return round(_LEFT + value / x_end * (width - _LEFT - _RIGHT), 1)

    def y_at(value: float) -> float:
        return round(height - _BOTTOM - value / (steps * step) * (height - _BOTTOM - top), 1)

    parts = [_text(0, 10, chart.unit, "start"), *legend]
    for value in (number * step for number in range(steps + 1)):
        parts.append(f'<path d="M{_LEFT} {y_at(value)}H{width - _RIGHT}" stroke="{_GRID}"/>')
        parts.append(_text(_LEFT - 6, y_at(value) + 3.5, f"{value:,.10g}", "end"))
    for value, label in chart.x_ticks:
        parts.append(f'<path d="M{x_at(value)} {top}V{height - _BOTTOM + 3}" stroke="{_GRID}"/>')
        parts.append(_text(x_at(value), height - 5, label, "middle"))
    for each in reversed(chart.series):
        parts += _marks(each.style, [(x_at(x), y_at(y)) for x, y in zip(each.x, each.y, strict=True)])
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" role="img" '
        f'aria-label="{escape(chart.title)}" font-family="Noto Sans, system-ui, sans-serif" font-size="10.5">'
        f"{''.join(parts)}</svg>"
    )


def _round_step(top: float) -> float:
    power = 10.0 ** math.floor(math.log10(top / 5))
    return next(power * factor for factor in (1, 2, 5, 10) if top / (power * factor) <= 5)


def _legend(series: list[Series], width: int) -> tuple[list[str], int]:
    """Its parts, and where the plot begins below it."""
    parts: list[str] = []
    x, y = float(_LEFT), 10
    for each in series:
        length = 30 + _CHAR_WIDTH * len(each.name)
        if x > _LEFT and x + length > width:
            x, y = _LEFT, y + _LEGEND_ROW
        sample = [(x + 9, y - 3.5)] if each.style == "points" else [(x, y - 3.5), (x + 18, y - 3.5)]
        parts += [*_marks(each.style, sample), _text(x + 22, y, each.name, "start")]
        x += length
    return parts, y + 12


def _marks(style: str, points: list[tuple[float, float]]) -> Iterator[str]:
    if style == "points":
        yield from (f'<circle cx="{x}" cy="{y}" r="3" fill="#3556d4"/>' for x, y in points)
    else:
        path = " ".join(f"{x},{y}" for x, y in points)
        yield f'<polyline points="{path}" fill="none" stroke-linejoin="round" {_STROKES[style]}/>'


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}" fill="{_MUTED}">{escape(text)}</text>'
