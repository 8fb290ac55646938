"""Stalls within replies, and their cause where the records show one. See docs/reference/measurements.md."""

from collections import Counter
from typing import Any

import numpy as np

from benchmarks.records import Records
from benchmarks.reports.conditions import Window
from benchmarks.reports.objectives import latency_sample
from benchmarks.reports.server_state import Samples, preempted_between
from benchmarks.slo import GAP_METRICS, POOLED, Slo
from benchmarks.stats.gaps import streams_at
from benchmarks.stats.quantiles import Sample
from benchmarks.units import format_ms

_LEAST_STALL_S = 0.05
_MOST_EXAMINED = 200
_FEWEST_PREFILLS = 20  # To show a rule.
_LEAST_STALLED_SHARE = 0.2  # Of the streams beside a prefill. Behind a balancer, only its own replica's stall.
_FINDINGS = {
    "prefill": "went to the prefill of other requests. Lower max_num_batched_tokens to shorten such stalls.",
    "preemption": "went to preemption: a reply stood still while others went on, because the KV cache was full. "
    "Lower max_num_seqs or the load, or give the cache more memory.",
    "pause": "went to pauses that stopped many replies at once, which no prefill of this run accounts for. "
    "Look for other traffic, or for pauses in the server or a proxy.",
    "client": "was the load generator's own delay. Give it more cores, or a machine of its own.",
    "unknown": "has no cause that this run shows. Look in the logs of the server and of any proxy.",
}


def explain_stalls(records: Records, window: Window, slo: Slo, samples: Samples) -> dict[str, Any] | None:
    """Of each reply's longest gap. `records` include the warm-up, whose requests can stall the window's."""
    due, first_due = window.due, window.first_row
    if not ((gaps := latency_sample(due, POOLED)) and (longest := latency_sample(due, "max_itl"))):
        return None
    usual_s = gaps.percentile(0.5)
    limits_s = (max(each.limit_s, 1.5 * usual_s) for each in slo if each.metric in GAP_METRICS)
    over_s = min([max(3 * usual_s, _LEAST_STALL_S), *limits_s])
    stalled = np.flatnonzero(due.latency_s("max_itl") > over_s)
    found: dict[str, Any] = {"over_ms": over_s * 1000, "count": len(stalled), "share": len(stalled) / longest.count}
    over = f"stalled for over {format_ms(over_s * 1000)}"
    if not len(stalled):
        return found | {"causes": {}, "cause": None, "summary": f"No reply {over}."}
    scene, rows = _Scene(records, first_due, gaps, samples), stalled[:: 1 + len(stalled) // _MOST_EXAMINED] + first_due
    lost_s = Counter[str]()
    for row in rows:
        lost_s[scene.cause(row)] += records["max_itl_s"][row].item()
    causes = {cause: seconds / lost_s.total() for cause, seconds in lost_s.most_common()}
    summary = f"{len(stalled):,} of {longest.count:,} replies {over}, the longest for {format_ms(longest.max * 1000)}; "
    summary += f"the usual gap is {format_ms(usual_s * 1000)}."
    for cause in [cause for cause, share in causes.items() if share >= 0.2]:
        summary += f" About {causes[cause]:.0%} of the stalled time {_FINDINGS[cause]}"
    return found | {"causes": causes, "cause": max(causes, key=causes.__getitem__), "summary": summary}


class _Scene:
    """What else went on during a stall."""

    def __init__(self, records: Records, first_due: int, gaps: Sample, samples: Samples) -> None:
        self._records, self._gaps, self._samples = records, gaps, samples
        self._step_s = max(gaps.percentile(0.5), 0.002)
        self._due_s = np.ascontiguousarray(records["due_s"])
        self._longest_stay_s = np.nanmax(records["ended_s"] - self._due_s)
        # For each step that gave first tokens: the prompt tokens that it completed, and the streams beside it.
        first_s = (self._due_s + records["ttft_s"])[first_due:]
        began = ~np.isnan(first_s)
        steps, step = np.unique(first_s[began] // self._step_s, return_inverse=True)
        self._tokens = np.bincount(step, records.uncached_tokens[first_due:][began])
        self._long_tokens = np.sort(self._tokens)[-_FEWEST_PREFILLS:][0]
        self._streams = streams_at(steps * self._step_s, first_s[began], records["ended_s"][first_due:][began])

    def cause(self, row: int) -> str:
        own = self._records.rows[row]
        gap_s, end_s, slack_s = own["max_itl_s"], own["due_s"] + own["stall_ended_s"], self._step_s / 2
        if np.isnan(start_s := end_s - gap_s) or own["gap_lag_s"] > gap_s / 2:
            return "unknown" if np.isnan(start_s) else "client"
        near = self._records.where(slice(*np.searchsorted(self._due_s, [start_s - self._longest_stay_s, end_s])))
        first_s, longest_s = near["due_s"] + near["ttft_s"], near["max_itl_s"]
        beside = (first_s <= start_s + slack_s) & (near["ended_s"] >= start_s + gap_s / 2)
        same = (abs(near["due_s"] + near["stall_ended_s"] - end_s) < slack_s) & (abs(longest_s - gap_s) < slack_s)
        is_shared, was_preempting = same.sum() > 1, preempted_between(self._samples, start_s, end_s)
        if not is_shared and (beside & (longest_s < gap_s / 2)).any():
            return "preemption" if was_preempting else "unknown"
        waiting = (near["sent_s"] <= start_s + slack_s) & (first_s >= end_s - slack_s)
        next_s = first_s.min(where=waiting, initial=np.inf) + slack_s
        if self._accounts_for(gap_s, near.uncached_tokens[waiting & (first_s <= next_s)].sum()):
            return "prefill"
        # The step may also have held parts of the next prompts, or the cache of a preempted reply.
        may_be_prefill = self._accounts_for(gap_s, near.uncached_tokens[waiting & (first_s <= next_s + gap_s)].sum())
        # Where every reply has a freeze of its own, a few end together by chance.
        is_shared &= same.sum() >= _LEAST_STALLED_SHARE * (beside & (longest_s < gap_s + slack_s)).sum()
        return "pause" if is_shared and not (may_be_prefill or was_preempting) else "unknown"

    def _accounts_for(self, gap_s: float, tokens: int) -> bool:
        """Under load some prompt is always waiting, so prompts at least as long must stall streams as a rule."""
        fewest = min(tokens, self._long_tokens)
        exposed = self._streams[self._tokens >= fewest].sum()
        return bool(tokens and self._gaps.misses(0.7 * gap_s * fewest / tokens) >= _LEAST_STALLED_SHARE * exposed)
