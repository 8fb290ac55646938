"""What an experiment found, with its table and charts, ready to store as JSON and to draw."""

from collections.abc import Sequence
from typing import Any

import msgspec

from tuner.experiments.figures import Figure, find_figure, format_position
from tuner.experiments.file import ChartSpec, Experiment, Position
from tuner.experiments.outcomes import VariantOutcome, by_series
from tuner.experiments.theory import TheoryCurve

_WIDE_RANGE = 16  # From the least of a sweep to its most, which calls for a log axis.

Json = dict[str, Any]


class Findings(msgspec.Struct, frozen=True, kw_only=True):
    title: str
    about: str
    setup: str  # The engine and the traffic that were really used, in a sentence.
    reading: list[str]
    table: Json
    charts: list[Json]
    warnings: list[dict[str, str]]  # Each has a code and a message, as in a report.
    stopped: bool = False  # Then it holds only the variants that had finished.


def make_table(experiment: Experiment, outcomes: list[VariantOutcome]) -> Json:
    """A value of None is "no data". One whose unit is % runs from 0 to 100."""
    figures = [find_figure(name) for name in experiment.show.columns]
    return {
        "columns": [{"key": figure.name, "label": figure.heading, "unit": figure.unit} for figure in figures],
        "rows": [
            {"variant": each.variant.name, "verdict": each.report["verdict"], "values": list(map(each.value, figures))}
            for each in outcomes
        ],
    }


def make_chart(
    experiment: Experiment, spec: ChartSpec, outcomes: list[VariantOutcome], curves: dict[str, TheoryCurve]
) -> Json:
    """`curves` are the theory's, by series."""
    figure = find_figure(spec.figure)
    positions = list(dict.fromkeys(each.variant.position for each in outcomes if each.variant.position is not None))
    numbers = [each for each in positions if not isinstance(each, bool | str)]
    is_line = spec.over_time or len(numbers) == len(positions) > 0
    if spec.over_time:
        x_title = "Time (s)"
        series = [_series(each.variant.name, each.times_s, each.courses[figure]) for each in outcomes]
    else:
        x_title = experiment.sweep_label if positions else "Variant"
        series = _compared(figure, outcomes, sorted(numbers) if is_line else positions, curves, is_line=is_line)
    lines = dict(line for outcome in outcomes for line in _slo_lines(figure, outcome))
    return {
        "title": figure.heading + (" over time" if spec.over_time else ""),
        "kind": "line" if is_line else "bar",
        "x_title": x_title,
        "y_title": f"{figure.heading} ({figure.unit})" if figure.unit else figure.heading,
        "log_x": is_line and not spec.over_time and 0 < min(numbers) * _WIDE_RANGE <= max(numbers),
        "log_y": spec.log and all(y != 0 for each in series for y in each["y"]),  # A log axis would hide a zero.
        "series": series,
        "slo_lines": [{"label": label, "y": y} for label, y in lines.items()],
    }


def _series(name: str, x: Sequence[float | str], y: Sequence[float | None], *, reference: bool = False) -> Json:
    """A `reference` comes from a formula, and was not simulated."""
    return {"name": name, "x": list(x), "y": y, "reference": reference}


def _compared(
    figure: Figure,
    outcomes: list[VariantOutcome],
    positions: Sequence[Position],
    curves: dict[str, TheoryCurve],
    *,
    is_line: bool,
) -> list[Json]:
    def x_of(outcome: VariantOutcome, position: Position | None = None) -> float | str:
        position = outcome.variant.position if position is None else position
        if position is None:
            return outcome.variant.name
        return float(position) if is_line else format_position(position)

    if positions:
        series = []
        for name, members in by_series(outcomes).items():
            # A variant that is not swept is the same all along the axis.
            points = [(at, each) for at in positions for each in members if each.variant.position in (at, None)]
            x, y = [x_of(each, at) for at, each in points], [each.value(figure) for _, each in points]
            series.append(_series(name or figure.heading, x, y))
    else:
        series = [_series(figure.heading, list(map(x_of, outcomes)), [each.value(figure) for each in outcomes])]
    for name, curve in curves.items():
        label = f"{curve.name}, {name}" if len(curves) > 1 else curve.name
        x, y = [x_of(outcome) for outcome, _ in curve.points], [value for _, value in curve.points]
        series.append(_series(label, x, y, reference=True))
    return series


def _slo_lines(figure: Figure, outcome: VariantOutcome) -> list[tuple[str, float]]:
    slo = outcome.variant.slo_for(figure)
    if figure.kind == "violations" and len(slo) == 1 and not slo[0].output_range:
        return [(f"SLO allows {slo[0].allowed_share * 100:g}%", slo[0].allowed_share * 100)]
    metric = figure.latency and figure.latency[0]
    return [(f"SLO {each}", each.limit_s * 1000) for each in slo if each.metric == metric]
