"""Lays a factsheet out once, for the page, the HTML file, the PDF and Markdown alike."""

import re
from collections.abc import Iterator

import msgspec

from benchmarks.engines.knobs import format_knobs
from benchmarks.reports.wording import format_rate
from benchmarks.units import format_ms
from console.factsheets.blocks import Block, Cell, Code, Facts, Layout, Section, Table, Text
from console.factsheets.charts import distribution_charts, period_chart
from console.factsheets.comparing import compared_table, conditions_table
from console.factsheets.document import Factsheet, Period, with_text_changed
from console.factsheets.front_page import (
    MOST_COMMAND_CHARS,
    MOST_NOTE_CHARS,
    front_rows,
    group_table,
    settings_text,
    tiles_of,
)
from console.factsheets.wording import amount, verdict_cell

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


def _details(sheet: Factsheet) -> Iterator[Section]:
    result, names = sheet.result, ("Before", "After")
    if before := sheet.before:
        caveats = [Text(f"Before: {each.message}", "warning") for each in before.warnings]
        hashed = Code(f"SHA-256 of run {before.run}'s records, as CSV", before.records_sha256 or "no longer kept")
        tables = [conditions_table(before, result, names), compared_table(before, result, names)]
        yield Section("Before and after", [*tables, *caveats, hashed])
    if sheet.period:
        chart = period_chart(sheet, sheet.period)
        yield Section("Over the period", [*([chart] if chart else []), _period_table(sheet.period)])
    if charts := distribution_charts(sheet)[1:]:
        yield Section("Other distributions", [*charts[::2]], [*charts[1::2]])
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
