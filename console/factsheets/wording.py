"""A factsheet's figures as text, the same in every format."""

import math

from benchmarks.reports.footprint import format_figure
from benchmarks.reports.wording import VERDICT_MARKS, format_interval, format_rate
from benchmarks.units import format_ms, format_share
from console.factsheets.blocks import Cell
from console.factsheets.document import BreakingPoint, Estimate, Group, LoadMark, Measurement

NOT_MEASURED, NOT_STATED = "not measured", "not stated"
GROUPINGS = {"prompt_tokens": "Prompt tokens", "output_tokens": "Output tokens", "cohort": "Cohort"}


def amount(value: float | None, unit: str = "") -> str:
    return NOT_MEASURED if value is None else f"{format_figure(value)} {unit}".strip()


def latency_cell(estimate: Estimate) -> Cell:
    return Cell(format_ms(estimate.value), format_interval([estimate.low, estimate.high]))


def verdict_cell(verdict: str | None) -> Cell:
    return Cell(f"{VERDICT_MARKS[verdict]} {verdict}", verdict=verdict) if verdict else Cell("no SLO")


def error_share(result: Measurement) -> str:
    """Rounded up, so that a few failures never read as none."""
    return f"{math.ceil((result.error_rate or 0) * 10_000 - 1e-6) / 100:g}%"


def group_name(group: Group) -> str:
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
        return f"Worst served: {group_name(worst)}, with {figures}. No group had a lower share of good requests."
    noise = "beyond" if fairness.gap_exceeds_noise else "within"
    return (
        f"Worst served: {group_name(worst)}, with {format_share(worst.attainment)} good and {figures}. "
        f"Its gap to the rest is {noise} what chance would give."
    )


def breaking_text(point: BreakingPoint | None) -> str:
    def at(mark: LoadMark) -> str:
        load = f"concurrency {mark.load:g}" if point and point.knob == "concurrency" else format_rate(mark.load)
        return f"{load} (run {mark.run})"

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
