"""`auto` and the baselines on GPU-scale engines with live knobs: 15 minutes of virtual time, the start included."""

import dataclasses
import time
from concurrent.futures import ProcessPoolExecutor
from statistics import median
from typing import NamedTuple

from benchmarks.engines.knobs import engine_part
from tests.perf.optimum import best_load, measured_long, optimum
from tests.support.gpu_engines import SWEEPS, gpu_case
from tests.support.virtual_study import run_study
from tuner.findings import find
from tuner.searches import AUTO, STRATEGIES

ENGINES = range(900, 912)  # Whoever changes auto after looking into one of these draws new ones.
RESTARTING = "auto with restarts"
SEEDS = {AUTO: range(9), RESTARTING: range(1)} | {name: range(1) for name in STRATEGIES if name != AUTO}
_FRESH_REQUESTS = 30_000


class Answer(NamedTuple):
    """A load is 0 if it misses in the long run, and None if there is none."""

    best: float | None
    proved: float | None
    setting: dict
    starts: int
    interval: tuple[float | None, float | None]  # Of the capacity.
    has_baseline: bool

    def in_shares_of(self, best_rps):
        best, proved, *interval = (each and each / best_rps for each in (self.best, self.proved, *self.interval))
        return self._replace(best=best, proved=proved, interval=interval)


def answer(case, contender, seed):
    case = dataclasses.replace(case, is_live=contender not in (RESTARTING, "hill-climb"))
    search = run_study(case, plan := case.plan(seed, strategy=AUTO if contender == RESTARTING else contender))
    findings, loads = find(search, real_text=True, output_changing=set(), price_per_hour=None), {None: None}
    for number in dict.fromkeys(filter(None, (findings["best"], findings["proved"]))):
        # The proved load is the lower, and has the same requests and luck, so it holds if the best does.
        trial = search.trials[number - 1]
        holds = any(loads.values()) or measured_long(case, plan, trial.knobs, _FRESH_REQUESTS, seed=10**6 + seed)
        loads[number] = trial.load if holds else 0.0
    return Answer(
        best=loads[findings["best"]],
        proved=loads[findings["proved"]],
        setting=search.trials[(findings["best"] or 1) - 1].setting,
        starts=sum(trial.proposal.restart for trial in search.trials),
        interval=(findings["capacity"] or {"interval": (None, None)})["interval"],
        has_baseline=bool(findings["baseline_at_best_load"]),
    )


def results_of(number):
    began_s, case = time.process_time(), gpu_case(number)
    answers = {name: [answer(case, name, seed) for seed in seeds] for name, seeds in SEEDS.items()}
    found = max((each for some in answers.values() for each in some), key=lambda each: each.best or 0)
    best_rps, plan = optimum(case, rivals=[found.setting])[1]["rate"], case.plan(0)
    own_rps = best_load(case, plan, engine_part(plan.start), 10_000, 0.8 * best_rps, within=1.04)[1]["rate"]
    shares = {name: [each.in_shares_of(best_rps) for each in some] for name, some in answers.items()}
    return best_rps, own_rps, shares, time.process_time() - began_s


def _median(shares):
    return median(share or 0.0 for share in shares)


def measure():
    if not SWEEPS.exists():
        yield "GPU-scale engines", "not run: set TAILTUNER_SHARED_DATA", "", None
        return
    results = []
    with ProcessPoolExecutor() as pool:
        for case, found in zip(map(gpu_case, ENGINES), pool.map(results_of, ENGINES), strict=True):
            best_rps, own_rps, answers, cpu_s = found
            results.append((answers, cpu_s))
            share, proved = _median(each.best for each in answers[AUTO]), [each.proved for each in answers[AUTO]]
            text = (
                f"replies of {case.workload.output_tokens} tokens, start {case.restart_s:.0f} s, {case.slo}; capacity "
                f"{best_rps:.3g}/s, defaults {own_rps / best_rps:.0%}; best {share:.0%}, "
                f"{[each.best for each in answers[AUTO]].count(0.0)} miss; "
                f"proved {_median(proved):.0%} in {len(proved) - proved.count(None)} of {len(proved)}"
            )
            yield case.name, text, "80%, and under 110% or the best capacity is wrong", 0.8 <= share < 1.1
    pooled = {name: [each for answers, _ in results for each in answers[name]] for name in SEEDS}
    ours = pooled.pop(AUTO)
    best, proved = ([getattr(each, name) for each in ours] for name in ("best", "proved"))
    count, proofs = len(ours), len(ours) - proved.count(None)
    covers = [low <= 1 <= (high or 1) for low, high in (each.interval for each in ours) if low is not None]
    yield "best, of the best capacity", f"median {_median(best):.1%} in {count} studies", "92%", _median(best) >= 0.92
    yield "best misses in the long run", f"{best.count(0.0)} of {count}", "5%", best.count(0.0) <= 0.05 * count
    yield "studies with a proved load", f"{proofs} of {count}", "90%", proofs >= 0.9 * count
    yield "proved, of the capacity; none counts as 0", f"median {_median(proved):.1%}", "70%", _median(proved) >= 0.7
    yield "proved misses in the long run", f"{proved.count(0.0)} of {proofs}", "2%", proved.count(0.0) <= 0.02 * proofs
    yield "starts", f"at most {(starts := max(each.starts for each in ours))}", "2", starts <= 2
    yield "the capacity's interval holds the best", f"{sum(covers)} of {len(covers)}", "", None
    yield "the baseline at its best load", f"measured in {sum(each.has_baseline for each in ours)} of {count}", "", None
    for name, answers in pooled.items():
        shares, proofs = [each.best for each in answers], sum(each.proved is not None for each in answers)
        text = f"median {_median(shares):.1%}; of {len(shares)}, {shares.count(0.0)} miss and {proofs} are proved"
        yield name, text, "below auto", _median(shares) < _median(best)
    yield "CPU time", f"{sum(cpu_s for _, cpu_s in results) / 60:.0f} minutes", "", None
