"""Lays a factsheet out once, for the page, the HTML file, the PDF and Markdown alike, and two versions side by side."""

import re
from collections.abc import Callable, Iterator

import msgspec

from benchmarks.engines.knobs import format_knobs, format_value
from benchmarks.reports.comparison import Figure, compared_row
from benchmarks.reports.wording import format_rate
from benchmarks.slo import GAP_METRICS, METRIC_LABELS
from benchmarks.units import format_ms, format_share
from console.factsheets.blocks import (
    NOT_STATED,
    Block,
    Cell,
    Code,
    Facts,
    Layout,
    Section,
    Table,
    Text,
    amount,
    distribution_charts,
    error_share,
    period_chart,
    verdict_cell,
)
from console.factsheets.document import Estimate, Factsheet, Measurement, Period, with_text_changed
from console.factsheets.front_page import (
    MOST_COMMAND_CHARS,
    MOST_NOTE_CHARS,
    front_rows,
    group_table,
    settings_text,
    tiles_of,
)
from console.runs.summaries import TURN_HEADINGS, USUAL_METRICS, traffic_facts, turn_rows

# Control characters break an SVG, and a direction override could make a figure beside it read backwards.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ufffe\uffff]")


def layout_of(sheet: Factsheet) -> Layout:
    sheet = with_text_changed(sheet, lambda text: _UNPRINTABLE.sub("", text))
    standing = "Draft" if sheet.version is None else f"Version {sheet.version}"
    return Layout(
        title=sheet.subject.model or "Unnamed model",
        subtitle=" · ".join(filter(None, [sheet.subject.target, sheet.about, standing])),
        is_simulated=sheet.source == "simulated",
        verdict=sheet.verdict or "",
        headline=sheet.headline,
        remarks=sheet.remarks,
        tiles=tiles_of(sheet),
        front=front_rows(sheet),
        details=list(_details(sheet)),
        footer=f"{standing}, made {sheet.made_at:%Y-%m-%d %H:%M} UTC with {sheet.made_with}",
    )


def compared_versions(first: Factsheet, second: Factsheet, names: tuple[str, str]) -> list[Table]:
    conditions = _conditions_table(first.result, second.result, names)
    labels = ("model", "revision", "engine", "engine_version", "hardware", "intended_use", "limits")
    subject = [
        _changed(
            name.replace("_", " ").capitalize(),
            *(getattr(each.subject, name) or NOT_STATED for each in (first, second)),
        )
        for name in labels
    ]
    return [
        _compared_table(first.result, second.result, names),
        Table(conditions.headings, subject + conditions.rows, 4),
    ]


def _details(sheet: Factsheet) -> Iterator[Section]:
    result, names = sheet.result, ("Before", "After")
    if before := sheet.before:
        caveats = [Text(f"Before: {each.message}", "warning") for each in before.warnings]
        hashed = Code(f"SHA-256 of run {before.run}'s records, as CSV", before.records_sha256 or "no longer kept")
        tables = [_conditions_table(before, result, names), _compared_table(before, result, names)]
        yield Section("Before and after", [*tables, *caveats, hashed])
    if sheet.period:
        chart = period_chart(sheet, sheet.period)
        yield Section("Over the period", [*([chart] if chart else []), _period_table(sheet.period)])
    if charts := distribution_charts(sheet)[1:]:
        yield Section("Other distributions", [*charts[::2]], [*charts[1::2]])
    if result.stalls:
        yield Section("Stalls", [Text(result.stalls)])
    if sessions := msgspec.to_builtins(result.sessions):
        by_turn = Table(TURN_HEADINGS, [list(map(Cell, row)) for row in turn_rows(sessions)])
        yield Section("Sessions", [*(Text(text) for _, text in traffic_facts({"sessions": sessions})), by_turn])
    if result.fairness.groups:
        note = "A failed request is grouped by the lengths that it asked for. A p99 from under 300 requests is rough."
        yield Section("Every group", [group_table(result.fairness.groups, in_full=True), Text(note, "muted")])
    if result.errors:
        rows = [[Cell(each.kind), Cell(each.example), Cell(f"{each.count:,}")] for each in result.errors]
        yield Section("Errors", [Table(["Kind", "Example", "Count"], rows, text_columns=2)])
    if result.warnings:
        yield Section("Warnings", [Text(f"{each.message} ({each.code})", "warning") for each in result.warnings])
    if whole := _in_full(sheet):
        yield Section("In full", whole)
    yield Section("Method", [Text(sentence) for sentence in sheet.method])


