"""Carries out a what-if: fits its twin, simulates, and stores the answer."""

import time

import msgspec

from benchmarks.errors import Stopped
from benchmarks.reports.wording import warns
from benchmarks.units import format_span
from console.jobs.claims import Claim
from console.jobs.registry import executes
from console.whatif.engines import SimulatedEngine, fitted_engine, unfitted_engine
from console.whatif.footprint import fleet_footprint, fleet_gpus
from console.whatif.models import WhatIf
from console.whatif.question import Capacity, ScenarioFile
from console.whatif.scenarios import overrides_for, scenario_for
from console.whatif.storing import store_run
from console.workloads.files import with_data
from tuner.capacity.traffic_search import scaled, simulate_or_stop
from tuner.simulator.scenario import Scenario
from tuner.simulator.simulation import Progress, Result, simulate
from tuner.twin.twin import OUTSIDE_RANGE

_PROGRESS_INTERVAL_S = 0.5


@executes(WhatIf)
def execute_what_if(what_if: WhatIf, claim: Claim) -> None:
    question, engine = what_if.question, _engine(what_if, claim)
    if isinstance(question, ScenarioFile):
        return _experiment(what_if, claim, question, engine)
    assert engine
    scenario = scenario_for(question, engine, with_data(what_if.workload), what_if.slo)
    if isinstance(question, Capacity):
        return _plan(what_if, claim, scenario, engine, question.price_per_hour)
    _simulate(what_if, claim, scenario, engine)


class _Reporter:
    """Passes progress on at a pace that people can read, and tells the simulator when to stop."""

    def __init__(self, claim: Claim) -> None:
        self._claim, self._told_at = claim, time.monotonic()

    def __call__(self, text: str, share: float) -> bool:
        if time.monotonic() - self._told_at >= _PROGRESS_INTERVAL_S:
            self._claim.emit("progress", {"text": text, "share": round(share, 3)})
            self._told_at = time.monotonic()
        return self._claim.should_stop()

    def simulating(self, progress: Progress) -> bool:
        return self(f"{format_span(progress.time_s)} simulated, {progress.ended:,} requests ended", progress.share)


def _engine(what_if: WhatIf, claim: Claim) -> SimulatedEngine | None:
    if not (basis := what_if.basis) or not basis.is_twin:
        return unfitted_engine(basis, what_if.knobs) if basis else None
    claim.phase("Fitting the twin")
    basis = msgspec.structs.replace(basis, file=bytes(what_if.fit_file))
    claim.save(what_if, fit_file=b"")
    engine = fitted_engine(basis, what_if.knobs, claim.should_stop)
    claim.save(what_if, twin=msgspec.to_builtins(engine.twin))
    return engine


def _simulate(what_if: WhatIf, claim: Claim, scenario: Scenario, engine: SimulatedEngine) -> None:
    claim.phase("Simulating")
    result = simulate(scenario, on_progress=_Reporter(claim).simulating)
    claim.phase("Storing the records")
    store_run(what_if, claim, scenario, engine, result)


def _plan(
    what_if: WhatIf, claim: Claim, scenario: Scenario, engine: SimulatedEngine, price_per_hour: float | None
) -> None:
    from tuner.capacity.planner import plan_capacity

    claim.phase("Searching for the fewest replicas")
    plan = plan_capacity(scenario, price_per_replica_hour=price_per_hour, on_progress=_Reporter(claim))
    replicas = plan.replicas and plan.replicas + scenario.fleet.fallback_replicas
    hardware = {
        "gpus": replicas and fleet_gpus(what_if.basis, replicas),
        "footprint": replicas and fleet_footprint(what_if.basis, replicas),
    }
    claim.save(what_if, plan=msgspec.to_builtins(plan) | hardware)
    if plan.outcome == "stopped" or not plan.tried:
        raise Stopped
    # Without an answer, the largest fleet that was tried shows why there is none.
    shown = msgspec.structs.replace(plan, replicas=plan.replicas or plan.tried[-1].replicas).chosen(scenario)
    assert shown
    _simulate(what_if, claim, shown, engine)
    if engine.twin and plan.headroom and what_if.run and not warns(what_if.run.report, OUTSIDE_RANGE):
        _check_headroom(what_if, claim, scaled(shown, 1 + plan.headroom), engine)


def _check_headroom(what_if: WhatIf, claim: Claim, fullest: Scenario, engine: SimulatedEngine) -> None:
    """The traffic that was asked about may be like the twin's runs, and that at the end of the headroom far from it."""
    claim.phase("Checking the headroom against the twin's runs")
    result, plan = simulate_or_stop(fullest, lambda share: claim.should_stop()), what_if.plan or {}
    for each in engine.warnings(fullest.settings, result.records, result.report(fullest)):
        if each["code"] == OUTSIDE_RANGE:
            caution = each | {"message": f"With the headroom used up: {each['message']}"}
            claim.save(what_if, plan=plan | {"warnings": [*plan["warnings"], caution]})


def _experiment(what_if: WhatIf, claim: Claim, question: ScenarioFile, engine: SimulatedEngine | None) -> None:
    from tuner.experiments.file import parse_experiment
    from tuner.experiments.runner import run_experiment

    cautions: dict[str, dict[str, str]] = {}  # The first of each kind, since most variants would repeat it.

    def heed_twin(variant: str, scenario: Scenario, result: Result) -> None:
        if engine and engine.twin:
            for each in engine.warnings(scenario.settings, result.records, result.report(scenario)):
                cautions.setdefault(each["code"], each | {"message": f"{variant}: {each['message']}"})

    claim.phase("Simulating the variants")
    findings = run_experiment(
        parse_experiment(question.text),
        overrides_for(question, engine, with_data(what_if.workload)),
        on_progress=_Reporter(claim),
        on_variant=heed_twin,
    )
    findings = msgspec.structs.replace(findings, warnings=[*findings.warnings, *cautions.values()])
    claim.save(what_if, findings=msgspec.to_builtins(findings))
