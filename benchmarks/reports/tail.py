"""The tail: its shape, which requests are in it, and in which stage they lose their time."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.records import Floats, Mask, Records
from benchmarks.reports.objectives import good_requests, hides_goodput, latency_sample
from benchmarks.slo import METRIC_LABELS, POOLED, Slo
from benchmarks.stats.quantiles import Sample, percentiles
from benchmarks.units import format_ms

STAGE_LABELS = {"unsent": "waiting to be sent", "queue": "the queue", "prefill": "prefill", "decode": "decode"}

_STAGES_OF = {"ttft": ["unsent", "queue", "prefill"], "tpot": ["decode"], "max_itl": ["decode"]}
_FEWEST_IN_TAIL = 3
_FEWEST_REQUESTS = 10
_LENGTH_BANDS = 4
_MAX_COHORTS = 20
_FLAT_TAIL = 1.15
_MARKEDLY_LONGER = 1.5
_POINTS_PER_NINE = 30
_SLOWEST = 10
_PLENTY = 20_000  # Of more requests than this, an even sample is taken.


def explain_tail(due: Records, slo: Slo, server_metrics: dict[str, Any] | None) -> dict[str, Any] | None:
    if due.ok.sum() < _FEWEST_REQUESTS:
        return None
    metric = _tightest_metric(due, slo)
    slowest, typical = _slowest_and_typical(due, metric)
    prefill = _PrefillEstimate(due, (server_metrics or {}).get("prefill_mean_ms"))
    explanation: dict[str, Any] = {
        "metric": metric,
        "prefill_basis": prefill.basis,
        "slowest": _profile(slowest, metric, prefill),
        "typical": _profile(typical, metric, prefill),
    }
    groups = {} if hides_goodput(due, slo) else _groups(due, good_requests(due, slo))
    return explanation | _cause(explanation) | {"groups": groups}


def percentile_curves(due: Records) -> dict[str, dict[str, list[float]]]:
    return {metric: curve for metric in METRIC_LABELS if (curve := _curve(latency_sample(due, metric)))}


def _curve(sample: Sample | None) -> dict[str, list[float]] | None:
    """Latency against "nines" (1 is p90, 2 is p99), which gives the tail as much room as the bulk."""
    if not sample or not (reach := math.log10(sample.count)):
        return None
    nines = np.linspace(0, reach, math.ceil(reach * _POINTS_PER_NINE) + 1)
    values_ms = sample.percentiles(100 - 100 * 10**-nines) * 1000
    return {"nines": nines.round(4).tolist(), "ms": values_ms.round(2).tolist()}


def slowest_requests(due: Records) -> list[dict[str, Any]]:
    """By the time from due to ended, so that timeouts are among them."""
    waited_s = np.nan_to_num(due["ended_s"] - due["due_s"])
    least_s = np.partition(waited_s, -_SLOWEST)[-_SLOWEST] if len(due) > _SLOWEST else -np.inf
    candidates = np.flatnonzero(waited_s >= least_s)
    slowest = candidates[np.argsort(-waited_s[candidates], kind="stable")[:_SLOWEST]]
    return [
        {
            "due_s": float(row["due_s"]),
            "ttft_ms": None if math.isnan(row["ttft_s"]) else float(row["ttft_s"]) * 1000,
            "max_itl_ms": None if math.isnan(row["max_itl_s"]) else float(row["max_itl_s"]) * 1000,
            "ended_ms": float(waited_s[index]) * 1000,
            "prompt_tokens": int(row["prompt_tokens"]) or None,
            "output_tokens": int(row["output_tokens"]),
            "status": due.labels[row["status"]] or "ok",
        }
        for index, row in zip(slowest, due.rows[slowest], strict=True)
    ]


class _PrefillEstimate:
    """A client sees only the sum of queue and prefill, so the split is an estimate."""

    def __init__(self, due: Records, server_mean_ms: float | None) -> None:
        self.basis = "fastest"  # The fastest requests of each length, taken to have met no queue.
        if not (streamed := _streamed(due)).any():
            return
        rows = np.flatnonzero(streamed)
        some = due.where(rows[:: 1 + len(rows) // _PLENTY])
        tokens, to_first_s = some.uncached_tokens, some["ttft_s"] - _unsent_s(some)
        outsized = tokens > _MARKEDLY_LONGER * percentiles(tokens, 95)  # Too few to fill a band, yet often the tail.
        bands = [inside for inside in [*(band & ~outsized for band in _bands(tokens, 8)), outsized] if inside.any()]
        self._tokens = [float(tokens[inside].mean()) for inside in bands]
        self._seconds = np.array([percentiles(to_first_s[inside], 5) for inside in bands])
        if server_mean_ms is not None and (fastest_mean_s := self.seconds(tokens).mean()) > 0:
            self._seconds *= server_mean_ms / 1000 / fastest_mean_s
            self.basis = "server"

    def seconds(self, prompt_tokens: Floats) -> Floats:
        return np.interp(prompt_tokens, self._tokens, self._seconds)


def _slowest_and_typical(due: Records, metric: str) -> tuple[Records, Records]:
    values_s = due.latency_s(metric)
    count = np.count_nonzero(~np.isnan(values_s))  # The others sort last.
    low, high, slow = 2 * count // 5, 3 * count // 5, max(_FEWEST_IN_TAIL, math.ceil(count / 100))
    rows = np.argpartition(values_s, [low, high, count - slow, count - 1])[:count]
    return due.where(rows[-slow:]), due.where(rows[low : high + 1 : 1 + (high - low) // _PLENTY])


def _tightest_metric(due: Records, slo: Slo) -> str:
    """One that each request has: those with the longest gaps stand for the tail of ITL."""
    strains = [(0.0, "e2e")]
    for each in slo:
        metric, sample = "max_itl" if each.metric == POOLED else each.metric, latency_sample(due, each.metric)
        if sample and np.isfinite(due.latency_s(metric)).sum() >= _FEWEST_REQUESTS:
            strains.append((sample.percentile(each.percentile / 100) / each.limit_s, metric))
    return max(strains)[1]


def _unsent_s(records: Records) -> Floats:
    return np.nan_to_num(records["sent_s"] - records["due_s"])


def _streamed(records: Records) -> Mask:
    """Only such a reply shows when its first token was made."""
    return records.ok & ~np.isnan(records["ttft_s"]) & ~records.unmeasured("tpot")


def _profile(records: Records, metric: str, prefill: _PrefillEstimate) -> dict[str, Any]:
    streamed = records.where(np.flatnonzero(_streamed(records)))
    return {
        "count": len(records),
        "mean_ms": float(records.latency_s(metric).mean()) * 1000,
        "stages_ms": _stages_ms(streamed, prefill) if 2 * len(streamed) > len(records) else dict.fromkeys(STAGE_LABELS),
        "prompt_tokens": float(records["prompt_tokens"].mean()),
        "output_tokens": float(records["output_tokens"].mean()),
    }


def _stages_ms(records: Records, prefill: _PrefillEstimate) -> dict[str, float]:
    unsent_s = _unsent_s(records)
    prefill_s = np.minimum(prefill.seconds(records.uncached_tokens), records["ttft_s"] - unsent_s)
    stages_s = {
        "unsent": unsent_s,
        "queue": records["ttft_s"] - unsent_s - prefill_s,
        "prefill": prefill_s,
        "decode": records["e2e_s"] - records["ttft_s"],
    }
    return {stage: float(seconds.mean()) * 1000 for stage, seconds in stages_s.items()}


def _cause(explanation: dict[str, Any]) -> dict[str, str | None]:
    metric, slowest, typical = explanation["metric"], explanation["slowest"], explanation["typical"]
    stages = _STAGES_OF.get(metric, list(STAGE_LABELS))
    sentence = (
        f"The slowest {slowest['count']:,} requests average {format_ms(slowest['mean_ms'])} {METRIC_LABELS[metric]}, "
        f"and typical ones {format_ms(typical['mean_ms'])}."
    )

    def spent_ms(group: dict[str, Any], stage: str) -> float:
        return float(group["stages_ms"][stage] / (group["output_tokens"] if metric == "e2e_per_token" else 1))

    if None in (slowest["stages_ms"]["decode"], typical["stages_ms"]["decode"]):
        stage = None
        sentence += " Too few of their replies were streamed to tell in which stage the time goes."
    elif metric == "max_itl":  # Every gap lies in decode, whatever its cause. The report's stalls give that.
        stage = "decode"
    elif slowest["mean_ms"] < _FLAT_TAIL * typical["mean_ms"]:
        stage = max(stages, key=lambda each: spent_ms(slowest, each))
        sentence += f" There is hardly a tail; the largest part of their time goes to {STAGE_LABELS[stage]}."
    else:
        stage = max(stages, key=lambda each: spent_ms(slowest, each) - spent_ms(typical, each))
        sentence += f" The largest part of the difference is {STAGE_LABELS[stage]}."
    for column, noun in (("prompt_tokens", "prompts"), ("output_tokens", "replies")):
        if typical[column] and slowest[column] >= _MARKEDLY_LONGER * typical[column]:
            sentence += f" Their {noun} are longer: {slowest[column]:,.0f} tokens against {typical[column]:,.0f}."
    return {"stage": stage, "summary": sentence}


def _groups(due: Records, good: Mask) -> dict[str, list[dict[str, Any]]]:
    """A failed request has no lengths of its own, so it is grouped by those that it asked for."""
    members: dict[str, list[tuple[str, Mask]]] = {}
    for name in ("prompt_tokens", "output_tokens"):
        tokens = np.where(due.ok, due[name], due[f"asked_{name}"])
        bands = _bands(tokens, _LENGTH_BANDS)
        members[name] = [(f"{tokens[inside].min():,} to {tokens[inside].max():,}", inside) for inside in bands]
    sizes = np.bincount(due["cohort"])
    largest = np.argsort(-sizes)[: min(_MAX_COHORTS, np.count_nonzero(sizes))]
    members["cohort"] = [(due.labels[cohort] or "(none)", due["cohort"] == cohort) for cohort in largest]
    return {
        name: [_group(label, np.flatnonzero(inside), good, due) for label, inside in groups]
        for name, groups in members.items()
        if len(groups) > 1
    }


def _bands(tokens: Floats, most: int) -> list[Mask]:
    """Masks of about equal size. Equal lengths stay together."""
    edges = np.unique(np.sort(tokens)[(len(tokens) - 1) * np.arange(1, most) // most])
    band = np.searchsorted(edges, tokens)
    return [band == each for each in np.flatnonzero(np.bincount(band))]


def _group(label: str, rows: NDArray[np.intp], good: Mask, due: Records) -> dict[str, Any]:
    group: dict[str, Any] = {"label": label, "count": len(rows), "attainment": float(good[rows].mean())}
    for metric in ("ttft", "e2e"):
        values_ms = due[f"{metric}_s"][rows[due.ok[rows]]] * 1000
        values_ms = values_ms[~np.isnan(values_ms)]
        p50, p99 = percentiles(values_ms, [50, 99]).tolist() if len(values_ms) else (None, None)
        group[f"{metric}_ms"] = {"p50": p50, "p99": p99}
    return group
