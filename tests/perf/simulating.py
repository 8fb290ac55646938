"""The simulator's time and memory: Poisson arrivals over 100 replicas, from the scenario to its report, on one core.

And how its gaps and cache hits agree with a measurement of the emulator, which runs the same scheduler.
"""

import json
import resource
import subprocess
import sys
import time

from benchmarks.slo import parse_slo
from benchmarks.workloads.spec import Load, Workload
from tests.support.emulators import running_emulator
from tests.support.measuring import measured
from tuner.engine.profiles import PROFILES, EngineSettings
from tuner.policies.settings import Policies
from tuner.simulator.fleet import Fleet
from tuner.simulator.scenario import Scenario
from tuner.simulator.simulation import simulate

RATES_RPS = {"continuous": 3000, "static": 1500}


def scenario_of(batching, requests):
    return Scenario(
        profile=PROFILES["demo"],
        settings=EngineSettings(max_num_seqs=64),
        workload=Workload(prompt_tokens="lognormal:200,2000", output_tokens="lognormal:64,512"),
        load=Load(rate_rps=RATES_RPS[batching], requests=requests),
        slo=parse_slo(["e2e:p99<=5s"]),
        fleet=Fleet(replicas=100, batching=batching),
        policies=Policies(bins=8 if batching == "static" else 1),
    )


def timed(batching, requests):
    scenario, began_s = scenario_of(batching, requests), time.perf_counter()
    report = simulate(scenario).report(scenario)
    assert report["requests"]["ok"] == requests
    return time.perf_counter() - began_s, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def in_a_fresh_process(batching, requests):
    command = ["taskset", "-c", "0", sys.executable, "-m", __name__, batching, str(requests)]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


def beside_the_emulator():
    """The second load's sessions need over twice the KV memory."""
    for users, think_time in ((8, "200ms..600ms"), (60, "2s..4s")):
        lengths = {"prompt_tokens": "700..1300", "output_tokens": "20..60", "shared_prefix_tokens": 200}
        workload = Workload(turns="3..6", think_time=think_time, **lengths)
        load = {"concurrency": users, "warmup_s": 10, "duration_s": 20}
        with running_emulator() as url:
            real, _ = measured(url, workload=workload, **load)
        scenario = Scenario(profile=PROFILES["demo"], workload=workload, load=Load(**load))
        reports = real, simulate(scenario).report(scenario)
        rates = [each["prefix_cache"]["hit_rate"] for each in reports]
        text = (
            f"{rates[0]:.1%} measured, {rates[1]:.1%} simulated, {real['prefix_cache']['reusable_share']:.1%} reusable"
        )
        yield f"{users} sessions: hit rate", text, "3 points apart", abs(rates[0] - rates[1]) <= 0.03
        for metric, level in (("itl", "p50"), ("itl", "p99"), ("max_itl", "p50"), ("max_itl", "p99")):
            real_ms, ours_ms = (each[f"{metric}_ms"][level] for each in reports)
            yield f"  {level} {metric}", f"{real_ms:.1f} ms measured, {ours_ms:.1f} simulated", "", None


def measure():
    for batching in RATES_RPS:
        (tenth_s, _), (took_s, peak_mb) = (in_a_fresh_process(batching, count) for count in (100_000, 1_000_000))
        yield f"{batching}: a million requests", f"{took_s:.1f} s", "60 s", took_s <= 60
        yield f"{batching}: peak memory", f"{peak_mb:.0f} MB", "1,000 MB", peak_mb < 1000
        yield f"{batching}: time over that of 100,000", f"{took_s / tenth_s:.1f}×", "about 10×", took_s < 13 * tenth_s
    yield from beside_the_emulator()


if __name__ == "__main__":
    print(json.dumps(timed(sys.argv[1], int(sys.argv[2]))))
