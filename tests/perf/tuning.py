"""Every strategy on simulated engines: 15 minutes of virtual time, at 60 s a restart."""

from concurrent.futures import ProcessPoolExecutor
from functools import partial
from random import Random
from statistics import median

from tests.perf.optimum import measured_long, optimum
from tests.support.engine_suite import SUITE, UNLIKE_THE_TWIN, drawn_case
from tests.support.virtual_study import run_study
from tuner.searches import AUTO, STRATEGIES

SEEDS = range(10)
CASES = (*SUITE, *UNLIKE_THE_TWIN, *map(drawn_case, range(1, 25)))  # auto was not developed on those from 13 on.


def outcome(case, strategy, seed):
    """The share of the best goodput that the recommendation gives when measured again (0 if it misses, None if there
    is none), and the restarts."""
    plan = case.plan(seed, strategy=strategy)
    search = run_study(case, plan)
    restarts, best = sum(trial.proposal.restart for trial in search.trials), search.best()
    if best is None:
        return None, restarts
    slowness = case.slowness(plan.budget_s, Random(f"again {case.name} {seed}"))
    if not measured_long(case, plan, best.knobs, 6000, seed=10**6 + seed, slowness=slowness):
        return 0.0, restarts
    return measured_long(case, plan, best.knobs, 6000, seed=10**6 + seed) / optimum(case)[0], restarts


def outcomes_of(place, strategies=tuple(STRATEGIES), seeds=SEEDS):
    return {strategy: [outcome(CASES[place], strategy, seed) for seed in seeds] for strategy in strategies}


def _median_share(outcomes):
    return median(share or 0.0 for share, _ in outcomes)


def measure(seeds=SEEDS):
    with ProcessPoolExecutor() as pool:
        results = list(pool.map(partial(outcomes_of, seeds=seeds), range(len(CASES))))
    for case, result in zip(CASES, results, strict=True):
        shares = {strategy: _median_share(outcomes) for strategy, outcomes in result.items()}
        text = ", ".join(f"{strategy} {share:.0%}" for strategy, share in shares.items())
        yield case.name, text, "auto 90%", shares[AUTO] >= 0.9
    pooled = {strategy: [each for result in results for each in result[strategy]] for strategy in STRATEGIES}
    for strategy, outcomes in pooled.items():
        share, recommended = _median_share(outcomes), [share for share, _ in outcomes if share is not None]
        missed = recommended.count(0.0) / max(len(recommended), 1)
        most_restarts = max(restarts for _, restarts in outcomes)
        text = f"median {share:.1%}; {missed:.1%} of {len(recommended)} picks miss; at most {most_restarts} restarts"
        if strategy == AUTO:
            yield strategy, text, "95%, 5%, 12", share >= 0.95 and missed <= 0.05 and most_restarts <= 12
        else:
            yield strategy, text, "below auto", share < _median_share(pooled[AUTO])
