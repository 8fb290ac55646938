"""What policies know about a request, and what they ask of whoever runs them."""

import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from benchmarks.slo import GAP_METRICS, Objective

SHED, RATE_LIMITED, DEADLINE = "shed", "rate_limited", "deadline"
UNAVAILABLE, SERVER_ERROR, TIMEOUT = "unavailable", "server_error", "timeout"

Timer = Callable[[Any, float], None]  # Takes its argument, and the time.
Prefix = Sequence[tuple[Hashable, int]]  # A prompt's leading stretches: a key for the text up to each, and its tokens.


@dataclass(slots=True, eq=False)
class Request:
    arrived_s: float
    prompt_tokens: int
    expected_tokens: float  # Of output: true, or predicted.
    cohort: str = ""
    owner: Any = None  # The runtime's own.
    prefix: Prefix = ()
    streams: bool = True  # If not, its whole reply is its first token.
    attempts: tuple["Attempt", ...] = ()  # Those in flight.
    failed_on: tuple["Upstream", ...] = ()
    first_token_s: float | None = None
    max_tokens: int | None = None  # Set when it is degraded.
    needs_fallback: bool = False
    only_on: "Upstream | None" = None  # It needs what one replica has stored.
    is_queued: bool = False
    is_over: bool = False


@dataclass(slots=True, eq=False)
class Upstream:
    """A replica, as its router sees it."""

    number: int
    is_fallback: bool = False
    in_flight: int = 0
    waiting_tokens: int = 0  # Of the prompts there whose streams have not begun.
    # The next prompt's turn comes when a stream there begins, or, if the batch was full, when one then ends.
    turn_s: float = 0.0
    may_be_full: bool = False
    prefixes: OrderedDict[Hashable, None] = field(default_factory=OrderedDict)  # That it has read, the oldest first.


@dataclass(slots=True, eq=False)
class Attempt:
    request: Request
    upstream: Upstream
    sent_s: float
    concurrency: int  # Attempts in flight in its pool as it left, itself included.
    waiting_tokens: int = 0  # Its part of its upstream's.
    is_live: bool = True
    handle: Any = None  # The runtime's own.

    def set_waiting(self, is_waiting: bool) -> None:
        tokens = self.request.prompt_tokens * is_waiting
        self.upstream.waiting_tokens += tokens - self.waiting_tokens
        self.waiting_tokens = tokens

    def own_s(self, now_s: float) -> float:
        """Of its time to the first token: its prompt's share of the stretch since its turn can have come."""
        share = self.waiting_tokens / max(self.upstream.waiting_tokens, 1)
        return share * (now_s - max(self.sent_s, self.upstream.turn_s))


class Gaps(Protocol):
    """Those of one reply."""

    longest_s: float  # NaN if it had none.

    @property
    def counts(self) -> Mapping[int, int]: ...  # By `gap_bin`.


class Runtime(Protocol):
    """The simulator, or a proxy. None of these may call back into the dispatcher before it returns."""

    def send(self, attempt: Attempt) -> None: ...

    def cancel(self, attempt: Attempt) -> None: ...

    def refuse(self, request: Request, reason: str) -> None: ...

    def call_at(self, time_s: float, timer: Timer, argument: Any) -> None: ...


def slo_ratio_of(
    objective: Objective, ttft_s: float, e2e_s: float, output_tokens: int, gap_s: float = math.nan
) -> float | None:
    """One request's figure over the objective's limit; None where the objective has no say about it."""
    if not (objective.min_output_tokens or 1) <= output_tokens <= (objective.max_output_tokens or output_tokens):
        return None
    if objective.metric in GAP_METRICS:
        return gap_s / objective.limit_s if gap_s >= 0 else None
    if objective.metric == "tpot":
        return (e2e_s - ttft_s) / (output_tokens - 1) / objective.limit_s if output_tokens > 1 else None
    if objective.metric == "e2e_per_token":
        return e2e_s / output_tokens / objective.limit_s
    return (ttft_s if objective.metric == "ttft" else e2e_s) / objective.limit_s
