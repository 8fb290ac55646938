"""What a workload file holds, in figures: how fast, how bursty and how long its requests are."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.files.workload_files import WorkloadFile
from benchmarks.records import Floats
from benchmarks.workloads.data import PREFIX_BLOCK_TOKENS, PromptSet, Trace

_RATE_POINTS = 300
_LENGTH_BINS = 40
_FIGURES = (
    "duration_s",
    "prompt_tokens",
    "output_tokens",
    "rate_rps",
    "peak_rate_rps",
    "burstiness_cv",
    "longest_gap_s",
    "prompt_lengths",
    "output_lengths",
    "prompt_chars",
    "prefix_reuse",
)


def describe(file: WorkloadFile) -> dict[str, Any]:
    data = file.data
    return {
        "kind": "trace" if isinstance(data, Trace) else "prompts",
        "format": file.format,
        "requests": len(data),
        "skipped": sum(skip["count"] for skip in file.skipped),
        **dict.fromkeys(_FIGURES),
        "skipped_reasons": file.skipped,
        "notes": file.notes,
        **(_trace_figures(data) if isinstance(data, Trace) else _prompt_figures(data)),
    }


def _trace_figures(trace: Trace) -> dict[str, Any]:
    starts_s = np.frombuffer(trace.start_s, "<f8")
    prompts, outputs = np.frombuffer(trace.prompt_tokens, "<i4"), np.frombuffer(trace.output_tokens, "<i4")
    duration_s, gaps_s = float(starts_s[-1]), np.diff(starts_s)
    return {
        "duration_s": duration_s,
        "prompt_tokens": int(prompts.sum(dtype=np.int64)),
        "output_tokens": int(outputs.sum(dtype=np.int64)),
        "rate_rps": len(gaps_s) / duration_s if duration_s else None,  # As a report's offered rate: N - 1 gaps.
        "peak_rate_rps": int(np.unique(np.floor(starts_s), return_counts=True)[1].max()),
        "burstiness_cv": float(gaps_s.std() / gaps_s.mean()) if duration_s and len(gaps_s) > 1 else None,
        "longest_gap_s": round(float(gaps_s.max()), 9) if len(gaps_s) else None,
        "prompt_lengths": _spread(prompts),
        "output_lengths": _spread(outputs),
        "prefix_reuse": _prefix_reuse(trace, prompts),
        "charts": {
            "rate": _rate_chart(starts_s),
            "prompt_lengths": _histogram(prompts),
            "output_lengths": _histogram(outputs),
        },
    }


def _prompt_figures(data: PromptSet) -> dict[str, Any]:
    outputs = np.array([prompt.output_tokens for prompt in data.prompts if prompt.output_tokens], np.int64)
    chars = np.array([sum(len(message["content"]) for message in prompt.messages) for prompt in data.prompts])
    return {
        "output_tokens": int(outputs.sum()) if len(outputs) == len(data) else None,
        "output_lengths": _spread(outputs),
        "prompt_chars": _spread(chars),
        "charts": {"rate": None, "prompt_lengths": None, "output_lengths": _histogram(outputs)},
    }


def _spread(lengths: NDArray[Any]) -> dict[str, int] | None:
    """Each figure is a length that occurs."""
    if not len(lengths):
        return None
    values = np.percentile(lengths, [50, 95, 99, 100], method="inverted_cdf")
    return {name: int(value) for name, value in zip(("p50", "p95", "p99", "max"), values, strict=True)}


def _prefix_reuse(trace: Trace, prompts: NDArray[Any]) -> float | None:
    """The share of prompt tokens in blocks that came before: the hit rate of a cache that never evicts."""
    if not trace.block_ids:
        return None
    ids, ends = np.frombuffer(trace.block_ids, "<i8"), np.frombuffer(trace.block_ends, "<i8")
    firsts = np.unique(ids, return_index=True)[1]
    sizes, owners = np.diff(ends, prepend=0), np.searchsorted(ends, firsts, side="right")
    tokens_before = (firsts - (ends - sizes)[owners]) * PREFIX_BLOCK_TOKENS
    fresh_tokens = np.clip(prompts[owners] - tokens_before, 0, PREFIX_BLOCK_TOKENS).sum()
    tokens_in_blocks = np.minimum(prompts, sizes * PREFIX_BLOCK_TOKENS).sum()
    return float((tokens_in_blocks - fresh_tokens) / prompts.sum(dtype=np.int64))


def _rate_chart(starts_s: Floats) -> dict[str, list[float]] | None:
    if not (duration_s := float(starts_s[-1])):
        return None
    # Equal steps that end with the trace, so that the last one is not a false dip.
    counts, edges_s = np.histogram(starts_s, min(_RATE_POINTS, max(1, int(duration_s))), (0, duration_s))
    return {"time_s": np.round(edges_s[:-1], 3).tolist(), "rps": (counts / edges_s[1]).tolist()}


def _histogram(lengths: NDArray[Any]) -> dict[str, list[int]] | None:
    if not len(lengths):
        return None
    shortest = int(lengths.min())
    width = math.ceil((int(lengths.max()) - shortest + 1) / _LENGTH_BINS)
    counts = np.bincount((lengths - shortest) // width)
    return {"edges": [shortest + width * index for index in range(len(counts) + 1)], "counts": counts.tolist()}
