"""Every strategy on simulated engines with short replies and no live knobs: 15 virtual minutes, 60 s a restart."""

from concurrent.futures import ProcessPoolExecutor
from random import Random
from statistics import median

from tests.perf.optimum import measured_long, optimum
from tests.support.engine_suite import SUITE, UNLIKE_THE_TWIN, drawn_case, drawn_unlike_the_twin
from tests.support.virtual_study import run_study
from tuner.searches import AUTO, STRATEGIES

STUDIED = (*SUITE, *UNLIKE_THE_TWIN, *map(drawn_case, range(1, 13)))
# Whoever changes auto after looking into one of these draws new ones.
UNSEEN = (*map(drawn_case, range(401, 407)), *map(drawn_unlike_the_twin, range(90, 96)))
CASES = (*STUDIED, *UNSEEN)
NO_TWIN = "auto with no twin"
CONTENDERS = {name: range(2 if name == AUTO else 1) for name in (*STRATEGIES, NO_TWIN)}  # With their seeds.


def outcome(case, contender, seed, best_rps):
    """The share of the best goodput that the recommendation gives when measured again (0 if it misses, None if there
    is none), and the restarts."""
    plan = case.plan(seed, strategy=AUTO if contender == NO_TWIN else contender)
    search = run_study(case, plan, shows_records=contender != NO_TWIN)
    restarts, best = sum(trial.proposal.restart for trial in search.trials), search.best()
    if best is None:
        return None, restarts
    slowness = case.slowness(plan.budget_s, Random(f"again {case.name} {seed}"))
    if not measured_long(case, plan, best.knobs, 6000, seed=10**6 + seed, slowness=slowness):
        return 0.0, restarts
    return measured_long(case, plan, best.knobs, 6000, seed=10**6 + seed) / best_rps, restarts


def outcomes_of(place):
    case, best_rps = CASES[place], optimum(CASES[place], requests=(1000, 12_000))[0]
    return {name: [outcome(case, name, seed, best_rps) for seed in seeds] for name, seeds in CONTENDERS.items()}


def _median_share(outcomes):
    return median(share or 0.0 for share, _ in outcomes)


def _pooled(group, results, *, has_targets):
    pooled = {contender: [each for result in results for each in result[contender]] for contender in CONTENDERS}
    for contender, outcomes in pooled.items():
        share, recommended = _median_share(outcomes), [share for share, _ in outcomes if share is not None]
        missed = recommended.count(0.0) / max(len(recommended), 1)
        most_restarts = max(restarts for _, restarts in outcomes)
        text = f"median {share:.1%}; {missed:.1%} of {len(recommended)} picks miss; at most {most_restarts} restarts"
        if contender != AUTO:
            yield f"{group}, {contender}", text, "below auto", share < _median_share(pooled[AUTO])
        elif has_targets:
            yield f"{group}, auto", text, "95%, 5%, 12", share >= 0.95 and missed <= 0.05 and most_restarts <= 12
        else:
            yield f"{group}, auto", text, "", None


def judged(results):
    for case, result in zip(CASES, results, strict=True):
        shares = {contender: _median_share(outcomes) for contender, outcomes in result.items()}
        text = ", ".join(f"{contender} {share:.1%}" for contender, share in shares.items())
        yield case.name, text, "auto 90%", shares[AUTO] >= 0.9
    yield from _pooled("studied engines", results[: len(STUDIED)], has_targets=True)
    yield from _pooled("unseen engines", results[len(STUDIED) :], has_targets=True)
    open_loops = [result for case, result in zip(CASES, results, strict=True) if "rate" in case.start]
    yield from _pooled("open loops alone", open_loops, has_targets=False)


def measure():
    with ProcessPoolExecutor() as pool:
        yield from judged(list(pool.map(outcomes_of, range(len(CASES)))))
