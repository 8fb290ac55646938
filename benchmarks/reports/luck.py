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
_SPREADS, _SPREADS_IF_ALIKE = 2.0, 8.0  # Standard deviations of the blocks.


def allowance(records: Records, window: Window, load: Load, objective: Objective) -> float | None:
    """The factor by which the long run's tail may exceed this run's. None if the run may just have been lucky."""
    due = window.due
    if not (load.is_timed and _FEWEST_REQUESTS <= due.ok.sum() <= _MOST_REQUESTS) or load.max_in_flight:
        return None
    if load.rate_rps:
        if load.arrivals == "constant" or not (sample := judged_sample([due], objective)):
            return None
        memory_s = _MEMORY * sample.bulk_effect * window.span_s / len(due)
        if _arrivals(window, load).bad_luck(objective.percentile / 100, memory_s).min() < -_NEAR_ENOUGH:
            return None
    if (residuals := _unexplained(records, window, objective)) is None:
        return None
    blocks = np.array([each.mean() for each in np.array_split(residuals, _BLOCKS)])
    # What differs from one request to the next is luck that the count allows for. The rest is the server's wandering.
    variance = max(
        blocks @ blocks / _BLOCKS - np.diff(residuals).var() / 2 * _BLOCKS / len(residuals), blocks.var() / 4
    )
    # The more that neighbouring blocks are alike, the less of that the run has shown.
    alike = max(float(blocks[1:] @ blocks[:-1] / max(blocks @ blocks, 1e-18)), 0)
    return float(
        np.exp(variance**0.5 * (_SPREADS + _SPREADS_IF_ALIKE * alike**2) * (1 if load.rate_rps else _IN_A_CLOSED_LOOP))
    )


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


def _unexplained(records: Records, window: Window, objective: Objective) -> Floats | None:
    """What is left of the logarithms of latency, beside what the work that arrived accounts for."""
    due, metric, starts_s, ones = window.due, objective.metric, records["due_s"], np.ones(len(records))
    stay_s = float(due["e2e_s"][due.ok].mean())
    token_s = stay_s / max(due["output_tokens"][due.ok].mean(), 1)
    values_s, lives_s = (
        due.latency_s("tpot" if metric == POOLED else metric),
        token_s * np.maximum(due["output_tokens"], 1),
    )
    ends_s = starts_s + token_s * np.where(records.ok, records["output_tokens"], records["asked_output_tokens"])
    crowds = [(ones, ends_s, 0.0), (ones, ends_s, 1.5 * stay_s)]
    if metric == POOLED:  # A gap depends on the batch of its own step, so each reply's mean gap is set against that.
        values_s = values_s * (due["output_tokens"] - 1) / np.maximum(due.gap_counts(due.ok, 1)[1], 1)
        lives_s, crowds = (
            due["e2e_s"],
            [(each, records["ended_s"], 0.0) for each in (ones, ones * records["prompt_tokens"])],
        )
    rows = np.flatnonzero((values_s > 0) & (due["due_s"] < window.end_s - stay_s / 2))
    if len(rows) < _FEWEST_REQUESTS:
        return None
    from_s = due["due_s"][rows]
    to_s = from_s + (stay_s / 12 if metric == "ttft" else lives_s[rows])

    def mean_of(weights: Floats, ends_s: Floats, earlier_s: float) -> Floats:
        """Of those that are there, over each one's time and so long before it."""
        order = np.argsort(events_s := np.append(starts_s, ends_s))
        totals = np.append(0, (np.append(weights, -weights)[order].cumsum()[:-1] * np.diff(events_s[order])).cumsum())
        since_s = np.maximum(from_s - earlier_s, 0)
        return (np.interp(to_s, events_s[order], totals) - np.interp(since_s, events_s[order], totals)) / (
            to_s - since_s
        )

    cached = np.where(records["cached_tokens"] < 0, records["reusable_tokens"].clip(0), records["cached_tokens"])
    crowds.append((ones * (records["prompt_tokens"] - cached), starts_s + stay_s / 12, 0.0))
    own = [np.log1p(due.uncached_tokens[rows].clip(0)), np.log1p(due["output_tokens"][rows]), np.ones(len(rows))]
    logs, table = (
        np.log(values_s[rows]),
        np.array([*(np.log1p(each / each.mean().clip(1e-9)) for each in starmap(mean_of, crowds)), *own]).T,
    )
    # Each part is foretold from the others, so that a chance likeness to the arrivals explains nothing.
    parts = np.arange(len(logs)) * _FOLDS // len(logs)
    fits = np.array([np.linalg.lstsq(table[parts != part], logs[parts != part], 1e-9)[0] for part in range(_FOLDS)])
    return logs - (table * fits[parts]).sum(axis=1)
