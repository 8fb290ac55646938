"""Turns a question into what the simulator and the experiments take."""

from benchmarks.slo import Slo
from benchmarks.workloads.spec import Workload
from console.whatif.engines import SimulatedEngine
from console.whatif.question import ScenarioFile, Simulation
from tuner.experiments.overrides import Overrides
from tuner.simulator.scenario import Scenario


def scenario_for(question: Simulation, engine: SimulatedEngine, workload: Workload, slo: Slo) -> Scenario:
    return Scenario(
        profile=engine.profile,
        settings=engine.settings,
        workload=workload,
        load=question.load,
        slo=slo,
        fleet=question.fleet,
        policies=question.policies,
    )


def overrides_for(question: ScenarioFile, engine: SimulatedEngine | None, workload: Workload) -> Overrides:
    return Overrides(
        trace=workload if workload.file else None,
        speed=question.speed,
        seed=question.seed,
        profile=engine.profile if engine else None,
        settings=engine.settings if engine else None,
    )
