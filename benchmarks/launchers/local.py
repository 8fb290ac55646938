"""Starts a server on this machine: on a free loopback port for trials, or at its own address if it is persistent."""

import hashlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO

from msgspec.structs import replace

from benchmarks.deadlines import require_lease
from benchmarks.endpoint import Endpoint
from benchmarks.engines.command import Command
from benchmarks.engines.knobs import Knobs
from benchmarks.errors import BadInput, ServerDisturbed, ServerFailed
from benchmarks.launchers.address import Address, free_port
from benchmarks.launchers.agent import expanded, read
from benchmarks.launchers.base import CommandHost
from benchmarks.launchers.daemon import Daemon
from benchmarks.launchers.engine_flags import installed_flags
from benchmarks.launchers.health import exit_failure, file_end, telling_end
from benchmarks.launchers.plugin import new_token, with_plugin
from benchmarks.launchers.supervisor import Supervised
from benchmarks.processes import environment_without_secrets, python_module

_DETACH_TIMEOUT_S = 30.0


class LocalDaemon(Daemon):
    """One on this machine, which only the holder of a lease may start or end."""

    def start(self, argv: Sequence[str], *, env: Mapping[str, str], fingerprint: str) -> None:
        require_lease()
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            starter = subprocess.run(
                [*python_module("benchmarks.launchers.daemon"), str(self.folder), fingerprint, *argv],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                env=env,
                start_new_session=True,
                timeout=_DETACH_TIMEOUT_S,
            )
        except subprocess.TimeoutExpired:
            raise ServerDisturbed(f"No process started in {_DETACH_TIMEOUT_S:g} s. Check this machine.") from None
        if starter.returncode:
            raise ServerDisturbed(f"The server could not be started. {starter.stderr.decode(errors='replace')[-500:]}")

    def end(self) -> None:
        try:
            self.end_group(require_lease)
        except TimeoutError as error:
            raise ServerFailed(str(error)) from None


class LocalLauncher(CommandHost):
    _process: Supervised | LocalDaemon | None = None
    _log: IO[bytes] | None = None

    def start(self, knobs: Knobs, should_stop: Callable[[], bool], *, live: bool = False) -> Endpoint:
        self.engine.syntax.require_same_config(self.command, read)
        argv, env, endpoint = self._launch_for(knobs, Address("127.0.0.1", free_port()), new_token() if live else "")
        self.stop()
        self.retire()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  # It lives as long as the server.
        self._process = Supervised(argv, env=env, log=self._log)
        try:
            return self._once_ready(replace(endpoint, parent_pid=self._process.group), should_stop)
        except BaseException:
            self.stop()
            raise

    def serve(self, knobs: Knobs, should_stop: Callable[[], bool]) -> Endpoint:
        assert self.placement
        address, daemon = self.placement.address, LocalDaemon(self.placement.folder)
        argv, env, endpoint = self._launch_for(knobs, address, self.live_token)
        self.stop()
        if not self.serves(knobs):
            daemon.end()
            if problem := address.problem():  # Whatever listens there would pass for our server.
                raise ServerDisturbed(
                    f"Cannot listen on {address}: {problem}. Free it, or give the target another address."
                )
            daemon.start(argv, env=env, fingerprint=self._fingerprint(knobs))
        self._process, self._log = daemon, daemon.log_path.open("rb")
        try:
            return self._once_ready(replace(endpoint, parent_pid=daemon.group, live_token=""), should_stop)
        except ServerFailed:
            daemon.end()
            raise

    def serves(self, knobs: Knobs) -> bool:
        return bool(self.placement and LocalDaemon(self.placement.folder).fingerprint == self._fingerprint(knobs))

    def retire(self) -> None:
        if self.placement:
            LocalDaemon(self.placement.folder).end()

    def installed_flags(self, should_stop: Callable[[], bool]) -> set[str] | None:
        command = self._revealed(at_home(self.command))
        argv, env = [_find_program(command), *command.argv[1:]], environment_without_secrets() | command.env
        return installed_flags(self.engine, argv, env, should_stop)

    def examine(self, should_stop: Callable[[], bool]) -> list[str]:
        return [f"Found {_find_program(self._revealed(at_home(self.command)))}."]

    def log_tail(self) -> str:
        return telling_end(file_end(self._log), self._hidden) if self._log else ""

    def stop(self) -> None:
        if isinstance(self._process, Supervised):
            self._process.end()
        if self._log:
            self._log.close()
        self._process = self._log = None

    def _launch_for(self, knobs: Knobs, address: Address, token: str) -> tuple[list[str], dict[str, str], Endpoint]:
        command = self._revealed(at_home(self.engine.apply(self.command, knobs)))
        command = self.engine.launchable(command, host=address.host, port=address.port, api_key=self.api_key)
        command = with_plugin(self.engine, Command((_find_program(command), *command.argv[1:]), command.env), token)
        env = environment_without_secrets() | {"PYTHONUNBUFFERED": "1"} | command.env
        api_key = command.value_of("--api-key") or env.get(self.engine.api_key_variable) or self.api_key
        self._hidden += [api_key, token]
        return list(command.argv), env, Endpoint(url=address.url, api_key=api_key, live_token=token)

    def _fingerprint(self, knobs: Knobs) -> str:
        assert self.placement
        command = self.engine.apply(self.command, knobs, tidies=False)
        launch = (command.argv, sorted(command.env.items()), str(self.placement.address))
        return hashlib.sha256(repr(launch).encode()).hexdigest()

    def _exit(self, when: str) -> ServerFailed | None:
        status = self._process.exit_status if self._process else None
        return None if status is None else exit_failure(status, when, self.log_tail())


def at_home(command: Command, home: str = "") -> Command:
    """With ~/ filled in, by default as on this machine."""
    env = {name: expanded(value, home) for name, value in command.env.items()}
    return replace(command, argv=tuple(expanded(word, home) for word in command.argv), env=env)


def _find_program(command: Command) -> str:
    """Looks on PATH, then beside our own interpreter, where the `vllm` extra and the emulator are installed."""
    search_path = command.env.get("PATH", os.environ.get("PATH", os.defpath))
    if program := shutil.which(command.argv[0], path=f"{search_path}{os.pathsep}{Path(sys.executable).parent}"):
        return program
    raise BadInput(
        f"The command {command.argv[0]!r} was not found, or cannot be executed, on {socket.gethostname()}. "
        "Install it there, or give its full path.",
        field="command",
    )
