"""Short ways to write a simulation."""

import numpy as np

from benchmarks.slo import parse_slo
from benchmarks.workloads.data import Trace
from benchmarks.workloads.spec import Load, Workload
from tuner.engine.profiles import EngineSettings, textbook_profile
from tuner.policies.settings import Policies
from tuner.simulator.fleet import Fleet
from tuner.simulator.scenario import Scenario
from tuner.simulator.simulation import simulate

TEN_MS = textbook_profile(0.01)


def trace_of(starts_s, outputs, *, prompts=1, cohorts=None, **more):
    names, numbers = np.unique(cohorts, return_inverse=True) if cohorts else ((), np.zeros(0))
    trace = Trace(
        start_s=np.asarray(starts_s, "<f8").tobytes(),
        prompt_tokens=np.broadcast_to(prompts, len(starts_s)).astype("<i4").tobytes(),
        output_tokens=np.broadcast_to(outputs, len(starts_s)).astype("<i4").tobytes(),
        cohort=numbers.astype("<u2").tobytes(),
        cohorts=tuple(map(str, names)),
        **more,
    )
    return Workload(data=trace)


def scenario_of(workload="10", *, places=1, slo="", profile=TEN_MS, fan_out=1, **fields):
    """A workload that is text gives the output lengths. Other fields go to the load, the fleet or the policies."""
    load, fleet, policies = (
        kind(**{name: fields.pop(name) for name in kind.__struct_fields__ if name in fields})
        for kind in (Load, Fleet, Policies)
    )
    return Scenario(
        profile=profile,
        settings=EngineSettings(**{"max_num_seqs": places, "max_num_batched_tokens": 10**6} | fields),
        workload=Workload(prompt_tokens="8", output_tokens=workload) if isinstance(workload, str) else workload,
        load=load,
        slo=parse_slo([slo]),
        fleet=fleet,
        policies=policies,
        fan_out=fan_out,
    )


def report_of(*arguments, **fields):
    scenario = scenario_of(*arguments, **fields)
    return simulate(scenario).report(scenario)


def endings_of(*arguments, **fields):
    """When each request ended, or why it failed."""
    records = simulate(scenario_of(*arguments, **fields)).records
    return [records.labels[row["status"]] or round(float(row["ended_s"]), 6) for row in records.rows]
