"""Runs of a known simulated engine, as a twin takes them."""

from tuner.engine.profiles import EngineSettings
from tuner.simulator.scenario import Scenario
from tuner.simulator.simulation import simulate
from tuner.twin.stretch import Observed


def simulated(profile, settings, workload, load, **options):
    """The records, and their report."""
    scenario = Scenario(profile=profile, settings=settings, workload=workload, load=load)
    result = simulate(scenario, **options)
    return result.records, result.report(scenario)


def observed(profile, workload, load, *, bare=False, **knobs):
    """A bare run is like a records file: it names no knob, and has no server metrics."""
    records, report = simulated(profile, EngineSettings(**knobs), workload, load)
    known = {} if bare else {"knobs": knobs, "server_metrics": report["server_metrics"], "workload": workload}
    return Observed(name=f"{load.describe()} {knobs}", records=records, load=load, **{"knobs": {}} | known)
