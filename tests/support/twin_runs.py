"""Runs of a known simulated engine, as a twin takes them."""

from benchmarks.reports.summary import summarise
from tuner.engine.profiles import EngineSettings
from tuner.engine.scheduler import Scheduler
from tuner.engine.simulation import Simulation
from tuner.twin.observed import Observed


def simulated(profile, workload, load, **knobs):
    """The records, and their report."""
    scheduler = Scheduler(profile, EngineSettings(**knobs), seed=load.seed + 1)
    records, conditions = Simulation(scheduler, workload, load).run()
    return records, summarise(records, load=load, slo=(), conditions=conditions)


def observed(profile, workload, load, *, bare=False, **knobs):
    """A bare run is like a records file: it names no knob, and has no server metrics."""
    records, report = simulated(profile, workload, load, **knobs)
    known = (
        {"knobs": {}} if bare else {"knobs": knobs, "server_metrics": report["server_metrics"], "workload": workload}
    )
    return Observed(name=f"{load.describe()} {knobs}", records=records, load=load, **known)
