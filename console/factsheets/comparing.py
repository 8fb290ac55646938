"""Two measurements side by side: a study's before and after, or two published versions."""

from collections.abc import Callable

from benchmarks.engines.knobs import format_value
from benchmarks.reports.comparison import Figure, compared_row
from benchmarks.reports.wording import format_rate
from benchmarks.slo import METRIC_LABELS
from benchmarks.units import format_ms, format_share
from console.factsheets.blocks import Cell, Table
from console.factsheets.document import Estimate, Factsheet, Measurement
from console.factsheets.wording import NOT_STATED, amount, error_share, verdict_cell


def compared_table(first: Measurement, second: Measurement, names: tuple[str, str]) -> Table:
    pair = (first, second)
    rows = [[Cell("Verdict"), *(verdict_cell(each.verdict) for each in pair), Cell("")]]
    rows.append(_measured("Throughput", first.throughput_rps, second.throughput_rps, format_rate))
    if _specs(first) == _specs(second) and first.objectives:  # Under different SLOs they measure different things.
        rows.append(_measured("Goodput", first.goodput_rps, second.goodput_rps, format_rate))
        rows.append(_stated("Attainment", *(format_share(each.attainment) for each in pair)))
    for metric in ("ttft", "tpot", "e2e"):
        for name in ("p50", "p95", "p99"):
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


def conditions_table(first: Measurement, second: Measurement, names: tuple[str, str]) -> Table:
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


def compared_versions(first: Factsheet, second: Factsheet, names: tuple[str, str]) -> list[Table]:
    conditions = conditions_table(first.result, second.result, names)
    labels = ("model", "revision", "engine", "engine_version", "hardware", "intended_use", "limits")
    subject = [
        _changed(
            name.replace("_", " ").capitalize(),
            *(getattr(each.subject, name) or NOT_STATED for each in (first, second)),
        )
        for name in labels
    ]
    return [
        compared_table(first.result, second.result, names),
        Table(conditions.headings, subject + conditions.rows, 4),
    ]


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
