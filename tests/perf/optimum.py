"""A simulated engine's best goodput, by brute force."""

import dataclasses
import hashlib
import json
from itertools import product
from pathlib import Path
from random import Random

from msgspec.structs import replace

from benchmarks.engines.knobs import engine_part
from tuner.engine.scheduler import Scheduler

_ROUNDS = ((300, 6, 30), (2000, 8, 5), (20_000, 10, 1))  # Requests a run, bisections, and the settings kept.
_VALUES = {
    "max_num_seqs": [8, 16, 24, 32, 48, 64, 96, 128, 160, 256],
    "spec_width": [0, 1, 2, 3, 4, 5, 6, 8],
    "max_num_batched_tokens": [256, 512, 1024, 2048, 4096, 16384],
    "gpu_memory_utilization": [0.7, 0.95],
}


def _long_report(case, plan, knobs, requests, *, seed=7, slowness=None):
    load = replace(plan.load_for(knobs), duration_s=None, requests=requests, warmup_s=10, seed=seed, timeout_s=30)
    return case.measure(knobs, load, slowness=slowness or 1 + case.drift).report


def _carried_rps(knobs, report):
    return knobs.get("rate") or knobs["concurrency"] / report["e2e_ms"]["mean"] * 1000


def measured_long(case, plan, knobs, requests, **conditions):
    """The goodput of a long run at the speed that the engine has when a study ends; 0 if it misses the SLO."""
    report = _long_report(case, plan, knobs, requests, **conditions)
    return _carried_rps(knobs, report) * report["attainment"] if report and report["within_slo"] else 0.0


def _cannot_beat(case, plan, setting, requests, rival_rps, rival_knobs):
    """It misses under the rival's load while carrying no more, and less load would carry less."""
    knobs = rival_knobs | setting
    report = _long_report(dataclasses.replace(case, shows_metrics=True), plan, knobs, requests)
    if not report or not report["e2e_ms"]:
        return not report
    may_peak_lower = report["server_metrics"]["preemptions"] or case.scheduler is not Scheduler
    is_slower = "rate" in knobs or (_carried_rps(knobs, report) < rival_rps and not may_peak_lower)
    return is_slower and not report["within_slo"]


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
    Random(0).shuffle(settings)  # Good rivals then turn up early.
    for requests, steps, kept in _ROUNDS:
        ranked = []
        for setting in settings:
            if len(ranked) < kept or not ranked[-1][0] or not _cannot_beat(case, plan, setting, requests, *ranked[-1]):
                ranked.append(_best_load(case, plan, setting, requests, steps))
                ranked = sorted(ranked, key=lambda each: -each[0])[:kept]
        settings = [engine_part(knobs) for _, knobs in ranked]
    return ranked[0]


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
    return Path.home() / ".cache" / "tailtuner" / "optima" / f"{key[:24]}.json"


def optimum(case):
    """The goodput and its knobs. It takes minutes, so it is kept until the case or the engine's behaviour changes."""
    if not (cached := cache_of(case)).exists():
        cached.parent.mkdir(parents=True, exist_ok=True)
        cached.write_text(json.dumps(_search(case)))
    return json.loads(cached.read_text())
