"""The interface through which a job reaches a server, whoever starts it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from benchmarks.endpoint import Endpoint
from benchmarks.engines.knobs import Knobs
from benchmarks.errors import ServerFailed


class Launcher(Protocol):
    def start(self, knobs: Knobs, should_stop: Callable[[], bool]) -> Endpoint:
        """Replaces any server started before, and returns once the new one is ready."""

    def check_knobs(self, names: list[str], should_stop: Callable[[], bool]) -> None:
        """Raises BadInput if the installed engine lacks the flag of one."""

    def death(self) -> ServerFailed | None:
        """Why the server is gone, with the end of its log; None while it lives."""

    def log_tail(self) -> str: ...

    def stop(self) -> None:
        """Leaves the target as it was found."""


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
