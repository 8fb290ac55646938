"""A workload says what requests look like; a load says when they are sent."""

import math
from bisect import bisect_left
from functools import partial
from operator import countOf
from typing import Any, Literal

import msgspec

from benchmarks.errors import BadInput
from benchmarks.options import Options, check_options, check_range, option
from benchmarks.units import DAY_S, format_span
from benchmarks.workloads.bodies import parse_extra_body
from benchmarks.workloads.data import PromptSet, Trace
from benchmarks.workloads.lengths import MAX_TOKENS, Lengths, parse_lengths, parse_think_ms, parse_turns

MAX_CONCURRENCY = 20_000
MAX_RATE_RPS = 20_000
MAX_REQUESTS = 10_000_000
MAX_DURATION_S = 7 * DAY_S
MAX_PROCESSES = 64
BURSTINESS_RANGE = (0.01, 100)

_LONGEST_COOL_DOWN_S = 60.0
DEFAULT_DURATION_S = 30.0
DEFAULT_WARMUP_S = 5.0
DEFAULT_TIMEOUT_S = 600.0
_LATEST_IN_TRACE_S = 10**9
_workload, _trace, _load = (partial(option, group=each) for each in ("workload", "trace", "load"))


class FileInfo(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    name: str
    kind: Literal["trace", "prompts"]
    count: int
    digest: str  # SHA-256 of the data as it is stored.
    has_sessions: bool = False


class Workload(Options, frozen=True, kw_only=True):
    name: str = ""
    prompt_tokens: str = _workload(
        "128",
        metavar="N",
        help="a prompt's length: 256, 64..512 or lognormal:MEDIAN,LONGEST (default 128)",
        hint="256, 64..512 or lognormal:MEDIAN,LONGEST",
        example="64..512",
    )
    output_tokens: str = _workload(
        "64", metavar="N", help="a reply's length, in the same forms (default 64)", hint="The same forms."
    )
    # Part of `prompt_tokens`, not added to it.
    shared_prefix_tokens: int = _workload(
        0,
        metavar="N",
        help="how many tokens at the start of a prompt are the same in all prompts",
        hint="The start that all prompts share.",
    )
    api: Literal["chat", "completions"] = _workload(
        "chat",
        help="which API to call; a model with no chat template needs completions (default chat)",
        hint="A model with no chat template needs Completions.",
    )
    turns: str = _workload(
        "",
        metavar="N",
        help="play sessions of N or LOW..HIGH turns; with a file, play at most that many of each conversation",
        hint="Plays sessions of so many turns, such as 4 or 2..8. Of a file's conversations, up to that many.",
    )
    think_time: str = _workload(
        "",
        metavar="T",
        help="the wait from a reply to the next turn: 2s, 1s..5s or lognormal:10s,1m (default: the file's, or 0)",
        hint="From a reply to the next turn: 2s, 1s..5s or lognormal:10s,1m. Blank: the file's, or 0.",
    )
    extra_body: str = _workload(
        "",
        metavar="JSON",
        help='fields to add to every request, such as {"temperature": 0}',
        hint='Fields to add to every request, as JSON, such as {"temperature": 0}.',
        example='{"temperature": 0}',
    )
    scale_to_tokens: int | None = _trace(
        range=(64, MAX_TOKENS),
        subject="The context to scale to",
        flag="--scale-to",
        metavar="TOKENS",
        help="shrink all of the trace's lengths by one factor to fit this context; shared prefixes stay shared",
        hint="Shrinks all the trace's lengths by one factor to fit a context of this size, which keeps its reuse.",
    )
    file: FileInfo | None = None
    data: Trace | PromptSet | None = None  # The file's content. A snapshot leaves it out.
    in_order: bool = False  # A file's prompts are played once, unshuffled and unmarked. For an open load only.

    @property
    def prompt_lengths(self) -> Lengths:
        return parse_lengths(self.prompt_tokens, field="prompt_tokens")

    @property
    def output_lengths(self) -> Lengths:
        return parse_lengths(self.output_tokens, field="output_tokens")

    @property
    def has_real_text(self) -> bool:
        return self.file.kind == "prompts" if self.file else isinstance(self.data, PromptSet)

    @property
    def is_trace(self) -> bool:
        return self.file.kind == "trace" if self.file else isinstance(self.data, Trace)

    @property
    def has_sessions(self) -> bool:
        return bool(self.turns or (self.file and self.file.has_sessions) or (self.data and self.data.has_sessions))

    @property
    def extra_fields(self) -> dict[str, Any]:
        return parse_extra_body(self.extra_body)

    def check(self) -> None:
        check_options(self)
        parse_extra_body(self.extra_body)
        self._check_sessions()
        prompts = self.data.prompts if isinstance(self.data, PromptSet) else ()
        if self.api == "completions" and any(each.needs_chat for each in prompts):
            message = "The file has tools, tool calls or images, which the completions API cannot carry. Choose chat."
            raise BadInput(message, field="api")
        if self.scale_to_tokens and not self.is_trace:
            message = "Only a trace can be scaled. Leave that out, and give shorter prompts."
            raise BadInput(message, field="scale_to_tokens")
        typical, _ = self.prompt_lengths.typical, self.output_lengths  # Parsing them checks them.
        if self.shared_prefix_tokens and (self.is_trace or self.has_real_text):
            raise BadInput(
                "A shared prefix applies to synthetic prompts only. Leave it at 0 with a file.",
                field="shared_prefix_tokens",
            )
        if not 0 <= self.shared_prefix_tokens < typical:
            raise BadInput(
                f"The shared prefix is part of the prompt, which typically has {typical:,} tokens. "
                f"Give 0 to {typical - 1:,}, or lengthen the prompts.",
                field="shared_prefix_tokens",
            )

    def _check_sessions(self) -> None:
        data = self.data
        if self.turns and parse_turns(self.turns) and data and not data.can_play_turns:
            raise BadInput(
                "The file has no conversation to play turn by turn. Leave out the turns, or give a file whose "
                "rows have a session id, or earlier replies among their messages.",
                field="turns",
            )
        if self.think_time and parse_think_ms(self.think_time) and (data or not self.file) and not self.has_sessions:
            message = "A think time lies between the turns of a session. Give the turns too (--turns), or leave it out."
            raise BadInput(message, field="think_time")

    def describe(self) -> str:
        if self.file and self.is_trace:
            requests = f"the trace {self.file.name} ({self.file.count:,} requests)"
        elif self.file:
            limit = f"up to {self.output_tokens} output tokens unless a row says otherwise"
            requests = f"the prompts in {self.file.name} ({self.file.count:,}), {limit}"
        else:
            prefix = f" ({self.shared_prefix_tokens:,} shared)" if self.shared_prefix_tokens else ""
            requests = f"{self.prompt_tokens} prompt tokens{prefix}, {self.output_tokens} output tokens"
        others = (
            self.scale_to_tokens and f"scaled to {self.scale_to_tokens:,} tokens",
            self.turns and f"sessions of {'up to ' * bool(self.file)}{self.turns} turns",
            self.think_time and f"think time {self.think_time}",
            self.extra_fields and f"extra body ({', '.join(self.extra_fields)})",  # Its values may be private.
        )
        return ", ".join([requests, *map(str, filter(None, others)), f"{self.api} API"])


class Load(Options, frozen=True, kw_only=True):
    """Closed loop with `concurrency`, open arrivals with `rate_rps`, and with neither the times of a trace."""

    concurrency: int | None = _load(
        range=(1, MAX_CONCURRENCY),
        subject="The concurrency",
        metavar="N",
        help="keep N requests, or sessions, under way at all times (a closed loop)",
        hint="With sessions, how many are under way.",
        initial=8,
    )
    rate_rps: float | None = _load(
        range=(0.001, MAX_RATE_RPS),
        subject="The rate in req/s",
        metavar="R",
        help="send R requests, or new sessions, a second, however slow the server is (open arrivals)",
        label="Rate (req/s)",
        hint="With sessions, how many begin in a second.",
        initial=5,
    )
    arrivals: Literal["poisson", "constant", "gamma"] = _load(
        "poisson",
        choices={"poisson": "Poisson", "constant": "Constant", "gamma": "Bursty (gamma)"},
        help="how arrivals at a rate are spaced; gamma is bursty (default poisson)",
    )
    burstiness: float = _load(
        0.25,
        range=BURSTINESS_RANGE,
        subject="The burstiness",
        help="of gamma arrivals: 1 is Poisson, and less is burstier (default 0.25)",
        hint="For gamma arrivals: 1 is Poisson, and less is burstier.",
    )
    speed: float = _trace(
        1.0,
        range=(0.001, 100_000),
        subject="The speed",
        metavar="X",
        label="Speed (×)",
        help="play the trace this many times as fast (default 1)",
    )
    trace_from_s: float = _trace(
        0.0,
        range=(0, _LATEST_IN_TRACE_S),
        subject="The start in the trace, in seconds,",
        flag="--from",
        metavar="TIME",
        help="where in the trace to start, counted from its first request",
        label="From",
        hint="Counted from its first request, such as 90m.",
    )
    trace_to_s: float | None = _trace(
        flag="--to",
        metavar="TIME",
        label="To",
        hint="Blank plays it to the end.",
        help="where in the trace to stop (default: its end)",
    )
    duration_s: float | None = _load(
        range=(0.1, MAX_DURATION_S),
        subject="The duration in seconds",
        compared=False,
        help=f"how long to measure, after the warm-up (default {DEFAULT_DURATION_S:g} s, or the whole trace)",
        label="Duration",
        initial=f"{DEFAULT_DURATION_S:g}s",
    )
    requests: int | None = _load(
        range=(1, MAX_REQUESTS),
        subject="The number of requests",
        compared=False,
        metavar="N",
        help="measure N requests, instead of a duration",
        label="Number of requests",
        hint="Ends the run after so many, past the warm-up. Blank goes by the duration, or to the trace's end.",
    )
    warmup_s: float = _load(
        0.0,
        range=(0, 3600),
        subject="The warm-up in seconds",
        compared=False,
        always_written=True,
        help=f"time at the start that is left out of the figures (default {DEFAULT_WARMUP_S:g} s, or a session's "
        "length; in a study, the strategy chooses)",
        label="Warm-up",
        hint=f"Left out of every figure. Blank: {DEFAULT_WARMUP_S:g} s, or as long as a session lasts.",
    )
    max_in_flight: int | None = _load(
        range=(1, MAX_CONCURRENCY),
        subject="The limit on requests in flight",
        metavar="N",
        help="the most requests in flight; others wait, and the wait counts as latency",
        label="Most requests in flight",
        hint="The rest wait, and the wait counts as latency.",
    )
    timeout_s: float = _load(
        DEFAULT_TIMEOUT_S,
        range=(0.01, DAY_S),
        subject="The timeout in seconds",
        help=f"give up on a request after this long (default {DEFAULT_TIMEOUT_S:g} s)",
        label="Request timeout",
    )
    clip_to_context: bool = _workload(
        False,
        help="shorten requests that would not fit the server's context",
        label="Shorten requests that do not fit the context",
    )
    processes: int | None = _load(
        range=(1, MAX_PROCESSES),
        subject="The number of load processes",
        compared=False,
        metavar="N",
        help="how many processes send the load (default: as many as it needs)",
        label="Load processes",
        hint="Blank: as many as the load needs and the cores allow.",
    )
    workers: int = option(
        1,
        range=(1, MAX_PROCESSES),
        subject="The number of workers",
        compared=False,
        group="workers",
        metavar="N",
        help="spread the load over N running workers",
        hint="How many workers send the load together.",
        description="How many send the load together.",
    )
    seed: int = _load(
        0,
        range=(0, 2**53),
        subject="The seed",
        compared=False,
        always_written=True,
        help="the same seed repeats arrivals and lengths; prompt text is always fresh",
        hint="Repeats arrivals and lengths. Prompt text is always fresh.",
    )

    @property
    def replays_trace(self) -> bool:
        return self.concurrency is None and self.rate_rps is None

    @property
    def gap_shape(self) -> float:
        """Of the gamma distribution of the gaps between random arrivals: 1 for Poisson ones."""
        return self.burstiness if self.arrivals == "gamma" else 1.0

    @property
    def is_timed(self) -> bool:
        """Its window is its duration. Any other's runs from the first request due to the last completed."""
        return self.duration_s is not None and not self.replays_trace

    @property
    def last_due_s(self) -> float:
        return math.inf if self.duration_s is None else self.warmup_s + self.duration_s

    @property
    def last_sent_s(self) -> float:
        """A steady load goes on, unmeasured, while the window's last requests end: an emptying server flatters them."""
        steady = self.warmup_s and self.is_timed
        return self.last_due_s + (min(self.duration_s or 0, _LONGEST_COOL_DOWN_S) if steady else 0)

    def check(self, workload: Workload) -> None:
        self.check_ranges()
        workload.check()  # Again, now that it has its data.
        if self.concurrency is not None and self.rate_rps is not None:
            raise BadInput("Give a concurrency (closed loop) or a rate (open arrivals), not both.", field="rate_rps")
        if self.duration_s is not None and self.requests is not None:
            raise BadInput("Give a duration or a number of requests, not both.", field="requests")
        if self.concurrency is not None and self.max_in_flight is not None and self.max_in_flight < self.concurrency:
            raise BadInput(
                "A closed loop already limits the requests in flight. Lower the concurrency instead.",
                field="max_in_flight",
            )
        if self.workers > 1 and (self.max_in_flight or self.workers > (self.concurrency or self.workers)):
            raise BadInput(
                "Workers cannot share a limit on requests in flight, nor a user. Use one worker, or change the load.",
                field="workers",
            )
        if self.replays_trace:
            if not isinstance(workload.data, Trace):
                raise BadInput("No load was given. Give a concurrency, a rate or a trace.", field="concurrency")
            self._check_replay(workload.data)
        elif (self.speed != 1 and not workload.has_sessions) or (self.trace_from_s, self.trace_to_s) != (0, None):
            raise BadInput("A speed and a time window apply only when a trace sets the times.", field="speed")
        elif self.duration_s is None and self.requests is None:
            raise BadInput("The load has no end. Give a duration or a number of requests.", field="duration_s")
        if self.rate_rps:
            self._check_size(self.rate_rps * parse_turns("1" if workload.file else workload.turns or "1").typical)

    def trace_rows(self, trace: Trace) -> range:
        """The rows inside the time window."""
        end = len(trace) if self.trace_to_s is None else bisect_left(trace.starts_s, self.trace_to_s)
        return range(bisect_left(trace.starts_s, self.trace_from_s), end)

    def replay_span_s(self, trace: Trace) -> float:
        rows = self.trace_rows(trace)
        return (trace.starts_s[rows[-1]] - trace.starts_s[rows[0]]) / self.speed

    def _check_replay(self, trace: Trace) -> None:
        if not (rows := self.trace_rows(trace)):
            raise BadInput(
                f"No request falls in that window; the trace lasts {format_span(trace.starts_s[-1])}. Widen it.",
                field="trace_from_s",
            )
        span_s = self.replay_span_s(trace)
        if min(span_s, self.last_due_s) > MAX_DURATION_S and self.requests is None:
            raise BadInput("That replay would take over 7 days. Raise the speed, or give a window.", field="speed")
        arrivals = countOf(trace.turns[rows.start : rows.stop], 1) or len(rows)
        if (rate_rps := arrivals / max(span_s, 1.0)) > MAX_RATE_RPS:
            raise BadInput(
                f"That replay would send {rate_rps:,.0f} req/s, and the limit is {MAX_RATE_RPS:,}. Lower the speed.",
                field="speed",
            )

    def check_ranges(self) -> None:
        check_options(self)
        subject = "The end in the trace, in seconds,"
        check_range(self.trace_to_s, self.trace_from_s, _LATEST_IN_TRACE_S, field="trace_to_s", subject=subject)

    def _check_size(self, rate_rps: float) -> None:
        if (count := rate_rps * (self.warmup_s + (self.duration_s or 0))) > MAX_REQUESTS:
            raise BadInput(
                f"That is about {count:,.0f} requests, and a run holds {MAX_REQUESTS:,}. Lower the rate or duration.",
                field="duration_s",
            )
        if (self.requests or 0) / rate_rps > MAX_DURATION_S:
            raise BadInput("That would take over 7 days. Raise the rate, or send fewer requests.", field="requests")

    def describe(self, *, sessions: bool = False) -> str:
        if self.concurrency is not None:
            parts = [f"closed loop at concurrency {self.concurrency}"]
        elif self.rate_rps is not None:
            parts = [f"{self.arrivals} arrivals at {self.rate_rps:g} {'sessions' if sessions else 'req'}/s"]
            if self.arrivals == "gamma":
                parts.append(f"(burstiness {self.burstiness:g})")
        else:
            parts = [f"trace replay at {self.speed:g}× speed"]
            if self.trace_from_s or self.trace_to_s:
                end = format_span(self.trace_to_s) if self.trace_to_s else "its end"
                parts.append(f"from {format_span(self.trace_from_s)} to {end}")
        if self.speed != 1 and not self.replays_trace:
            parts.append(f"with think times at {self.speed:g}× speed")
        if self.duration_s is not None:
            parts.append(f"for {format_span(self.duration_s)}")
        if self.requests is not None:
            parts.append(f"for {self.requests:,} requests")
        if self.warmup_s:
            parts.append(f"after {format_span(self.warmup_s)} of warm-up")
        if self.max_in_flight:
            parts.append(f"with at most {self.max_in_flight} in flight")
        if self.workers > 1:
            parts.append(f"from {self.workers} workers")
        return " ".join(parts) + (", clipped to the context" if self.clip_to_context else "")
