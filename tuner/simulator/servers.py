"""What the two kinds of simulated server have in common."""

from dataclasses import dataclass
from typing import Protocol

from tuner.engine.prefix_cache import Prefix
from tuner.policies.traffic import Attempt


@dataclass(slots=True, eq=False)
class Work:
    """One call, as the owner of its request."""

    caller: object
    output_tokens: int
    prefix: Prefix
    served_s: float = 0.0  # When the attempt that answered it left the replica's queue.


@dataclass(slots=True, kw_only=True)
class Usage:
    """Summed over replicas, since the start."""

    busy_s: float = 0.0
    batches: float = 0.0  # Static batches, or seconds of continuous ones...
    members: float = 0.0  # ...and their sizes, weighed alike.
    stragglers: int = 0


class Replies(Protocol):
    def first_token(self, attempt: Attempt, now_s: float) -> None: ...

    def finished(self, attempt: Attempt, now_s: float, output_tokens: int) -> None: ...


class Server(Protocol):
    def add(self, attempt: Attempt, now_s: float) -> None: ...

    def abort(self, attempt: Attempt, now_s: float) -> None: ...

    def usage(self, now_s: float) -> Usage: ...

    def gauges(self) -> dict[str, float]:
        """Under the names of a real server's samples, summed over its replicas."""
        ...


def output_tokens_of(attempt: Attempt) -> int:
    request = attempt.request
    tokens: int = request.owner.output_tokens
    return min(tokens, request.max_tokens) if request.max_tokens else tokens
