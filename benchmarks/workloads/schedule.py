"""Which requests a load sends, and when. The same seed gives the same schedule, however the server answers."""

from collections.abc import Iterator
from itertools import accumulate, count
from operator import add
from random import Random
from typing import NamedTuple

from benchmarks.workloads.data import PromptSet, Trace
from benchmarks.workloads.spec import Load, Workload

FAILURE_PAUSE_S = 0.05  # Without it, a closed loop's user would spin against a server that refuses at once.


class Shape(NamedTuple):
    prompt_tokens: int  # 0 for the user's own prompts, whose length only the server knows.
    output_tokens: int
    cohort: str = ""
    row: int = 0  # In a trace. In a set of prompts it counts on past the end, pass after pass.
    turn: int = 0  # From 1 in a session, where `prompt_tokens` includes the history.
    think_s: float = 0.0  # From the end of the reply before it.
    continues: int = 0  # The earlier turn whose prompt and reply its own prompt begins with...
    kept_tokens: int = 0  # ...and how many of their tokens it keeps.
    later: tuple["Shape", ...] = ()  # A session's first turn carries the others.


def shapes(workload: Workload, seed: int) -> Iterator[Shape]:
    """Endless requests, for a load that brings its own timing."""
    rng = Random(f"lengths {seed}")
    data, outputs = workload.data, workload.output_lengths.drawn(rng)
    if isinstance(data, Trace):
        while True:
            yield _trace_shape(data, rng.randrange(len(data)))
    elif isinstance(data, PromptSet):
        order = list(range(len(data)))
        for first_row in count(0, len(data)):
            rng.shuffle(order)  # A sorted file would otherwise make the load drift.
            for index in order:
                prompt = data.prompts[index]
                yield Shape(0, prompt.output_tokens or next(outputs), prompt.cohort, first_row + index)
    else:
        yield from map(Shape, workload.prompt_lengths.drawn(rng), outputs)


def open_schedule(workload: Workload, load: Load) -> Iterator[tuple[float, Shape]]:
    """Due times and requests of an open load, warm-up and cool-down included."""
    if load.rate_rps is not None:
        endless: Iterator[tuple[float, Shape]] = zip(
            _due_times_s(load, load.rate_rps), shapes(workload, load.seed), strict=False
        )
    else:
        assert isinstance(workload.data, Trace)
        endless = _replay(workload.data, load)
    measured, last_sent_s = 0, load.last_sent_s
    for due_s, shape in endless:
        if due_s >= last_sent_s or measured == load.requests:
            return
        measured += due_s >= load.warmup_s
        yield due_s, shape


def clipped(shape: Shape, context_tokens: int) -> Shape:
    """The prompt gives way, and the output only beyond half of the context."""
    if shape.prompt_tokens + shape.output_tokens <= context_tokens:
        return shape
    output_tokens = min(shape.output_tokens, max(context_tokens // 2, context_tokens - shape.prompt_tokens))
    return shape._replace(prompt_tokens=context_tokens - output_tokens, output_tokens=output_tokens)


def longest_request_tokens(workload: Workload, load: Load) -> int:
    """Prompt and output together, for lengths that are drawn or replayed."""
    trace = workload.data
    if not isinstance(trace, Trace):
        return workload.prompt_lengths.longest + workload.output_lengths.longest
    rows = load.trace_rows(trace) if load.replays_trace else range(len(trace))
    return max(map(add, trace.prompts[rows.start : rows.stop], trace.outputs[rows.start : rows.stop]), default=0)


def stagger_span_s(load: Load) -> float:
    """The longest that users' first requests are spread over. Users who start together stay in step for good."""
    if load.warmup_s:
        return 0.8 * load.warmup_s
    return min(1.0, load.duration_s / 20) if load.duration_s else 0.25


def _due_times_s(load: Load, rate_rps: float) -> Iterator[float]:
    if load.arrivals == "constant":
        return (number / rate_rps for number in count())
    rng = Random(f"arrivals {load.seed}")
    shape = load.burstiness if load.arrivals == "gamma" else 1.0
    return accumulate(rng.gammavariate(shape, 1 / (shape * rate_rps)) for _ in count())


def _replay(trace: Trace, load: Load) -> Iterator[tuple[float, Shape]]:
    starts_s, rows = trace.starts_s, load.trace_rows(trace)
    for row in rows:
        yield (starts_s[row] - starts_s[rows[0]]) / load.speed, _trace_shape(trace, row)


def _trace_shape(trace: Trace, row: int) -> Shape:
    return Shape(trace.prompts[row], trace.outputs[row], trace.cohort_of(row), row)
