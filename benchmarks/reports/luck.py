"""Allows for the luck of a run's arrivals, so that a verdict need not wait for bursts that the run has had already."""

from itertools import starmap

import numpy as np

from benchmarks.records import Floats, Records
from benchmarks.reports.conditions import Window
from benchmarks.reports.objectives import judged_sample
from benchmarks.slo import POOLED, Objective
from benchmarks.stats.bursts import Arrivals
from benchmarks.workloads.spec import Load

_FEWEST_REQUESTS, _MOST_REQUESTS = 100, 50_000  # A longer run has no need of it.
_BLOCKS, _FOLDS = 16, 4
_NEAR_ENOUGH = 0.25  # Standard deviations: a burst that is rarer than 1 in 50 stands for one of 1 in 100.
_IN_A_CLOSED_LOOP = 2.0  # It has no bursts, which make a run somewhat worse than the long run.
_MEMORY = 1.5  # Times the span over which its latencies are alike.
_MOST_FEEDBACK, _UNSETTLED = 0.85, 0.25  # The second is for a run that lasts only as long as its batch takes to settle.
_SPREADS, _SPREADS_IF_ALIKE = 2.0, 8.0  # Standard deviations of the blocks.


def allowance(records: Records, window: Window, load: Load, objective: Objective) -> float | None:
    """The factor by which the long run's tail may exceed this run's. None if the run may just have been lucky."""
    due = window.due
    if not (load.is_timed and _FEWEST_REQUESTS <= due.ok.sum() <= _MOST_REQUESTS) or load.max_in_flight:
        return None
    if (load.rate_rps and load.arrivals == "constant") or not (found := _unexplained(records, window, load, objective)):
        return None
    residuals, feedback = found
    settling_s = float(due["e2e_s"][due.ok].mean()) / (1 - feedback) if feedback else 0.0
    if load.rate_rps and (sample := judged_sample([due], objective)):
        memory_s = max(_MEMORY * sample.bulk_effect * window.span_s / len(due), settling_s)
        if _arrivals(window, load).bad_luck(objective.percentile / 100, memory_s).min() < -_NEAR_ENOUGH:
            return None
    blocks = np.array([each.mean() for each in np.array_split(residuals, _BLOCKS)])
    # What differs from one request to the next is luck that the count allows for. The rest is the server's wandering.
    variance = max(
        blocks @ blocks / _BLOCKS - np.diff(residuals).var() / 2 * _BLOCKS / len(residuals), blocks.var() / 4
    )
    # The more that neighbouring blocks are alike, the less of that the run has shown.
    alike = max(float(blocks[1:] @ blocks[:-1] / max(blocks @ blocks, 1e-18)), 0)
    spreads = (_SPREADS + _SPREADS_IF_ALIKE * alike**2) * (1 if load.rate_rps else _IN_A_CLOSED_LOOP)
    return float(np.exp(variance**0.5 * spreads + _UNSETTLED * settling_s / window.span_s))


def _arrivals(window: Window, load: Load) -> Arrivals:
    due = window.due
    firsts, stay_s = due.where(np.flatnonzero(due["turn"] <= 1)), float(due["e2e_s"][due.ok].mean())
    turns, order = np.maximum(firsts["turns"], 1), np.lexsort((due["turn"], due["session"]))
    if (is_next := (np.diff(due["session"][order]) == 0) & (due["session"][order][1:] > 0)).any():
        stay_s += (turns.mean() - 1) * np.diff(due["due_s"][order])[is_next].mean()
    return Arrivals(
        due_s=firsts["due_s"] - window.start_s,
        prompt_tokens=turns * firsts["prompt_tokens"].astype(float),
        output_tokens=turns * firsts["output_tokens"].astype(float),
        span_s=window.span_s,
        rate_rps=load.rate_rps or 0.0,
        gap_variance=1 / load.gap_shape,
        stay_s=stay_s,
    )


