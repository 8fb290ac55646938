"""A scenario file: TOML text in, an experiment out. docs/reference/simulation.md describes the format."""

import re
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import msgspec

from benchmarks.errors import BadInput
from benchmarks.slo import Slo
from tuner.experiments.design import Design
from tuner.experiments.figures import SLO_FIGURES, Figure, find_figure, format_position
from tuner.validation import check_keys, convert, quoted, suggest

FORMAT = 1
MAX_FILE_CHARACTERS = 100_000
MAX_VARIANTS = 200
MAX_CALLS = 50_000_000  # Over all variants: about an hour.
MAX_FIGURES = 40
_LONGEST_NAME = 80
# These would steer a terminal, or turn a table's row around. Joiners, which emoji and some scripts need, are text.
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")

TomlTable = dict[str, Any]
Position = bool | int | float | str


class ChartSpec(msgspec.Struct, frozen=True, kw_only=True):
    figure: str
    over_time: bool = False
    log: bool = False
    theory: Literal["multi-bin", "fan-out"] | None = None


class Show(msgspec.Struct, frozen=True, kw_only=True):
    columns: tuple[str, ...] = ()
    charts: tuple[ChartSpec, ...] = ()
    read: tuple[str, ...] = ()  # The figures that the reading is about.


class Variant(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    series: str  # The name of its [[variants]] entry, which a sweep makes many of.
    position: Position | None  # Its value of the swept field; None if it is not swept.
    changed: tuple[str, ...]  # The fields that it sets, with dots.
    design: Design

    def slo_for(self, figure: Figure) -> Slo:
        is_named = figure.scope and figure.kind in SLO_FIGURES
        return self.design.named_slos[figure.scope] if is_named else self.design.main_slo


class Experiment(msgspec.Struct, frozen=True, kw_only=True):
    title: str
    about: str
    variants: tuple[Variant, ...]
    sweep_label: str
    show: Show

    @property
    def figures(self) -> list[Figure]:
        names = [*self.show.columns, *self.show.read, *(each.figure for each in self.show.charts)]
        return list(dict.fromkeys(map(find_figure, names)))


class _Header(msgspec.Struct, kw_only=True):
    title: str
    about: str = ""
    variants: tuple[TomlTable, ...] = ()
    sweep: TomlTable = {}
    show: Show = Show()


def parse_experiment(text: str) -> Experiment:
    raw = _read_toml(text)
    _check_format(raw.pop("format", None))
    check_keys(raw, [*_Header.__struct_fields__, *Design.__struct_fields__])
    header = convert({key: raw.pop(key) for key in _Header.__struct_fields__ if key in raw}, _Header)
    title = _name(header.title, field="title", longest=200)
    convert({"engine": {}, "traffic": {}} | raw, Design)  # So that no variant is blamed for a mistake that all share.
    label = header.sweep.pop("label", None)
    sweep = _read_sweep(header.sweep)
    swept = next(iter(sweep), "")
    label = swept.rpartition(".")[2] if label is None else _name(label, field="sweep.label")
    if (count := max(len(header.variants), 1) * len(sweep.get(swept, [None]))) > MAX_VARIANTS:
        raise BadInput(f"That is {count:,} variants. Keep to {MAX_VARIANTS}, with the sweep's.", field="variants")
    variants = tuple(_variants(raw, header.variants, sweep, label))
    _check_variants(variants)
    about, show = " ".join(header.about.split()), _completed(header.show, variants)
    return Experiment(title=title, about=about, variants=variants, sweep_label=label, show=show)


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Says which variant an error is about."""
    try:
        yield
    except BadInput as error:
        raise BadInput(f"In the variant “{name}”: {error}" if name else str(error), field=error.field) from None


def _read_toml(text: str) -> TomlTable:
    if len(text) > MAX_FILE_CHARACTERS:
        raise BadInput(
            f"That is {len(text):,} characters, and a scenario has at most {MAX_FILE_CHARACTERS:,}. "
            "If it is a trace, give it as the trace."
        )
    try:
        return tomllib.loads(text.removeprefix("\ufeff"))
    except tomllib.TOMLDecodeError as error:
        raise BadInput(f"The scenario is not valid TOML: {error}. Correct that line; text goes in quotes.") from None
    except (ValueError, RecursionError):
        raise BadInput("The scenario holds an absurdly long number or deep nesting. Take it out.") from None


def _check_format(version: Any) -> None:
    if type(version) is int and version > FORMAT:
        raise BadInput(f"This scenario is in format {version}, from a newer tailtuner. Upgrade.", field="format")
    if version is None:
        raise BadInput(f"The scenario does not give its format. Start it with: format = {FORMAT}", field="format")
    if type(version) is not int or version != FORMAT:
        raise BadInput(f"format is {quoted(version)}. Write the bare whole number: format = {FORMAT}", field="format")


def _name(value: Any, *, field: str, longest: int = _LONGEST_NAME) -> str:
    name = " ".join(value.split()) if isinstance(value, str) else ""
    if not name:
        raise BadInput(f"{field} needs a name in quotes. Give one.", field=field)
    if len(name) > longest:
        raise BadInput(f"{field} has {len(name):,} characters. Keep to {longest}.", field=field)
    if control := _CONTROL.search(name):
        raise BadInput(f"{field} holds the control character U+{ord(control[0]):04X}. Take it out.", field=field)
    return name


def _flattened(table: TomlTable, path: tuple[str, ...] = ()) -> dict[tuple[str, ...], Any]:
    flat: dict[tuple[str, ...], Any] = {}
    for key, value in table.items():
        is_branch = isinstance(value, dict) and value and len(path) < 2  # No field lies deeper.
        flat |= _flattened(value, (*path, key)) if is_branch else {(*path, key): value}
    return flat


def _with(table: Any, path: tuple[str, ...], value: Any) -> Any:
    if not path:
        return value
    if isinstance(table, list) and table:  # As in fleet.faults.slowness, which changes every fault.
        return [_with(each, path, value) for each in table]
    table = table if isinstance(table, dict) else {}
    return table | {path[0]: _with(table.get(path[0]), path[1:], value)}


def _read_sweep(table: TomlTable) -> dict[str, list[Position]]:
    """The first field is the axis, and any others move in step with it."""
    sweep = {".".join(path): values for path, values in _flattened(table).items()}
    for field, values in sweep.items():
        name, axis = f"sweep.{field}", next(iter(sweep.values()))
        if not isinstance(values, list) or not values or not all(isinstance(each, Position) for each in values):
            raise BadInput(f"{name} is not a list of values. Write it like [1, 2, 4].", field=name)
        if len(values) != len(axis):
            raise BadInput(
                f"{name} moves in step with the sweep's first field, so it needs {len(axis)} values. "
                "To cross two lists, make one of them [[variants]].",
                field=name,
            )
        if values is axis and len(set(values)) < len(values):
            raise BadInput(f"{name} holds a value twice. Give each once.", field=name)
    return sweep


def _variants(
    base: TomlTable, entries: tuple[TomlTable, ...], sweep: dict[str, list[Position]], label: str
) -> Iterator[Variant]:
    swept = next(iter(sweep), "")
    for number, entry in enumerate(entries or ({},)):
        series = _name(entry.pop("name", None), field=f"variants[{number}].name") if entries else ""
        own = _flattened(entry)
        if not sweep or swept in map(".".join, own):  # A variant that sets the swept field stays out of the sweep.
            yield _variant(base, own, name=series, series=series, position=None)
            continue
        for step, position in enumerate(sweep[swept]):
            changes = {tuple(field.split(".", 2)): values[step] for field, values in sweep.items()} | own
            name = ", ".join(filter(None, [series, f"{label} = {format_position(position)}"]))
            yield _variant(base, changes, name=name, series=series, position=position)


def _variant(
    base: TomlTable, changes: dict[tuple[str, ...], Any], *, name: str, series: str, position: Position | None
) -> Variant:
    for path, value in changes.items():
        base = _with(base, path, value)
    with blaming(name):
        design = convert(base, Design)
        design.check()
    changed = tuple(map(".".join, changes))
    return Variant(name=name or "As written", series=series, position=position, changed=changed, design=design)


def _check_variants(variants: tuple[Variant, ...]) -> None:
    names = [variant.name for variant in variants]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise BadInput(f"Two variants are named “{twice}”. Give each a name of its own.", field="variants")
    calls = sum(each.design.traffic.expected_requests * each.design.fan_out for each in variants)
    if calls > MAX_CALLS:
        raise BadInput(
            f"The variants make about {calls:,.0f} calls between them, and the limit is {MAX_CALLS:,}. "
            "Shorten the traffic, or drop variants.",
            field="traffic",
        )


def _completed(show: Show, variants: tuple[Variant, ...]) -> Show:
    """With defaults for what it leaves out."""
    has_slo = all(variant.design.main_slo for variant in variants)
    usual = ("violations", "e2e_p99") if has_slo else ("e2e_p99",)
    charts = show.charts or tuple(ChartSpec(figure=name) for name in usual)
    charted = tuple(dict.fromkeys(chart.figure for chart in charts))
    columns = show.columns or tuple(dict.fromkeys([*charted, "ttft_p99", "e2e_p50", "e2e_p99", "throughput"]))
    for field, names in (("charts", [chart.figure for chart in charts]), ("columns", columns), ("read", show.read)):
        if len(names) > MAX_FIGURES:
            raise BadInput(f"show.{field} has {len(names)} entries. Keep to {MAX_FIGURES}.", field=f"show.{field}")
        for name in names:
            _check_figure(name, variants, field=f"show.{field}")
    for number, chart in enumerate(charts):
        field, figure = f"show.charts[{number}]", find_figure(chart.figure)
        if chart.over_time and not figure.is_from_records:
            raise BadInput(f"{field}: {figure.kind} has one value for a whole run. Drop over_time.", field=field)
        wanted = "throughput" if chart.theory == "multi-bin" else "violations"
        if chart.theory and (figure.kind != wanted or chart.over_time):
            raise BadInput(f"{field}: that theory predicts a whole run's {wanted}. Chart that.", field=field)
    return Show(columns=columns, charts=charts, read=show.read or charted)


def _check_figure(name: str, variants: tuple[Variant, ...], *, field: str) -> None:
    figure = find_figure(name, field=field)
    for design in (variant.design for variant in variants):
        if figure.kind in SLO_FIGURES and not design.main_slo:
            raise BadInput(f"{field} asks for {figure.kind}, which needs an SLO. Add slo.", field=field)
        if figure.kind == "capacity" and design.traffic.concurrency is not None:
            raise BadInput(f"{field} asks for capacity, which needs open arrivals. Give a rate_rps.", field=field)
        scopes = list(design.named_slos) if figure.kind in SLO_FIGURES else [c.name for c in design.traffic.cohorts]
        if figure.scope and figure.scope not in scopes:
            subject = "SLO" if figure.kind in SLO_FIGURES else "cohort"
            remedy = suggest(figure.scope, scopes) if scopes else f"Name the {subject}s, or drop the @."
            raise BadInput(f"{field}: {name} names no {subject} of this scenario. {remedy}", field=field)
