"""What a workload file holds, in figures: how fast, how bursty and how long its requests are."""

import math
from bisect import bisect_left
from itertools import chain, compress, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.files.workload_files import WorkloadFile
from benchmarks.records import Floats
from benchmarks.workloads.data import Prompt, PromptSet, Trace

_RATE_POINTS = 300
_LENGTH_BINS = 40
_FIGURES = """duration_s prompt_tokens output_tokens rate_rps peak_rate_rps burstiness_cv longest_gap_s prompt_lengths
output_lengths prompt_chars prefix_reuse prefix_reuse_by_turn"""


def describe(file: WorkloadFile) -> dict[str, Any]:
    data = file.data
    return {
        "kind": "trace" if isinstance(data, Trace) else "prompts",
        "format": file.format,
        "requests": len(data),
        "skipped": sum(skip["count"] for skip in file.skipped),
        **dict.fromkeys(_FIGURES.split()),
        "skipped_reasons": file.skipped,
        "notes": file.notes,
        **(_trace_figures(data, file.arrivals_s) if isinstance(data, Trace) else _prompt_figures(data)),
    }


def _trace_figures(trace: Trace, arrivals_s: Floats | None) -> dict[str, Any]:
    prompts, outputs = np.frombuffer(trace.prompt_tokens, "<i4"), np.frombuffer(trace.output_tokens, "<i4")
    turns = np.frombuffer(trace.turn, "<u2")
    return {
        **({} if arrivals_s is None else _arrival_figures(arrivals_s)),
        **_session_figures(turns, np.frombuffer(trace.think_s, "<f4")[turns > 1]),
        "prompt_tokens": int(prompts.sum(dtype=np.int64)),
        "output_tokens": int(outputs.sum(dtype=np.int64)),
        "prompt_lengths": _spread(prompts),
        "output_lengths": _spread(outputs),
        "prefix_reuse": _prefix_reuse(trace, prompts),
        "charts": {
            "rate": None if arrivals_s is None else _rate_chart(arrivals_s),
            "prompt_lengths": _histogram(prompts),
            "output_lengths": _histogram(outputs),
        },
    }


def _arrival_figures(arrivals_s: Floats) -> dict[str, Any]:
    duration_s, gaps_s = float(arrivals_s[-1]), np.diff(arrivals_s)
    return {
        "duration_s": duration_s,
        "rate_rps": len(gaps_s) / duration_s if duration_s else None,  # As a report's offered rate: N - 1 gaps.
        "peak_rate_rps": int(np.unique(np.floor(arrivals_s), return_counts=True)[1].max()),
        "burstiness_cv": float(gaps_s.std() / gaps_s.mean()) if duration_s and len(gaps_s) > 1 else None,
        "longest_gap_s": round(float(gaps_s.max()), 9) if len(gaps_s) else None,
    }


def _session_figures(turns: NDArray[Any], think_s: NDArray[Any]) -> dict[str, Any]:
    counts = np.diff(np.flatnonzero(turns == 1), append=len(turns))
    return {"sessions": len(counts) or None, "turns": _spread(counts), "think_time_s": _spread(think_s)}


def _prompt_figures(data: PromptSet) -> dict[str, Any]:
    prompts = data.prompts
    outputs = np.array([prompt.output_tokens for prompt in prompts if prompt.output_tokens], np.int64)
    think_s = np.array([prompt.think_s for prompt in prompts if prompt.think_s is not None])
    figures = _session_figures(np.array([prompt.turn for prompt in prompts]), think_s)
    if data.can_play_turns and not data.has_sessions:  # What --turns would play.
        split = [prompt.by_turn() for prompt in prompts]
        figures["turns"] = _spread(np.array(list(map(len, split))))
        figures["prefix_reuse_by_turn"] = _chars_and_reuse(list(chain.from_iterable(split)))[1]
    chars, reuse = _chars_and_reuse(prompts)
    return figures | {
        "output_tokens": int(outputs.sum()) if len(outputs) == len(prompts) else None,
        "output_lengths": _spread(outputs),
        "prompt_chars": _spread(np.array(chars)),
        "prefix_reuse": reuse,
        "charts": {"rate": None, "prompt_lengths": None, "output_lengths": _histogram(outputs)},
    }


