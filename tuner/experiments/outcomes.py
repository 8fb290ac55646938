"""A variant's figures, and whether two of them differ by more than noise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

import numpy as np
from scipy.stats import wilcoxon

from benchmarks.records import Floats, Records
from benchmarks.reports.conditions import Window, find_window
from benchmarks.reports.objectives import good_requests, latency_sample
from benchmarks.reports.summary import PERCENTILES, Report
from benchmarks.slo import Slo
from tuner.experiments.figures import Figure, find_figure
from tuner.experiments.file import Experiment, Variant
from tuner.simulator.fleet import Fault
from tuner.simulator.scenario import Scenario
from tuner.simulator.simulation import Result

VIOLATIONS = Figure("violations")
STRETCHES = 16
MOMENTS = 60  # Points on a chart over time.
_ALPHA = 0.02  # A reading makes many comparisons.
_FAULT_ALPHA = 0.002  # Stricter, since the stretches of a short spell are less independent.
_SMALLEST_CHANGE = 0.02
_SMALLEST_CAPACITY_CHANGE = 0.08  # The search's precision on both sides, and what another seed moves it by.
_COUNTS = ("hedges", "retries", "spilled", "degraded", "stragglers")
_INSIDE = {"batch_size": "batch_size_mean", "attempts": "attempts_per_request"}


@dataclass(frozen=True, kw_only=True)
class Measure:
    value: float | None
    stretches: list[float | None] = field(default_factory=list)  # The same figure, for each part of the run.
    in_faults: list[float | None] = field(default_factory=list)  # And for each part of the time that faults last.


@dataclass(frozen=True, kw_only=True)
class VariantOutcome:
    variant: Variant
    scenario: Scenario
    report: Report
    measures: dict[Figure, Measure]
    times_s: list[float]  # The middle of each moment.
    courses: dict[Figure, list[float | None]]

    def value(self, figure: Figure) -> float | None:
        return self.measures[figure].value


def by_series(outcomes: list[VariantOutcome]) -> dict[str, list[VariantOutcome]]:
    series: dict[str, list[VariantOutcome]] = {}
    for outcome in outcomes:
        series.setdefault(outcome.variant.series, []).append(outcome)
    return series


def outcome_of(experiment: Experiment, variant: Variant, scenario: Scenario, result: Result) -> VariantOutcome:
    """With every figure but capacity, which takes a search."""
    figures = [figure for figure in experiment.figures if figure.kind != "capacity"]
    timed = [find_figure(chart.figure) for chart in experiment.show.charts if chart.over_time]
    timed += [VIOLATIONS] * bool(scenario.slo)
    # Those of every variant, so that all are cut into the same stretches.
    faults = [fault for each in experiment.variants for fault in each.design.fleet.faults]
    records, report = result.records, result.report(scenario)
    window = find_window(records, scenario.load)
    edges_s = _edges_s(window, MOMENTS)
    return VariantOutcome(
        variant=variant,
        scenario=scenario,
        report=report,
        measures={each: _measure(records, report, window, each, variant.slo_for(each), faults) for each in figures},
        times_s=((edges_s[:-1] + edges_s[1:]) / 2).tolist(),
        courses={each: _values(records, window, each, variant.slo_for(each), edges_s) for each in timed},
    )


def _measure(
    records: Records, report: Report, window: Window, figure: Figure, slo: Slo, faults: Sequence[Fault]
) -> Measure:
    if figure.is_from_records:
        values, edges_s = partial(_values, records, window, figure, slo), _edges_s(window, STRETCHES)
        from_s = max(min((each.from_s for each in faults), default=math.inf), edges_s[0])
        to_s = min(max((each.to_s or math.inf for each in faults), default=0.0), edges_s[-1])
        in_faults = []
        if from_s < to_s:  # The outer two parts hold the rest of the run.
            in_faults = values(np.r_[from_s - 1, np.linspace(from_s, to_s, STRETCHES + 1), to_s + 1])[1:-1]
        whole = values(np.array([window.start_s, window.end_s]))[0]
        return Measure(value=whole, stretches=values(edges_s), in_faults=in_faults)
    inside = report["simulation"]
    if figure.latency:
        return Measure(value=inside["queue_ms"] and inside["queue_ms"][figure.latency[1]])
    value = report["offered_rps"] if figure.kind == "offered" else inside[_INSIDE.get(figure.kind, figure.kind)]
    return Measure(value=value * 100 if figure.unit == "%" and value is not None else value)


def differs(figure: Figure, before: Measure, after: Measure) -> bool:
    """Variants get the same requests, so each stretch of one run is held against the same stretch of the other.

    A passing fault fills too few of the run's stretches to show, so its own time is cut up and compared as well.
    """
    assert before.value is not None
    assert after.value is not None
    change = after.value - before.value
    smallest = _SMALLEST_CAPACITY_CHANGE if figure.kind == "capacity" else _SMALLEST_CHANGE
    if abs(change) <= smallest * max(before.value, after.value):
        return False
    if not figure.is_from_records:
        return figure.kind not in _COUNTS or change**2 > 9 * (before.value + after.value)  # Three Poisson deviations.
    whole, in_faults = (before.stretches, after.stretches), (before.in_faults, after.in_faults)
    return _chance_of(change, *whole) <= _ALPHA / 2 or _chance_of(change, *in_faults) <= _FAULT_ALPHA / 2


def _chance_of(change: float, before: list[float | None], after: list[float | None]) -> float:
    pairs = zip(before, after, strict=False)  # A run that ends before the faults has none of their stretches.
    changes = [late - early for early, late in pairs if early is not None and late is not None and late != early]
    return float(wilcoxon(changes, alternative="greater" if change > 0 else "less").pvalue) if len(changes) > 1 else 1.0


def _edges_s(window: Window, parts: int) -> Floats:
    """Over the time in which requests are due, which is the same for every variant."""
    last_s = min(float(window.due["due_s"][-1]), window.end_s) if len(window.due) else window.end_s
    return np.linspace(window.start_s, last_s, parts + 1)


def _values(records: Records, window: Window, figure: Figure, slo: Slo, edges_s: Floats) -> list[float | None]:
    """Between each pair of edges. As in a report, rates go by when requests end, and the rest by when they are due."""
    due = window.due
    if figure.scope and figure.kind != "violations" and figure.kind != "goodput":
        records, due = _cohort(records, figure.scope), _cohort(due, figure.scope)
    if figure.unit == "req/s":
        if edges_s[0] == edges_s[-1]:
            return [None] * (len(edges_s) - 1)
        counted = good_requests(records, slo) if figure.kind == "goodput" else records.ok
        return (np.histogram(records["ended_s"][counted], edges_s)[0] / np.diff(edges_s)).tolist()
    parts = [slice(*each) for each in pairwise([0, *np.searchsorted(due["due_s"], edges_s[1:-1]), len(due)])]
    if figure.latency:
        return [_latency_ms(due.where(part), *figure.latency) for part in parts]
    is_fine = good_requests(due, slo) if figure.kind == "violations" else due.ok
    return [100 * float(np.mean(~is_fine[part])) if part.stop > part.start else None for part in parts]


def _cohort(records: Records, name: str) -> Records:
    number = records.labels.index(name) if name in records.labels else -1
    return records.where(np.flatnonzero(records["cohort"].astype(int) == number))


def _latency_ms(records: Records, metric: str, statistic: str) -> float | None:
    if not (sample := latency_sample(records, metric)):
        return None
    value_s = sample.percentile(PERCENTILES[statistic]) if statistic in PERCENTILES else getattr(sample, statistic)
    return 1000 * value_s
