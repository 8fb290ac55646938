"""Fits a twin to a study's trials, and says whether it is enough like the server to be asked."""

import math
from dataclasses import dataclass

import numpy as np

from tuner.plan import StudyPlan
from tuner.searches.auto.rehearsal import Rehearsal
from tuner.trials import Trial
from tuner.twin.checks import check, latencies_s
from tuner.twin.engine import TwinEngine
from tuner.twin.identify import identify_roughly
from tuner.twin.stretch import Counts, Stretch, Timings

_FEWEST_REQUESTS = 150
_FITTED_REQUESTS = 250  # Of each trial.
_TOLERATED_ERRORS = {"p50": 0.1, "p99": 0.2}
_TOLERATED_SPREAD = 0.03  # Of the speed from trial to trial. More may be a cost that the model lacks, and not noise.
_USUAL_SPREAD = 0.012


@dataclass(frozen=True, kw_only=True)
class Likeness:
    """A twin that reproduces some trials, allowing each a speed of its own."""

    plan: StudyPlan
    engine: TwinEngine
    lengths: Counts
    slowness: list[tuple[Trial, float]]  # Logarithms, against the twin.
    spread: float

    def rehearsal(self, requests: int) -> Rehearsal:
        return Rehearsal(plan=self.plan, engine=self.engine, lengths=self.lengths, requests=requests)


def likeness_to(plan: StudyPlan, trials: list[Trial], *, lengths_from: list[Trial]) -> Likeness | None:
    stretches = [trial.stretch for trial in trials if trial.stretch]
    if sum(each.count for each in stretches) < _FEWEST_REQUESTS:
        return None
    try:
        engine = identify_roughly([each.split(min(_FITTED_REQUESTS / each.count, 1))[0] for each in stretches])
    except (ValueError, RuntimeError):  # SciPy's solvers found nothing. The study goes on without a twin.
        return None
    matches = [_matched_speed(engine, each) for each in stretches]
    weights = np.sqrt([each.count for each in stretches])
    errors = [_misfit(plan, each, timings) for each, (_, timings) in zip(stretches, matches, strict=True)]
    logs = np.array([log for log, _ in matches])
    mean = float(np.average(logs, weights=weights))
    spread = math.sqrt((float(((logs - mean) ** 2).sum()) + 2 * _USUAL_SPREAD**2) / (len(logs) + 1))
    if not (spread <= _TOLERATED_SPREAD and np.average(errors, weights=weights) <= 1):
        return None
    return Likeness(
        plan=plan,
        engine=engine.slowed(math.exp(mean)),
        lengths=_lengths(lengths_from),
        slowness=list(zip(trials, (logs - mean).tolist(), strict=True)),
        spread=spread,
    )


def _lengths(trials: list[Trial]) -> Counts:
    """Probes share their requests, which must not count many times over. A trial cut short has lost its longest."""
    kept = [(trial, trial.stretch) for trial in sorted(trials, key=lambda trial: trial.count) if trial.stretch]
    whole = [(trial, each) for trial, each in kept if not trial.report["requests"]["failed"]]
    by_seed = {trial.proposal.load.seed: each for trial, each in whole or kept}
    return np.concatenate([np.c_[each.prompt_tokens, each.output_tokens][each.scored] for each in by_seed.values()])


def _misfit(plan: StudyPlan, stretch: Stretch, timings: Timings) -> float:
    """The worst error in what the SLO rests on, as a share of what is tolerated."""
    names = {"tpot_p50", "e2e_p50", *(f"{each.metric.removesuffix('_per_token')}_p99" for each in plan.slo)}
    figures = [figure for figure in check(stretch, timings).figures if figure.name in names]
    return max(abs(figure.error) / _TOLERATED_ERRORS[figure.name[-3:]] for figure in figures)


def _matched_speed(engine: TwinEngine, stretch: Stretch) -> tuple[float, Timings]:
    """The logarithm of the slowness at which a replay has the trial's typical e2e, and that replay."""
    wanted = np.log(latencies_s(stretch, stretch.measured)["e2e"]).mean()
    tried: list[tuple[float, float, Timings]] = []
    log, slope = 0.0, 3.0
    for _ in range(3):
        timings = engine.slowed(math.exp(log)).replay(stretch)
        error = float(np.log(latencies_s(stretch, timings)["e2e"]).mean() - wanted)
        if tried and log != tried[-1][1]:
            slope = max((error - tried[-1][0]) / (log - tried[-1][1]), 1.0)
        tried.append((error, log, timings))
        if abs(error) < 0.005:
            break
        log -= min(max(error / slope, -0.2), 0.2)
    return min(tried, key=lambda each: abs(each[0]))[1:]