def _chars_and_reuse(prompts: list[Prompt]) -> tuple[list[int], float | None]:
    """Of each request with its history, where a recorded reply stands for the server's."""
    texts = [str(prompt.fields.get("tools", "")) * (not prompt.continues) + prompt.text for prompt in prompts]
    chars, reused = [0], sum(map(_common_chars, pairwise(sorted(compress(texts, (not p.continues for p in prompts))))))
    for prompt, text in zip(prompts, texts, strict=True):
        reply = [each for each in prompt.messages[: prompt.continues] if each["role"] == "assistant"]
        reused += (history := chars[-1] * prompt.continues) + len(Prompt(messages=reply).text)
        chars.append(history + len(text))
    return chars[1:], reused / sum(chars) if any(chars) and not any(each.has_media for each in prompts) else None


def _common_chars(texts: tuple[str, str]) -> int:
    return bisect_left(range(1, len(texts[0]) + 1), True, key=lambda count: not texts[1].startswith(texts[0][:count]))


def _spread(lengths: NDArray[Any]) -> dict[str, float] | None:
    """Each figure is a length that occurs."""
    if not len(lengths):
        return None
    values = np.percentile(lengths, [50, 95, 99, 100], method="inverted_cdf")
    return {name: round(value, 3) for name, value in zip(("p50", "p95", "p99", "max"), values.tolist(), strict=True)}


def _prefix_reuse(trace: Trace, prompts: NDArray[Any]) -> float | None:
    """The share of prompt tokens in blocks or turns that came before: the hit rate of a cache that never evicts."""
    kept_share = float(np.frombuffer(trace.kept_tokens, "<i4").sum(dtype=np.int64) / prompts.sum(dtype=np.int64))
    if not trace.block_ids:
        return kept_share if trace.turn and max(trace.turns) > 1 else None
    ids, ends = np.frombuffer(trace.block_ids, "<i8"), np.frombuffer(trace.block_ends, "<i8")
    firsts = np.unique(ids, return_index=True)[1]
    sizes, owners = np.diff(ends, prepend=0), np.searchsorted(ends, firsts, side="right")
    tokens_before = (firsts - (ends - sizes)[owners]) * trace.block_tokens
    fresh_tokens = np.clip(prompts[owners] - tokens_before, 0, trace.block_tokens).sum()
    tokens_in_blocks = np.minimum(prompts, sizes * trace.block_tokens).sum()
    return kept_share + float((tokens_in_blocks - fresh_tokens) / prompts.sum(dtype=np.int64))


def _rate_chart(starts_s: Floats) -> dict[str, list[float]] | None:
    if not (duration_s := float(starts_s[-1])):
        return None
    # Whole seconds, as for the busiest second. The last step takes in the remainder, so that it is not a false dip.
    step_s = math.ceil(duration_s / _RATE_POINTS)
    edges_s = np.append(np.arange(max(1, duration_s // step_s)) * step_s, duration_s)
    return {"time_s": edges_s[:-1].tolist(), "rps": (np.histogram(starts_s, edges_s)[0] / np.diff(edges_s)).tolist()}


def _histogram(lengths: NDArray[Any]) -> dict[str, list[int]] | None:
    if not len(lengths):
        return None
    shortest = int(lengths.min())
    width = math.ceil((int(lengths.max()) - shortest + 1) / _LENGTH_BINS)
    counts = np.bincount((lengths - shortest) // width)
    return {"edges": [shortest + width * index for index in range(len(counts) + 1)], "counts": counts.tolist()}
