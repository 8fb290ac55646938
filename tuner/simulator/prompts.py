"""A user's own prompts, as a trace of the lengths that a server found them to have."""

import numpy as np

from benchmarks.records import Records
from benchmarks.workloads.data import Trace


def measured_trace(records: Records) -> tuple[Trace, int]:
    """Of the requests that succeeded, or the sessions that completed; and the tokens that prompts begin with alike."""
    rows = np.flatnonzero(records.ok & (records["prompt_tokens"] > 0) & (records["output_tokens"] > 0))
    rows = rows[np.lexsort((records["turn"][rows], records["session"][rows]))]
    _, sessions, sizes = np.unique(records["session"][rows], return_inverse=True, return_counts=True)
    played = records.where(rows[sizes[sessions] >= records["turns"][rows]])
    is_later = played["turn"] > 1
    kept = np.where(is_later, np.clip(played["reusable_tokens"], 0, played["prompt_tokens"] - 1), 0)
    turns = {
        "turn": played["turn"].tobytes(),
        "think_s": (np.maximum(played["due_s"] - np.roll(played["ended_s"], 1), 0) * is_later).astype("<f4").tobytes(),
        "continues": ((played["turn"] - 1) * (kept > 0)).astype("<u2").tobytes(),
        "kept_tokens": kept.astype("<i4").tobytes(),
    }
    trace = Trace(
        start_s=bytes(8 * len(played)),
        prompt_tokens=played["prompt_tokens"].tobytes(),
        output_tokens=played["output_tokens"].tobytes(),
        **turns if played["turn"].any() else {},
    )
    return trace, round(np.maximum(played["cached_tokens"][~is_later], 0).mean()) if len(played) else 0
