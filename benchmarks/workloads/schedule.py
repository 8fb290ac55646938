"""Which requests a load sends, and when. The same seed gives the same schedule, however the server answers."""

import math
from array import array
from collections.abc import Iterator, Sequence
from itertools import accumulate, count, islice, pairwise, repeat, takewhile
from operator import add
from random import Random
from typing import NamedTuple

from benchmarks.record_layout import NOT_KNOWN
from benchmarks.workloads.data import Prompt, PromptSet, Trace
from benchmarks.workloads.lengths import parse_think_ms, parse_turns
from benchmarks.workloads.spec import Load, Workload

FAILURE_PAUSE_S = 0.05  # Without it, a closed loop's user would spin against a server that refuses at once.

SESSION_SHARE_OF_CONTEXT = 0.97  # A reply can take more tokens when it is read back than when it was generated.
_LEAST_BLOCK_TOKENS = 4  # Smaller ones are joined, since a word or two cannot tell them apart.
_REMEMBERED_BLOCKS = 2**19  # At least so many, and at most twice that: more than a server's cache holds.
_TYPICAL_TOKEN_S = 0.03
_SAMPLED_SESSIONS = 200
_LONGEST_USUAL_WARMUP_S = 300
STEADY_SHARE = 0.95  # Of all turns. Until sessions have had the time for so many, their load is still building up.


class Shape(NamedTuple):
    prompt_tokens: int  # 0 for the user's own prompts, whose length only the server knows.
    output_tokens: int
    cohort: str = ""
    row: int = 0  # In a trace. In a set of prompts it counts on past the end, pass after pass.
    turn: int = 0  # From 1 in a session, where `prompt_tokens` includes the history.
    think_s: float = 0.0  # From the end of the reply before it.
    continues: int = 0  # The earlier turn whose prompt and reply its own prompt begins with...
    kept_tokens: int = 0  # ...and how many of their tokens it keeps. Of the user's own prompts it keeps all.
    later: tuple["Shape", ...] = ()  # A session's first turn carries the others.
    blocks: Sequence[int] = ()  # Or else it begins with these. A key stands for all the text up to its block's end.
    block_tokens: float = 0.0  # The last block ends with the prompt.
    reusable_tokens: int = 0  # What a cache that forgets nothing would hold of its prompt.
    prompt: Prompt | None = None  # The user's own.

    @property
    def turns(self) -> tuple["Shape", ...]:
        """All of the session that it begins, or itself alone."""
        return (self, *self.later)


def shapes(workload: Workload, seed: int, speed: float = 1.0, first_pass: int = 0) -> Iterator[Shape]:
    """Endless requests or sessions, for a load that brings its own timing. No two passes over a file share a cache."""
    rng, data = Random(f"lengths {seed}"), workload.data
    if isinstance(data, PromptSet):
        sessions = _own_prompts(workload, data, rng, first_pass)
    elif data is None:
        if not (workload.turns or workload.shared_prefix_tokens):
            return map(Shape, workload.prompt_lengths.drawn(rng), workload.output_lengths.drawn(rng))
        sessions = _synthetic(workload, rng)
    elif data.has_sessions:
        reader, rows = _TraceReader(workload, data), _sessions_in(data.turns, range(len(data)))
        sessions = (reader.read(*each) for each in _in_passes(rows, rng, first_pass))
    elif data.block_ends:  # In order, since how long ago a block was used decides whether a cache still has it.
        reader, places = _TraceReader(workload, data), map(divmod, count(rng.randrange(len(data))), repeat(len(data)))
        sessions = (reader.read([row], first_pass + passes) for passes, row in places)
    else:
        return map(_TraceReader(workload, data).lengths, map(rng.randrange, repeat(len(data))))
    return _played(sessions, workload, seed, speed)


def open_schedule(workload: Workload, load: Load, first_pass: int = 0) -> Iterator[tuple[float, Shape]]:
    """Due times and requests of an open load, warm-up and cool-down included.

    Later turns count in `load.requests` too, so with sessions it is the `Agenda` that ends such a load.
    """
    if load.rate_rps is not None:
        endless: Iterator[tuple[float, Shape]] = zip(
            _due_times_s(load, load.rate_rps), shapes(workload, load.seed, load.speed, first_pass), strict=False
        )
    else:
        assert isinstance(workload.data, Trace)
        endless = _replay(workload, workload.data, load)
    measured, last_sent_s, most = 0, load.last_sent_s, None if workload.has_sessions else load.requests
    for due_s, shape in endless:
        if due_s >= last_sent_s or measured == most:
            return
        measured += due_s >= load.warmup_s
        yield due_s, shape


