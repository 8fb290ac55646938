"""A simulated engine's best goodput, by brute force."""

import dataclasses
import hashlib
import json
import tempfile
from itertools import product
from pathlib import Path

from msgspec.structs import replace

_ROUNDS = ((300, 6, 30), (2000, 8, 5), (20_000, 10, 1))  # Requests a run, bisections, and the settings kept.
_VALUES = {
    "max_num_seqs": [8, 16, 24, 32, 48, 64, 96, 128, 160, 256],
    "spec_width": [0, 1, 2, 3, 4, 5, 6, 8],
    "max_num_batched_tokens": [256, 512, 1024, 2048, 4096, 16384],
    "gpu_memory_utilization": [0.7, 0.95],
}


def measured_long(case, plan, knobs, requests, *, seed=7, slowness=None):
    """The goodput of a long run at the speed that the engine has when a study ends; 0 if it misses the SLO."""
    load = replace(plan.load_for(knobs), duration_s=None, requests=requests, warmup_s=10, seed=seed, timeout_s=30)
    report = case.measure(knobs, load, slowness=slowness or 1 + case.drift).report
    if not report or not report["within_slo"]:
        return 0.0
    if load.rate_rps:
        return load.rate_rps * report["attainment"]
    return load.concurrency / report["e2e_ms"]["mean"] * 1000 * report["attainment"]


def _best_load(case, plan, setting, requests, steps):
    """Bisects for the knee, and in a closed loop also looks below it, where a full cache may serve more."""
    loads, found = plan.load_dimension, {}

    def goodput(position):
        load = loads.at(position)
        if load not in found:
            found[load] = measured_long(case, plan, setting | {loads.name: load}, requests)
        return found[load]

    low, high = 0.0, 1.0
    for _ in range(steps):
        middle = (low + high) / 2
        low, high = (middle, high) if goodput(middle) else (low, middle)
    if loads.name == "concurrency":
        for position in (low - 0.04, low - 0.1, 1.0 if high == 1 else low):
            goodput(max(position, 0))
    load = max(found, key=found.get)
    return found[load], setting | {loads.name: load}


def _search(case):
    plan = case.plan(0)
    axes = {each.name: each.choices or [v for v in _VALUES[each.name] if v in each] for each in plan.engine_space}
    settings = [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
    for requests, steps, kept in _ROUNDS:
        ranked = sorted(
            ((_best_load(case, plan, each, requests, steps), each) for each in settings), key=lambda x: -x[0][0]
        )
        settings = [setting for _, setting in ranked[:kept]]
    return ranked[0][0]


def _behaviour(case):
    """Short runs at the start and under the most load. They change with the simulator, not with its wording."""
    plan, sound = case.plan(0), dataclasses.replace(case, crashes=lambda settings: False)
    for knobs in (plan.start, {each.name: each.at(1.0) for each in plan.space}):
        load = replace(plan.load_for(knobs), duration_s=None, requests=300, warmup_s=0)
        yield f"{sound.measure(knobs, load).report['e2e_ms']['mean']:.3g}"


def cache_of(case):
    crashes = case.crashes.__code__.co_consts, [cell.cell_contents for cell in case.crashes.__closure__ or ()]
    facts = case.profile, case.workload, case.slo, case.knobs, case.place_cost_s, case.drift, crashes
    key = hashlib.sha256(repr((facts, _VALUES, _ROUNDS, *_behaviour(case))).encode()).hexdigest()
    return Path(tempfile.gettempdir()) / f"tailtuner-optimum-{key[:24]}.json"


def optimum(case):
    """The goodput and its knobs. It takes minutes, so it is kept until the case or the engine's behaviour changes."""
    if not (cached := cache_of(case)).exists():
        cached.write_text(json.dumps(_search(case)))
    return json.loads(cached.read_text())
