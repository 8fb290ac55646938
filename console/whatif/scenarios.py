"""Turns a question into what the simulator and the experiments take."""

from typing import Any

from benchmarks.slo import Slo
from benchmarks.workloads.spec import Workload
from console.whatif.engines import Engine
from console.whatif.question import ScenarioFile, Simulation
from tuner.simulator.scenario import Scenario


def scenario_for(question: Simulation, engine: Engine, workload: Workload, slo: Slo) -> Scenario:
    return Scenario(
        profile=engine.profile,
        settings=engine.settings,
        workload=workload,
        load=question.load,
        slo=slo,
        fleet=question.fleet,
        policies=question.policies,
    )


def overrides_for(question: ScenarioFile, engine: Engine | None, workload: Workload) -> dict[str, Any]:
    """What takes the place of a scenario file's own traffic, engine and seed."""
    return {
        "trace": workload if workload.file else None,
        "speed": question.speed,
        "seed": question.seed,
        "profile": engine and engine.profile,
        "settings": engine and engine.settings,
    }