def _unexplained(records: Records, window: Window, load: Load, objective: Objective) -> tuple[Floats, float] | None:
    """What the work that arrived leaves of the logarithms of latency, and the share of a slowing that feeds back."""
    due, metric, starts_s, ones = window.due, objective.metric, records["due_s"], np.ones(len(records))
    stay_s = float(due["e2e_s"][due.ok].mean())
    fresh = ones * records["prompt_tokens"]
    fresh -= np.where(records["cached_tokens"] < 0, records["reusable_tokens"].clip(0), records["cached_tokens"])
    if is_paced := metric in ("tpot", POOLED):
        # A step's time follows from the batch that it had. The mean gap shows it whatever became of any drafts.
        gaps, values_s = due.gap_counts(due.has_gaps, 1)[1], due.latency_s("tpot")
        values_s *= np.where(gaps > 0, (due["output_tokens"] - 1) / np.maximum(gaps, 1), 1)
        from_s, to_s, ends_s = due["due_s"] + due["ttft_s"], due["ended_s"], records["ended_s"]
        firsts_s = np.fmin(starts_s + records["ttft_s"], ends_s)
        crowds = [(each, firsts_s, ends_s, 0.0) for each in (ones, ones * records["prompt_tokens"])]
        crowds.append((fresh, firsts_s - stay_s / 100, firsts_s, 0.0))
    else:
        token_s = stay_s / max(due["output_tokens"][due.ok].mean(), 1)
        values_s, from_s = due.latency_s(metric), due["due_s"]
        to_s = from_s + (stay_s / 12 if metric == "ttft" else token_s * np.maximum(due["output_tokens"], 1))
        ends_s = starts_s + token_s * np.where(records.ok, records["output_tokens"], records["asked_output_tokens"])
        crowds = [(ones, starts_s, ends_s, earlier_s) for earlier_s in (0.0, 1.5 * stay_s)]
        crowds.append((fresh, starts_s, starts_s + stay_s / 12, 0.0))
    rows = np.flatnonzero((values_s > 0) & (due["due_s"] < window.end_s - stay_s / 2))
    if len(rows) < _FEWEST_REQUESTS:
        return None

    def crowding(weights: Floats, starts_s: Floats, ends_s: Floats, earlier_s: float) -> Floats:
        """By those that are there, over each one's time and so long before it."""
        order = np.argsort(events_s := np.append(starts_s, ends_s))
        totals = np.append(0, (np.append(weights, -weights)[order].cumsum()[:-1] * np.diff(events_s[order])).cumsum())
        bounds_s = np.array([np.maximum(from_s[rows] - earlier_s, 0), to_s[rows]])
        means = np.diff(np.interp(bounds_s, events_s[order], totals), axis=0)[0] / np.diff(bounds_s, axis=0)[0]
        return np.log1p(means / means.mean().clip(1e-9))

    columns = list(starmap(crowding, crowds))
    if is_paced:
        columns.append((columns[0] - columns[0].mean()) ** 2)  # A step's curve bends.
    else:
        columns += [np.log1p(due.uncached_tokens[rows].clip(0)), np.log1p(due["output_tokens"][rows])]
    logs, table = np.log(values_s[rows]), np.array([*columns, np.ones(len(rows))]).T
    # Each part is foretold from the others, so that a chance likeness to the arrivals explains nothing.
    parts = np.arange(len(logs)) * _FOLDS // len(logs)
    fits = np.array([np.linalg.lstsq(table[parts != part], logs[parts != part], 1e-9)[0] for part in range(_FOLDS)])
    feedback = 0.0
    if metric == "tpot" and load.rate_rps:  # A slower server then holds a larger batch, which slows it again.
        elasticity = fits[:, : len(crowds)].mean(axis=0).sum() / 2  # A column grows half as fast as its crowd.
        feedback = float(np.clip(elasticity, 0, _MOST_FEEDBACK))
    return (logs - (table * fits[parts]).sum(axis=1)) / (1 - feedback), feedback
