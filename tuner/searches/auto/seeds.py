"""Chooses the luck of a trial's random arrivals, since its few minutes must stand for the long run."""

from itertools import takewhile

import numpy as np
from msgspec.structs import replace

from benchmarks.engines.knobs import Knobs
from benchmarks.records import Floats
from benchmarks.stats.bursts import Arrivals
from benchmarks.workloads.schedule import Shape, open_schedule
from benchmarks.workloads.spec import Load, Workload
from tuner.steps.forecast import Forecast, Prediction, Requests

_MOST_DRAWN = 200_000  # Requests, in all the seeds that are tried.
_MOST_SEEDS, _REHEARSALS = 400, 6
_MOST_BAD_LUCK = 0.6  # In standard deviations, beyond those of the process at that level.


def with_bad_bursts(load: Load, workload: Workload, *, level: float, stay_s: float, fewest: float) -> Load:
    """With the process's worst bursts at every time scale, as little more as can be found, and `fewest` requests."""
    rate_rps, span_s = load.rate_rps or 0.0, load.duration_s or 0.0
    variance, tried = 1 / load.gap_shape, []
    for number in range(min(_MOST_SEEDS, int(_MOST_DRAWN / (rate_rps * load.last_due_s + 1)) + 1)):
        due_s, firsts = _schedule(other := replace(load, seed=load.seed + number), workload, load.warmup_s)
        rows = [(each.prompt_tokens, each.output_tokens, 1 + len(each.later)) for each in firsts]
        lengths = np.array(rows, float).reshape(-1, 3)
        prompt, output = lengths.T[:2] * lengths.T[2]
        arrivals = Arrivals(due_s - load.warmup_s, prompt, output, span_s, rate_rps, variance, stay_s)
        luck = arrivals.bad_luck(level, min(7 * stay_s, span_s / 3))
        if luck.min() > -0.1:  # Bursts make requests stay longer, and the verdict goes by the stay that it sees.
            luck = np.append(luck, arrivals._replace(stay_s=1.35 * stay_s).bad_luck(level) + 0.15)
        is_short = lengths[:, 2].sum() < fewest < 1.25 * rate_rps * span_s  # By bad luck, and not for lack of time.
        lack = max(-luck.min(), 0) + 0.3 * is_short
        tried.append((10 * lack + max(luck.max() - _MOST_BAD_LUCK, 0), number, other))
        if not tried[-1][0]:
            break
    return min(tried)[2]


def with_usual_luck(load: Load, workload: Workload, forecast: Forecast, knobs: Knobs, long_run: Prediction) -> Load:
    """With the arrivals on which the twin does most nearly as it does in the long run."""
    others = [replace(load, seed=load.seed + number) for number in range(_REHEARSALS)]
    runs = (rehearsed(each, workload, forecast, knobs, long_run.reply_s) or long_run for each in others)
    # One that is crowded all through would end with a backlog, and look like an overload.
    shares = [(run.slo_ratios.max() / long_run.slo_ratios.max(), max(run.batch / long_run.batch, 1)) for run in runs]
    return others[int(np.argmin(np.abs(np.log(shares)) @ [1, 0.5]))]


def rehearsed(
    load: Load, workload: Workload, forecast: Forecast, knobs: Knobs, reply_s: float, denser: float = 1.0
) -> Prediction | None:
    """On the twin, with the very requests that the trial will send. None where their lengths are not known."""
    (due_s, firsts), rate_rps = _schedule(load, workload, 0), load.rate_rps or 0.0
    if len(firsts) < 2 or workload.has_real_text:
        return None
    lead_s = 2 * reply_s * forecast.plan.sessions.turns
    earlier = min(round(lead_s * rate_rps), len(firsts))  # For the traffic that it inherits.
    requests = Requests.of([*firsts[len(firsts) - earlier :], *firsts], None)
    starts_s = (np.append(np.arange(-earlier, 0) / rate_rps, due_s) + lead_s) / denser
    window_s = (lead_s + load.warmup_s) / denser, (lead_s + load.last_due_s) / denser
    return forecast.rehearse(knobs, rate_rps, requests, starts_s, window_s=window_s)


def _schedule(load: Load, workload: Workload, from_s: float) -> tuple[Floats, list[Shape]]:
    whole = takewhile(lambda each: each[0] < load.last_due_s, open_schedule(workload, load))
    due = [each for each in whole if each[0] >= from_s]
    return np.array([due_s for due_s, _ in due]), [shape for _, shape in due]
