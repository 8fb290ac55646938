"""What every printed format is made of: blocks, and a factsheet's figures as cells, sentences and charts.

All text is plain, and each format escapes it in its own way.
"""

import math
from datetime import datetime
from typing import Literal

import msgspec

from benchmarks.reports.footprint import format_figure
from benchmarks.reports.wording import VERDICT_MARKS, format_interval, format_rate
from benchmarks.units import DAY_S, format_ms, format_share
from console.factsheets.document import BreakingPoint, Estimate, Factsheet, Group, LoadMark, Measurement, Period
from console.runs.summaries import metric_heading

NOT_MEASURED, NOT_STATED = "not measured", "not stated"
GROUPINGS = {"prompt_tokens": "Prompt tokens", "output_tokens": "Output tokens", "cohort": "Cohort"}
_PERCENTILE_TICKS = {0.301: "p50", 1: "p90", 2: "p99", 3: "p99.9", 4: "p99.99", 5: "p99.999"}
_DATE_TICKS = 4


class _Block(msgspec.Struct, frozen=True, tag_field="kind", tag=str.lower):
    @property
    def kind(self) -> str:
        return type(self).__name__.lower()


class Text(_Block, frozen=True):
    text: str
    tone: Literal["plain", "muted", "warning"] = "plain"


class Code(_Block, frozen=True):
    label: str
    text: str


class Facts(_Block, frozen=True):
    rows: list[tuple[str, str]]


class Cell(msgspec.Struct, frozen=True):
    text: str
    note: str = ""
    verdict: str = ""


class Table(_Block, frozen=True):
    headings: list[str]
    rows: list[list[Cell]]
    text_columns: int = 1  # The rest hold numbers.


class Series(msgspec.Struct, frozen=True):
    name: str
    x: list[float]
    y: list[float]
    style: Literal["main", "other", "points", "limit"]


class Chart(_Block, frozen=True):
    title: str
    unit: str
    x_ticks: list[tuple[float, str]]
    series: list[Series]


Block = Text | Code | Facts | Table | Chart


class Section(msgspec.Struct, frozen=True):
    """Blocks `beside` the others take a second column."""

    title: str
    blocks: list[Block]
    beside: list[Block] = []


class Tile(msgspec.Struct, frozen=True):
    label: str
    figure: str
    note: str


class Layout(msgspec.Struct, frozen=True, kw_only=True):
    title: str
    subtitle: str
    is_simulated: bool
    verdict: str
    headline: str
    remarks: list[str]
    tiles: list[Tile]
    front: list[list[Section]]  # The first page, row by row.
    details: list[Section]
    footer: str


def amount(value: float | None, unit: str = "") -> str:
    return NOT_MEASURED if value is None else f"{format_figure(value)} {unit}".strip()


def latency_cell(estimate: Estimate) -> Cell:
    return Cell(format_ms(estimate.value), format_interval([estimate.low, estimate.high]))


def verdict_cell(verdict: str | None) -> Cell:
    return Cell(f"{VERDICT_MARKS[verdict]} {verdict}", verdict=verdict) if verdict else Cell("no SLO")


def error_share(result: Measurement) -> str:
    """Rounded up, so that a few failures never read as none."""
    return "no data" if result.error_rate is None else f"{math.ceil(result.error_rate * 10_000 - 1e-6) / 100:g}%"


def _group_name(group: Group) -> str:
    names = {"prompt_tokens": "prompts of {} tokens", "output_tokens": "replies of {} tokens", "cohort": "cohort {}"}
    return names[group.by].format(group.label)


def worst_served(result: Measurement) -> str:
    fairness, worst = result.fairness, result.fairness.worst
    if worst is None:
        return (
            "There are no groups to compare: the requests were alike in length and had no cohort, or too few succeeded."
        )
    figures = f"p99 e2e {format_ms(worst.e2e_p99_ms)} over {worst.count:,} requests"
    if all(group.attainment == worst.attainment for group in fairness.groups):
        return f"Worst served: {_group_name(worst)}, with {figures}. No group had a lower share of good requests."
    noise = "beyond" if fairness.gap_exceeds_noise else "within"
    return (
        f"Worst served: {_group_name(worst)}, with {format_share(worst.attainment)} good and {figures}. "
        f"Its gap to the rest is {noise} what chance would give."
    )


def breaking_text(point: BreakingPoint | None, *, in_sessions: bool) -> str:
    def at(mark: LoadMark) -> str:
        load = f"concurrency {mark.load:g}" if point and point.knob == "concurrency" else format_rate(mark.load)
        return f"{load.replace('req/s', 'sessions/s') if in_sessions else load} (run {mark.run})"

    if point is None:
        return NOT_MEASURED
    held = f"held at {at(point.held)}" if point.held else "held at no load that was tried"
    if point.broke is None:
        return f"not found: it {held}, and no higher load was shown to miss, in {point.found_by}"
    return f"at {at(point.broke)}; it {held}, in {point.found_by}"


def shortened(text: str, most: int) -> str:
    """For the first page. The details have it whole."""
    text = " ".join(text.split())
    return text if len(text) <= most else f"{text[: most - 20].rstrip()}… (whole overleaf)"


def distribution_charts(sheet: Factsheet) -> list[Chart]:
    """The first is of the metric that is nearest to its limit."""
    by_strain = sorted(sheet.result.objectives, key=lambda each: -(each.value_ms or 0) / each.limit_ms)
    metrics = dict.fromkeys([*(each.metric for each in by_strain), "e2e", "ttft", "tpot", "itl", "max_itl"])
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
