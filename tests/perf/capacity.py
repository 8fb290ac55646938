"""The defaults of "Find a capacity" on simulated engines: 10 minutes of virtual time, from 2 req/s."""

import dataclasses
from concurrent.futures import ProcessPoolExecutor
from random import Random
from statistics import median

from msgspec.structs import replace

from benchmarks.workloads.spec import Workload
from tests.perf.optimum import optimum
from tests.support.engine_suite import SMALL
from tests.support.virtual_study import Case, run_study
from tuner.findings import find

ENGINES, SEEDS = range(12), range(1, 4)
_FRESH_REQUESTS = 12_000


def drawn_server(number):
    """From one that takes less than the first rate to one that takes many times more."""
    rng = Random(f"capacity {number}")
    profile = dataclasses.replace(
        SMALL,
        step_s=rng.uniform(0.006, 0.016),
        sequence_s=0.005 * 0.7**number,
        prefill_token_s=rng.uniform(0.00005, 0.0006),
    )
    workload = Workload(prompt_tokens="64..256", output_tokens="32..96") if number % 2 else Workload()
    space = {"knobs": "rate=0.05..2000", "start": "rate=2"}
    return Case(name=f"server {number}", profile=profile, workload=workload, slo="e2e:p99<=2s", restart_s=0, **space)


def answers_of(number):
    """For each study: the true capacity, its best and its proved rate as shares of that, and a long run's SLO ratio."""
    case, answers = drawn_server(number), []
    capacity_rps = optimum(case, requests=(2000, _FRESH_REQUESTS))[1]["rate"]
    for seed in SEEDS:
        plan = case.plan(seed, budget_s=600)
        search = run_study(case, plan)
        best, proved = search.best(), find(search, real_text=True, output_changing=set(), price_per_hour=None)["proved"]
        load = replace(plan.load_for(best.knobs), duration_s=None, requests=_FRESH_REQUESTS, seed=10**6 + seed)
        [again] = case.measure(best.knobs, load).report["objectives"]
        proved_rps = search.trials[proved - 1].load if proved else 0.0
        answers.append(
            (capacity_rps, best.load / capacity_rps, proved_rps / capacity_rps, again["value_ms"] / again["limit_ms"])
        )
    return answers


def measure():
    with ProcessPoolExecutor() as pool:
        answers = [answer for each in pool.map(answers_of, ENGINES) for answer in each]
    rates_rps, shares, proved, strains = zip(*answers, strict=True)
    misses = sum(strain > 1 for strain in strains)
    yield "true capacities", f"{min(rates_rps):.3g} to {max(rates_rps):.3g} req/s", "", None
    yield "the answer, of the true capacity", f"median {median(shares):.0%}, at least {min(shares):.0%}", "", None
    yield "the proved load", f"median {median(proved):.0%}, in {sum(map(bool, proved))} of {len(answers)}", "", None
    yield "answers that miss on fresh requests", f"{misses} of {len(answers)}", "5%", misses <= 0.05 * len(answers)
    yield "the highest p99 on fresh requests", f"{max(strains):.0%} of the limit", "", None
