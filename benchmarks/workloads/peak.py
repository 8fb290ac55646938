"""The busiest stretch of a trace, for jobs that cannot play it all. Its first minutes may be a Sunday night."""

import math

import numpy as np
from msgspec.structs import replace

from benchmarks.workloads.data import Trace
from benchmarks.workloads.spec import Load


def plays_longer_than(load: Load, trace: Trace, limit_s: float) -> bool:
    """False for a replay that was given an end of its own."""
    load.check_ranges()
    has_end = (load.duration_s, load.requests, load.trace_to_s) != (None, None, None)
    if has_end or not load.replays_trace or not load.trace_rows(trace):
        return False
    return 0 < limit_s < load.replay_span_s(trace)


def at_its_busiest(load: Load, trace: Trace, length_s: float) -> Load:
    """The replay, cut to the `length_s` of play that holds the most requests, and the warm-up before that."""
    rows, span_s = load.trace_rows(trace), length_s * load.speed
    starts_s = np.frombuffer(trace.start_s, "<f8")[rows.start : rows.stop]
    counts = np.searchsorted(starts_s, starts_s + span_s) - np.arange(len(starts_s))
    first_s = float(starts_s[counts.argmax()])
    from_s = max(math.floor(first_s - load.warmup_s * load.speed), load.trace_from_s)
    rest = replace(load, trace_from_s=float(from_s))
    return replace(rest, trace_to_s=float(math.ceil(max(first_s, _warm_at_s(rest, trace)) + span_s)))


def count_after_warmup(load: Load, trace: Trace) -> int:
    return len(replace(load, trace_from_s=_warm_at_s(load, trace)).trace_rows(trace))


def _warm_at_s(load: Load, trace: Trace) -> float:
    """A replay begins with its first request, so after a silence the warm-up takes the start of the stretch."""
    return trace.starts_s[load.trace_rows(trace)[0]] + load.warmup_s * load.speed
