"""The interface through which a job reaches a server, whoever starts it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from benchmarks.endpoint import Endpoint
from benchmarks.engines.knobs import Knobs
from benchmarks.errors import ServerFailed


class Launcher(Protocol):
    def start(self, knobs: Knobs, should_stop: Callable[[], bool]) -> Endpoint:
        """Replaces any server started before, a persistent one too, and returns once the new one is ready.

        The new one is for trials, and ends when we do.
        """

    def check_knobs(self, names: list[str], should_stop: Callable[[], bool]) -> None:
        """Raises BadInput if the installed engine lacks the flag of one."""

    def death(self) -> ServerFailed | None:
        """Why the server is gone, with the end of its log; None while it lives."""

    def log_tail(self) -> str: ...

    def stop(self) -> None:
        """Ends the server that `start` began."""


class Host(Launcher, Protocol):
    """A launcher that can also keep a persistent server: one at a fixed address, which outlives us."""

    def serve(self, knobs: Knobs, should_stop: Callable[[], bool]) -> Endpoint:
        """Returns once such a server is ready. One that already has these knobs is kept, and any other replaced."""

    def serves(self, knobs: Knobs) -> bool:
        """Whether a persistent server lives with these knobs. It asks the machine, and trusts no memory."""

    def retire(self) -> None:
        """Ends the persistent server, if there is one."""

    def examine(self, should_stop: Callable[[], bool]) -> list[str]:
        """Checks that it could start a server, and disturbs none. Returns what it found, or raises what is wrong."""


@dataclass(frozen=True)
class Attached:
    """A server that someone else runs."""

    endpoint: Endpoint

    def start(self, knobs: Knobs, should_stop: Callable[[], bool]) -> Endpoint:
        return self.endpoint

    def check_knobs(self, names: list[str], should_stop: Callable[[], bool]) -> None:
        pass

    def death(self) -> None:
        return None

    def log_tail(self) -> str:
        return ""

    def stop(self) -> None:
        pass
