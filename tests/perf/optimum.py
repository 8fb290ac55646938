"""A simulated engine's best goodput, by trying settings on the engine itself for far longer than a study can."""

import math

import numpy as np
from msgspec.structs import replace

from benchmarks.engines.knobs import engine_part
from benchmarks.reports.conditions import find_window
from benchmarks.reports.objectives import good_requests, judged_sample

_VALUES = {
    "max_num_batched_tokens": [round(2 ** (step / 4)) for step in range(26, 49)] + [8192, 16384],
    "spec_width": [0, 1, 2, 3, 4, 5, 6, 8],
    "max_num_seqs": [8, 16, 24, 32, 48, 64, 80, 96, 128, 160, 192, 256, 384, 1024],
    "gpu_memory_utilization": [0.7, 0.95],
}
_MOST_BACKLOG = 0.005  # Of the requests. A rate that leaves more waiting is not sustained, whatever the limit.


def measured_long(case, plan, knobs, requests, *, seed=7, slowness=None):
    """The goodput of a long run at the speed that the engine has when a study ends; 0 if it misses the SLO."""
    if not (server := case.started(knobs, case.wandering(seed, slowness or 1 + case.drift))):
        return 0.0
    warmup_s = 150 if case.workload.output_lengths.typical > 250 else 10 + plan.sessions.earlier_think_s
    load = replace(
        plan.load_for(knobs), duration_s=None, requests=requests, warmup_s=warmup_s, seed=seed, timeout_s=600
    )
    most_waiting = knobs.get("concurrency") or max(0.03 * requests, 300)
    records, conditions = server.play(load, most_waiting=most_waiting)
    due = find_window(records, load).due
    if conditions.stopped_at_s is not None:
        return 0.0
    if any(
        sample.misses(each.limit_s) > each.allowed_share * sample.count
        for each in plan.slo
        if (sample := judged_sample([due], each))
    ):
        return 0.0
    attainment = float(good_requests(due, plan.slo).mean())
    if "rate" in knobs:
        waits_s = [float(part.mean()) for part in np.array_split(due["ttft_s"], 4)]
        is_growing = waits_s == sorted(waits_s) and waits_s[3] - waits_s[0] > _MOST_BACKLOG * np.ptp(due["due_s"])
        return 0.0 if is_growing else knobs["rate"] * attainment
    return knobs["concurrency"] / (float(due["e2e_s"].mean()) + plan.sessions.think_s) * attainment


def best_load(case, plan, setting, requests, near, *, step=1.15, within=1.02):
    """The goodput and the knobs. It brackets the knee. A closed loop may do better below, where a cache has room."""
    loads, found = plan.load_dimension, {}

    def goodput(load):
        if (load := loads.at_most(load)) not in found:
            found[load] = measured_long(case, plan, setting | {loads.name: load}, requests)
        return found[load]

    low = high = near
    while goodput(high) and high < loads.highest:
        low, high, step = high, high * step, step**1.5
    while not goodput(low) and low > loads.lowest:
        low, high, step = low / step, low, step**1.5
    while high > within * low:
        middle = math.sqrt(low * high)
        low, high = (middle, high) if goodput(middle) else (low, middle)
    for share in (0.8, 0.6) if loads.name == "concurrency" else ():
        goodput(share * low)
    load = max(found, key=found.get)
    return found[load], setting | {loads.name: load}


def optimum(case, *, requests=(3000, 30_000), rivals=()):
    """The goodput and its knobs: along each knob in turn until none gains, and then the best for longer.

    `rivals` are settings that others found. They get the longer run too, in case this search is stuck.
    """
    plan, (few, many) = case.plan(0), requests
    name, own = plan.load_dimension.name, engine_part(plan.start)
    axes = {each.name: each.choices or [v for v in _VALUES[each.name] if v in each] for each in plan.engine_space}
    ranked, seen, size = [best_load(case, plan, own, few, plan.start[name])], [own], 0
    while size != (size := len(seen)):
        # A small batch hides the other knobs' gains, so one that was given is raised first, and a default lowered last.
        for knob in sorted(axes, key=lambda knob: (knob == "max_num_seqs") * (-1 if knob in own else 1)):
            for value in axes[knob][::-1]:
                (rival_rps, rival), setting = ranked[0], _changed(ranked[0][1], knob, value)
                if setting not in seen and not plan.refusal(setting):
                    seen.append(setting)
                    if _may_beat(case, plan, setting, few, rival_rps, rival[name] if rival_rps else plan.start[name]):
                        ranked.append(best_load(case, plan, setting, few, rival[name], step=1.04))
                        ranked.sort(key=lambda each: -each[0])
    finalists = [engine_part(knobs) for _, knobs in ranked[: 1 if rivals else 2]]
    finalists += [each for each in rivals if each not in finalists]
    longer = (best_load(case, plan, each, many, ranked[0][1][name], step=1.03, within=1.015) for each in finalists)
    best, tried = max(longer, key=lambda each: each[0]), finalists
    # A short run's luck can hide a better token budget, so its neighbours get a long run each while they gain.
    while setting := next((each for each in _neighbours(plan, axes, best[1]) if each not in tried), None):
        tried.append(setting)
        if name == "rate" and _may_beat(case, plan, setting, many, best[0], 1.01 * best[1][name]):
            found = best_load(case, plan, setting, many, 1.02 * best[1][name], step=1.03, within=1.015)
            best = max(best, found, key=lambda each: each[0])
    return best


def _changed(knobs, knob, value):
    setting = engine_part(knobs) | {knob: value}
    if knob == "max_num_batched_tokens" and setting.get("max_num_seqs", 0) > value:
        setting["max_num_seqs"] = value  # Or a large batch would rule out every small budget.
    return setting


def _neighbours(plan, axes, knobs, knob="max_num_batched_tokens"):
    values, now = axes.get(knob, []), knobs.get(knob, math.inf)
    near = [value for value in values if value < min(now, 8192)][-1:] + [value for value in values if value > now][:1]
    return [each for value in near if not plan.refusal(each := _changed(knobs, knob, value))]


def _may_beat(case, plan, setting, requests, rival_rps, load):
    """Under open arrivals it must hold at a higher rate. In a closed loop, fewer users may carry more."""
    loads = plan.load_dimension
    if loads.name == "rate":
        return measured_long(case, plan, setting | {"rate": 1.01 * load}, requests) > 0
    tried = (
        measured_long(case, plan, setting | {loads.name: loads.at_most(share * load)}, requests) for share in (1, 0.75)
    )
    return next(filter(None, tried), 0) > 0.998 * rival_rps
