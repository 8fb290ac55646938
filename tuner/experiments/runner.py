"""Simulates each variant of an experiment."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from benchmarks.errors import Stopped
from benchmarks.reports.warnings import warning
from benchmarks.units import format_digits, format_span
from tuner.capacity.traffic_search import TrafficSearch, most_per_replica_rps, offered_rps, simulate_or_stop
from tuner.experiments.figures import Figure, find_figure
from tuner.experiments.file import Experiment, Variant, blaming
from tuner.experiments.findings import Findings, make_chart, make_table
from tuner.experiments.outcomes import Measure, VariantOutcome, by_series, outcome_of
from tuner.experiments.overrides import Overrides
from tuner.experiments.sentences import named, read
from tuner.experiments.theory import CURVES, why_not
from tuner.simulator.scenario import Scenario
from tuner.simulator.simulation import OnProgress, Result, unwatched

_USUAL_PROBES = 2  # For each capacity.


def check_experiment(experiment: Experiment, overrides: Overrides) -> None:
    """Raises BadInput for whatever `run_experiment` would refuse."""
    for variant in experiment.variants:
        with blaming(variant.name if len(experiment.variants) > 1 else ""):
            overrides.scenario(variant)


def run_experiment(
    experiment: Experiment,
    overrides: Overrides,
    *,
    on_progress: OnProgress = unwatched,
    on_variant: Callable[[str, Scenario, Result], None] | None = None,
) -> Findings:
    check_experiment(experiment, overrides)
    runner = _Runner(experiment, on_progress)
    with suppress(Stopped):
        for variant in experiment.variants:
            scenario = overrides.scenario(variant)
            result = runner.run(variant, scenario)
            if on_variant:
                on_variant(variant.name, scenario, result)
    return _findings(experiment, overrides, runner)


class _Runner:
    def __init__(self, experiment: Experiment, on_progress: OnProgress) -> None:
        self.outcomes: list[VariantOutcome] = []
        self.caveats: list[tuple[str, str, str]] = []  # A variant's name, a code and a message.
        self._experiment, self._on_progress = experiment, on_progress
        self._capacities = [figure for figure in experiment.figures if figure.kind == "capacity"]
        self._simulations = 0  # Of the variant under way.
        self._guesses: dict[tuple[str, Figure], float] = {}  # Neighbours in a sweep have much the same capacity.

    def run(self, variant: Variant, scenario: Scenario) -> Result:
        self._simulations = 0
        result = self._simulate(scenario, variant.name)
        outcome = outcome_of(self._experiment, variant, scenario, result)
        if self._capacities:
            outcome.measures.update(self._search(variant, scenario, result))
        self.outcomes.append(outcome)
        self.caveats += [(variant.name, each["code"], each["message"]) for each in outcome.report["warnings"]]
        last_s = outcome.times_s[-1]
        if any(fault.from_s > last_s for fault in scenario.fleet.faults):
            message = f"The traffic ends after {format_span(last_s)}, before a fault starts. Move its from_s."
            self.caveats.append((variant.name, "late_fault", message))
        return result

    def _search(self, variant: Variant, scenario: Scenario, result: Result) -> dict[Figure, Measure]:
        run = partial(self._simulate, label=f"{variant.name}: capacity")
        if (rate_rps := offered_rps(scenario)) is None:
            return dict.fromkeys(self._capacities, Measure(value=None))
        if len(turns := result.records["turns"][result.records["turn"] == 1]):
            rate_rps *= float(turns.mean())  # Like every rate in the table, a capacity counts requests.
        slos = {figure: variant.slo_for(figure) for figure in self._capacities}
        search = TrafficSearch(scenario, list(slos.values()), "within", run, most_per_replica_rps(scenario, run))
        search.note(1.0, result)
        measures = {}
        for figure, slo in slos.items():
            passing, failing = search.highest_multiple(slo, start=self._guesses.get((variant.series, figure), 1.0))
            is_found = passing > 0 and failing < math.inf
            measures[figure] = Measure(value=passing * rate_rps if is_found else None)
            if is_found:
                self._guesses[variant.series, figure] = passing
            else:
                bound = f"{'held' if passing else 'broke'} even at {format_digits(passing or failing, 3)}"
                message = f"There is no figure for {figure.label}: the SLO {bound} times the traffic."
                self.caveats.append((variant.name, f"no_{figure.name}", message))
        return measures

    def _simulate(self, scenario: Scenario, label: str) -> Result:
        done, self._simulations = self._simulations, self._simulations + 1

        def wants_stop(share: float) -> bool:
            if self._capacities:  # Nobody knows how long a search is, so its progress slows as it nears the end.
                share = 1 - math.exp(-(done + share) / (_USUAL_PROBES * len(self._capacities)))
            return self._on_progress(label, (len(self.outcomes) + share) / len(self._experiment.variants))

        return simulate_or_stop(scenario, wants_stop)


def _findings(experiment: Experiment, overrides: Overrides, runner: _Runner) -> Findings:
    outcomes, caveats = runner.outcomes, runner.caveats
    total, is_stopped = len(experiment.variants), len(outcomes) < len(experiment.variants)
    not_run = f"Not run: {named(experiment, experiment.variants[len(outcomes) :])}." if is_stopped else ""
    reading = [f"Stopped after {len(outcomes)} of {total} variants.", not_run] * is_stopped
    warnings = [warning(*each) for each in (*overrides.caveats(experiment), *_grouped(caveats, len(outcomes)))]
    charts = []
    for spec in experiment.show.charts if outcomes else ():
        curves = {}
        for name, members in by_series(outcomes).items():
            if spec.theory and (curve := CURVES[spec.theory](find_figure(spec.figure), members)):
                curves[name] = curve
                reading.append(f"In “{name}”, {curve.remark}" if name else curve.remark[0].upper() + curve.remark[1:])
        if spec.theory and not curves:
            warnings.append(warning("no_theory", why_not(spec.theory)))
        charts.append(make_chart(experiment, spec, outcomes, curves))
    return Findings(
        title=experiment.title,
        about=experiment.about,
        setup=_setup(experiment, overrides),
        reading=reading + (read(experiment, outcomes) if outcomes else []),
        table=make_table(experiment, outcomes),
        charts=charts,
        warnings=warnings,
        stopped=is_stopped,
    )


def _grouped(caveats: list[tuple[str, str, str]], variants: int) -> Iterator[tuple[str, str]]:
    """One warning for each code, in the words of the first variant that had it."""
    for code in dict.fromkeys(code for _, code, _ in caveats):
        (name, message), *others = [(name, message) for name, each, message in caveats if each == code]
        more = f" (and likewise {len(others)} more)" if others else ""
        yield code.partition("@")[0], f"In “{name}”{more}: {message}" if variants > 1 else message


def _setup(experiment: Experiment, overrides: Overrides) -> str:
    variant = experiment.variants[0]
    scenario, traffic = overrides.scenario(variant), variant.design.traffic
    fleet, engine = scenario.fleet, "the given engine" if overrides.profile else "the scenario's invented engine"
    if overrides.trace or traffic.is_steady:
        load = f"{scenario.describe_load()}; {scenario.workload.describe().rpartition(', ')[0]}"
    else:
        extras = ["in bursts"] * bool(traffic.bursts) + [f"in {len(traffic.cohorts)} cohorts"] * bool(traffic.cohorts)
        load = ", ".join([traffic.steady(seed=0)[1].describe(), *extras])
    subject = f"“{variant.name}” has" if len(experiment.variants) > 1 else "The deployment has"
    return (
        f"Simulated on {engine}, with seed {scenario.load.seed}. {subject} {fleet.replicas:,} "
        f"{'replica' if fleet.replicas == 1 else 'replicas'} with {fleet.batching} batches of up to "
        f"{scenario.settings.max_num_seqs:,}; {load}."
    )