def clipped(shape: Shape, context_tokens: int) -> Shape:
    """The prompt gives way, and the output only beyond half of the context. A turn loses the end of its history."""
    if shape.continues:
        context_tokens = int(context_tokens * SESSION_SHARE_OF_CONTEXT)
    if shape.prompt_tokens + shape.output_tokens <= context_tokens:
        return shape
    output_tokens = min(shape.output_tokens, max(context_tokens // 2, context_tokens - shape.prompt_tokens))
    prompt_tokens = context_tokens - output_tokens
    shape = shape._replace(kept_tokens=max(shape.kept_tokens - (shape.prompt_tokens - prompt_tokens), 0))
    reusable_tokens = shape.kept_tokens if shape.continues else min(shape.reusable_tokens, prompt_tokens)
    return shape._replace(prompt_tokens=prompt_tokens, output_tokens=output_tokens, reusable_tokens=reusable_tokens)


def longest_request_tokens(workload: Workload, load: Load) -> int:
    """Prompt and output together, for lengths that are drawn or replayed."""
    trace, turns = workload.data, parse_turns(workload.turns).longest if workload.turns else 0
    if not isinstance(trace, Trace):
        first = workload.prompt_lengths.longest + workload.output_lengths.longest
        return first + max(turns - 1, 0) * (first - workload.shared_prefix_tokens)
    rows = load.trace_rows(trace) if load.replays_trace else range(len(trace))
    return round(_longest_in(trace, rows, turns) * _scale_factor(workload, trace))


def sampled_sessions(workload: Workload, speed: float = 1.0) -> list[tuple[Shape, ...]]:
    """The turns of some typical ones. Empty without sessions."""
    return [first.turns for first in islice(shapes(workload, 0, speed), _SAMPLED_SESSIONS * workload.has_sessions)]


def session_warmup_s(workload: Workload, speed: float = 1.0) -> float:
    """About how long sessions take to reach their steady load, at a GPU's usual speed. 0 without sessions."""
    ages_s = [0.0]
    for turns in sampled_sessions(workload, speed):
        waits_s = (before.output_tokens * _TYPICAL_TOKEN_S + turn.think_s for before, turn in pairwise(turns))
        ages_s += accumulate(waits_s, initial=0.0)
    return float(min(math.ceil(sorted(ages_s)[int(STEADY_SHARE * len(ages_s))]), _LONGEST_USUAL_WARMUP_S))


def stagger_span_s(load: Load) -> float:
    """The longest that users' first requests are spread over. Users who start together stay in step for good."""
    if load.warmup_s:
        return 0.8 * load.warmup_s
    return min(1.0, load.duration_s / 20) if load.duration_s else 0.25


def _due_times_s(load: Load, rate_rps: float) -> Iterator[float]:
    if load.arrivals == "constant":
        return (number / rate_rps for number in count())
    rng = Random(f"arrivals {load.seed}")
    shape = load.gap_shape
    return accumulate(rng.gammavariate(shape, 1 / (shape * rate_rps)) for _ in count())


def _replay(workload: Workload, trace: Trace, load: Load) -> Iterator[tuple[float, Shape]]:
    starts_s, rows, reader = trace.starts_s, load.trace_rows(trace), _TraceReader(workload, trace)
    if not (trace.has_sessions or trace.block_ends):
        requests: Iterator[Shape] = map(reader.lengths, rows)
    else:
        each = _sessions_in(trace.turns, rows) if trace.has_sessions else ([row] for row in rows)
        requests = _played(map(reader.read, each), workload, load.seed, load.speed)
    return (((starts_s[shape.row] - starts_s[rows[0]]) / load.speed, shape) for shape in requests)


def _played(sessions: Iterator[list[Shape]], workload: Workload, seed: int, speed: float) -> Iterator[Shape]:
    """Gives each session its think times, its number of turns and its reuse, and packs it into its first turn."""
    rng = Random(f"sessions {seed}")
    limits = parse_turns(workload.turns).drawn(rng) if workload.turns and workload.data else repeat(None)
    thinks_ms = parse_think_ms(workload.think_time).drawn(rng) if workload.think_time else None
    seen: set[int] = set()
    older: set[int] = set()
    for session, limit in zip(sessions, limits, strict=False):
        turns = []
        for shape in session[:limit]:
            if shape.blocks:
                hits = len(list(takewhile(lambda key: key in seen or key in older, shape.blocks)))  # noqa: B023
                seen.update(shape.blocks)
                shape = shape._replace(reusable_tokens=min(round(hits * shape.block_tokens), shape.prompt_tokens))
            if shape.turn > 1:
                shape = shape._replace(think_s=(next(thinks_ms) / 1000 if thinks_ms else shape.think_s) / speed)
            turns.append(shape)
        if len(seen) > _REMEMBERED_BLOCKS:
            older, seen = seen, set()
        yield turns[0]._replace(later=tuple(turns[1:])) if len(turns) > 1 else turns[0]


def _synthetic(workload: Workload, rng: Random) -> Iterator[list[Shape]]:
    """A prompt's length is that of the shared prefix and one message, so a later turn adds the difference."""
    prompts, outputs = workload.prompt_lengths.drawn(rng), workload.output_lengths.drawn(rng)
    shared, is_session = workload.shared_prefix_tokens, bool(workload.turns)
    for turns in parse_turns(workload.turns or "1").drawn(rng):
        prompt_tokens = next(prompts)
        block_tokens = min(shared, prompt_tokens - 1)
        blocks = (0,) if block_tokens else ()
        session = [Shape(prompt_tokens, next(outputs), turn=int(is_session), blocks=blocks, block_tokens=block_tokens)]
        for before in range(1, turns):
            kept = session[-1].prompt_tokens + session[-1].output_tokens
            shape = Shape(kept + max(next(prompts) - shared, 1), next(outputs), turn=before + 1)
            session.append(shape._replace(continues=before, kept_tokens=kept, reusable_tokens=kept))
        yield session


def _own_prompts(workload: Workload, data: PromptSet, rng: Random, first_pass: int) -> Iterator[list[Shape]]:
    outputs, has_sessions = workload.output_lengths.drawn(rng), workload.has_sessions
    splits = bool(workload.turns) and not data.has_sessions
    sessions = _sessions_in([each.turn for each in data.prompts], range(len(data)))
    for rows, passes in zip(sessions, repeat(0)) if workload.in_order else _in_passes(sessions, rng, first_pass):
        prompts = data.prompts[rows[0]].by_turn() if splits else data.prompts[rows.start : rows.stop]
        yield [
            Shape(
                0,
                prompt.output_tokens or next(outputs),
                prompt.cohort,
                row=passes * len(data) + rows[0 if splits else before],
                turn=before + has_sessions,
                think_s=prompt.think_s or 0.0 if before else 0.0,
                continues=before * prompt.continues,
                reusable_tokens=NOT_KNOWN,
                prompt=prompt,
            )
            for before, prompt in enumerate(prompts)
        ]


def _sessions_in(turns: Sequence[int], rows: range) -> list[range]:
    return [range(*ends) for ends in pairwise([*(row for row in rows if turns[row] <= 1), rows.stop])]


def _in_passes(sessions: list[range], rng: Random, first_pass: int) -> Iterator[tuple[range, int]]:
    for passes in count(first_pass):
        rng.shuffle(sessions)  # A sorted file would otherwise make the load drift.
        yield from zip(sessions, repeat(passes))


def _longest_in(trace: Trace, rows: range, turns: int = 0) -> int:
    if turns and trace.has_sessions:
        return max(trace.prompts[row] + trace.outputs[row] for row in rows if trace.turns[row] <= turns)
    return max(map(add, trace.prompts[rows.start : rows.stop], trace.outputs[rows.start : rows.stop]), default=0)


def _scale_factor(workload: Workload, trace: Trace) -> float:
    if not workload.scale_to_tokens:
        return 1.0
    return min(1.0, (workload.scale_to_tokens * SESSION_SHARE_OF_CONTEXT - 2) / _longest_in(trace, range(len(trace))))


class _TraceReader:
    def __init__(self, workload: Workload, trace: Trace) -> None:
        self._trace, self._factor = trace, _scale_factor(workload, trace)
        self._joined = math.ceil(_LEAST_BLOCK_TOKENS / (trace.block_tokens * self._factor))

    def lengths(self, row: int) -> Shape:
        trace, factor = self._trace, self._factor
        prompt_tokens, output_tokens = trace.prompts[row], trace.outputs[row]
        if factor < 1:  # A reply keeps two tokens, so that it still has a gap.
            prompt_tokens = max(round(prompt_tokens * factor), 1)
            output_tokens = max(round(output_tokens * factor), min(output_tokens, 2))
        return Shape(prompt_tokens, output_tokens, trace.cohort_of(row), row)

    def read(self, rows: Sequence[int], passes: int = 0) -> list[Shape]:
        """A session, or one request. Each pass over the trace has blocks of its own."""
        trace, session = self._trace, [self.lengths(row) for row in rows]
        for at, shape in enumerate(session):
            if trace.has_sessions:
                shape = shape._replace(turn=at + 1, think_s=memoryview(trace.think_s).cast("f")[shape.row])
            if at and (continues := memoryview(trace.continues).cast("H")[shape.row]):
                kept = round(memoryview(trace.kept_tokens).cast("i")[shape.row] * self._factor)
                shape = shape._replace(continues=continues, kept_tokens=kept, reusable_tokens=kept)
            elif blocks := trace.blocks_of(shape.row):
                keys = array("q", accumulate(blocks, lambda before, block: hash((before, block)), initial=passes))
                block_tokens = trace.block_tokens * self._factor * self._joined
                shape = shape._replace(blocks=keys[self._joined :: self._joined], block_tokens=block_tokens)
            session[at] = shape
        return session
