"""A chart as SVG, for paper and for files that run no script."""

import math
from collections.abc import Iterator
from html import escape

from console.factsheets.blocks import Chart, Series

_LEFT, _RIGHT, _BOTTOM = 46, 14, 20
_LEGEND_ROW, _CHAR_WIDTH = 14, 5.9
_MUTED, _GRID = "#586174", "#dce0e8"
_STROKES = {
    "main": 'stroke="#3556d4" stroke-width="2"',
    "other": 'stroke="#b96a14" stroke-width="1.8" stroke-dasharray="1.5 3"',
    "limit": 'stroke="#b4231d" stroke-width="1.2" stroke-dasharray="6 4"',
}


def chart_svg(chart: Chart, *, is_wide: bool) -> str:
    width, height = 820 if is_wide else 400, 170
    legend, top = _legend(chart.series, width)
    step = _round_step(max(value for each in chart.series for value in each.y) or 1)
    steps = math.ceil(max(value for each in chart.series for value in each.y) / step * 1.02) or 1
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
