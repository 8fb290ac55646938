"""The interface through which a job reaches a server, whoever starts it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from benchmarks.deadlines import polling
from benchmarks.endpoint import Endpoint
from benchmarks.engines.base import Engine
from benchmarks.engines.command import Command
from benchmarks.engines.knobs import Knobs
from benchmarks.errors import BadInput, ServerFailed
from benchmarks.http_client import control_client
from benchmarks.launchers.address import Address
from benchmarks.launchers.health import is_ready, not_ready
from benchmarks.processes import environment_without_secrets


class Launcher(Protocol):
    def start(self, knobs: Knobs, should_stop: Callable[[], bool], *, live: bool = False) -> Endpoint:
        """Replaces any server started before, a persistent one too, and returns once the new one is ready.

        The new one is for trials, and ends when we do. With `live`, it gets the plug-in, and its endpoint the token.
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


class Placement(NamedTuple):
    """Where a persistent server listens, and the folder on our machine through which it or its tunnel is found."""

    address: Address
    folder: Path
    slot: str = ""  # Its name, for the agent.


@dataclass(kw_only=True, eq=False, repr=False)  # It holds secrets.
class CommandHost(Host, ABC):
    """One that runs the target's command, on this machine or through the agent."""

    engine: Engine
    command: Command
    start_timeout_s: float
    secrets: dict[str, str] = field(default_factory=dict)
    api_key: str = ""
    live_token: str = ""  # With one, a persistent server gets the plug-in when it next starts.
    placement: Placement | None = None
    _hidden: list[str] = field(default_factory=list, init=False)  # Every secret that a server's log may show.

    @abstractmethod
    def installed_flags(self, should_stop: Callable[[], bool]) -> set[str] | None:
        """Those in the engine's help. None when it cannot be told."""

    @abstractmethod
    def _exit(self, when: str) -> ServerFailed | None: ...

    def check_knobs(self, names: list[str], should_stop: Callable[[], bool]) -> None:
        self.engine.require_settable(self.command, names)
        command = self.engine.in_full(self.command)
        knobs = [knob for knob in self.engine.knobs if knob.name in names and knob.flag.startswith("--")]
        unproven = [knob for knob in knobs if not command.has(knob.flag)]
        flags = self.installed_flags(should_stop) if unproven else None
        if lacking := next((knob for knob in unproven if flags and knob.flag.partition(".")[0] not in flags), None):
            raise BadInput(
                f"The installed {self.engine.name} has no flag {lacking.flag}. "
                f"Leave the knob {lacking.name} out, or use a release that has it."
            )

    def death(self) -> ServerFailed | None:
        return self._exit("while it was being measured")

    def _revealed(self, command: Command) -> Command:
        values = environment_without_secrets() | self.secrets
        self._hidden += [values.get(name, "") for name in command.placeholders()]
        return command.revealed(values)

    def _start_failure(self) -> ServerFailed | None:
        return self._exit("before it was ready")

    def _once_ready(self, endpoint: Endpoint, should_stop: Callable[[], bool]) -> Endpoint:
        with control_client(endpoint) as client:
            for _ in polling(should_stop, pause_s=0.1, timeout_s=self.start_timeout_s):
                if is_ready(client, self.engine):
                    return endpoint
                if failure := self._start_failure():
                    raise failure
        raise not_ready(self.start_timeout_s, self.log_tail())


@dataclass(frozen=True)
class Attached:
    """A server that someone else runs."""

    endpoint: Endpoint

    def start(self, knobs: Knobs, should_stop: Callable[[], bool], *, live: bool = False) -> Endpoint:
        return self.endpoint if live else replace(self.endpoint, live_token="")

    def serve(self, knobs: Knobs, should_stop: Callable[[], bool]) -> Endpoint:
        return self.endpoint

    def serves(self, knobs: Knobs) -> bool:
        return not knobs

    def retire(self) -> None:
        pass

    def check_knobs(self, names: list[str], should_stop: Callable[[], bool]) -> None:
        pass

    def death(self) -> None:
        return None

    def log_tail(self) -> str:
        return ""

    def stop(self) -> None:
        pass