def _in_full(sheet: Factsheet) -> list[Block]:
    """What the first page had to shorten."""
    subject = msgspec.structs.asdict(sheet.subject)
    texts = [
        *((name.replace("_", " ").capitalize(), text) for name, text in subject.items() if isinstance(text, str)),
        *sheet.subject.simulation,
        *(("Settings", settings_text(sheet.result)), ("Workload", sheet.result.workload)),
    ]
    rows = [(label, text) for label, text in texts if len(text) > MOST_NOTE_CHARS / 2 or "\n" in text]
    blocks: list[Block] = [Facts(rows)] if any(len(text) > MOST_NOTE_CHARS or "\n" in text for _, text in rows) else []
    is_long = sheet.command and len(sheet.command) > MOST_COMMAND_CHARS
    return [*blocks, *([Code("To repeat it", sheet.command or "")] if is_long else [])]


def _period_table(period: Period) -> Table:
    rows = [
        [
            Cell(f"Run {each.run}", f"{each.date:%Y-%m-%d %H:%M} UTC"),
            Cell(each.load, format_knobs(each.settings)),
            verdict_cell(each.verdict),
            Cell(format_ms(each.e2e_p99_ms)),
            Cell(format_rate(each.goodput_rps)),
            Cell(amount(each.joules_per_request, "J")),
        ]
        for each in period.runs
    ]
    return Table(["Run", "Load and settings", "Verdict", "p99 e2e", "Goodput", "Energy"], rows, text_columns=3)


def _compared_table(first: Measurement, second: Measurement, names: tuple[str, str]) -> Table:
    pair = (first, second)
    rows = [[Cell("Verdict"), *(verdict_cell(each.verdict) for each in pair), Cell("")]]
    rows.append(_measured("Throughput", first.throughput_rps, second.throughput_rps, format_rate))
    if _specs(first) == _specs(second) and first.objectives:  # Under different SLOs they measure different things.
        rows.append(_measured("Goodput", first.goodput_rps, second.goodput_rps, format_rate))
        rows.append(_stated("Attainment", *(format_share(each.attainment) for each in pair)))
    for metric in USUAL_METRICS:
        is_known = metric not in GAP_METRICS or first.latency(metric) or second.latency(metric)
        for name in ("p50", "p95", "p99") if is_known else ():
            one, other = (getattr(each.latency(metric), f"{name}_ms", None) for each in pair)
            rows.append(_measured(f"{name} {METRIC_LABELS[metric]}", one, other, format_ms))
    joules = (each.energy.joules_per_request if each.energy else None for each in pair)
    costs = (each.cost.per_million_output_tokens if each.cost else None for each in pair)
    rows += [
        _stated("Errors", *map(error_share, pair)),
        _stated("Requests", *(f"{each.requests:,}" for each in pair)),
        _stated("Energy per request", *(amount(each, "J") for each in joules)),
        _stated("Cost per million output tokens", *map(amount, costs)),
    ]
    return Table(["Figure", *names, "Change"], rows)


def _conditions_table(first: Measurement, second: Measurement, names: tuple[str, str]) -> Table:
    pair = (first, second)
    knobs = dict.fromkeys([*first.settings, *second.settings])
    rows = [
        _changed("Run", *(f"{each.run}, {each.source}, {each.date:%Y-%m-%d %H:%M} UTC" for each in pair), mark=False),
        _changed("Load", first.load, second.load),
        _changed("Workload", first.workload, second.workload),
        _changed("SLO", *(", ".join(_specs(each)) or "none" for each in pair)),
        *(_changed(name, *(format_value(each.settings.get(name)) for each in pair)) for name in knobs),
    ]
    return Table(["Condition", *names, "Change"], rows, text_columns=4)


def _specs(result: Measurement) -> list[str]:
    return sorted(each.spec for each in result.objectives)


def _measured(
    label: str, one: Estimate | None, other: Estimate | None, write: Callable[[float | None], str]
) -> list[Cell]:
    figures: list[Figure] = [(each.value, (each.low, each.high)) if each else None for each in (one, other)]
    cells = compared_row(label, "", figures)["cells"]
    return [Cell(label), *(Cell(write(cell["value"])) for cell in cells), Cell(cells[1]["reading"])]


def _stated(label: str, *texts: str) -> list[Cell]:
    return [Cell(label), *map(Cell, texts), Cell("")]


def _changed(label: str, *texts: str, mark: bool = True) -> list[Cell]:
    return [Cell(label), *map(Cell, texts), Cell("changed" if mark and len(set(texts)) > 1 else "")]
