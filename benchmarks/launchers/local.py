"""Starts a server on this machine: on a free loopback port for trials, or at its own address to last."""

import hashlib
import os
import shutil
import socket
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, NamedTuple

from msgspec.structs import replace

from benchmarks.endpoint import Endpoint
from benchmarks.engines.base import Engine
from benchmarks.engines.command import Command
from benchmarks.engines.knobs import Knobs
from benchmarks.errors import BadInput, ServerFailed
from benchmarks.launchers.address import Address
from benchmarks.launchers.installed import installed_flags, require_flags
from benchmarks.launchers.lasting import Lasting
from benchmarks.launchers.logs import exit_failure, file_end, telling_end
from benchmarks.launchers.readiness import wait_until_ready
from benchmarks.launchers.supervised import Supervised
from benchmarks.processes import environment_without_secrets


class Post(NamedTuple):
    """Where a lasting server listens, and the folder through which it is found."""

    address: Address
    folder: Path


def find_program(command: Command) -> str:
    """Looks on PATH, then beside our own interpreter, where the `vllm` extra and the emulator are installed."""
    search_path = command.env.get("PATH", os.environ.get("PATH", os.defpath))
    name = str(Path(command.argv[0]).expanduser()) if command.argv[0].startswith("~/") else command.argv[0]
    if program := shutil.which(name, path=f"{search_path}{os.pathsep}{Path(sys.executable).parent}"):
        return program
    raise BadInput(
        f"The command {command.argv[0]!r} was not found, or cannot be executed, on {socket.gethostname()}. "
        "Install it there, or give its full path.",
        field="command",
    )


class LocalLauncher:
    def __init__(
        self,
        *,
        engine: Engine,
        command: Command,
        secrets: dict[str, str] | None = None,
        api_key: str = "",
        start_timeout_s: float,
        post: Post | None = None,
    ) -> None:
        self._engine, self._command, self._start_timeout_s = engine, command, start_timeout_s
        self._secrets, self._api_key, self._post = secrets or {}, api_key, post
        self._process: Supervised | Lasting | None = None
        self._log: IO[bytes] | None = None
        self._hidden: list[str] = []

    def start(self, knobs: Knobs, should_stop: Callable[[], bool]) -> Endpoint:
        argv, env, endpoint = self._launch_for(knobs, Address("127.0.0.1", free_port()))
        self.stop()
        self.retire()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  # It lives as long as the server.
        self._process = Supervised(argv, env=env, log=self._log)
        try:
            return self._once_ready(endpoint, should_stop)
        except BaseException:
            self.stop()
            raise

    def serve(self, knobs: Knobs, should_stop: Callable[[], bool]) -> Endpoint:
        assert self._post
        address, lasting = self._post.address, Lasting(self._post.folder)
        argv, env, endpoint = self._launch_for(knobs, address)
        self.stop()
        if not self.serves(knobs):
            lasting.end()
            if problem := address.problem():  # Whatever listens there would pass for our server.
                raise ServerFailed(
                    f"Cannot listen on {address}: {problem}. Free it, or give the target another address."
                )
            lasting.start(argv, env=env, fingerprint=self._fingerprint(knobs))
        self._process, self._log = lasting, lasting.log_path.open("rb")
        try:
            return self._once_ready(endpoint, should_stop)
        except ServerFailed:
            lasting.end()
            raise

    def serves(self, knobs: Knobs) -> bool:
        return bool(self._post and Lasting(self._post.folder).fingerprint == self._fingerprint(knobs))

    def retire(self) -> None:
        if self._post:
            Lasting(self._post.folder).end()

    def check_knobs(self, names: list[str], should_stop: Callable[[], bool]) -> None:
        def installed() -> set[str] | None:
            inherited = environment_without_secrets()
            command = self._command.revealed(inherited | self._secrets)
            argv = [find_program(command), *command.argv[1:]]
            return installed_flags(self._engine, argv, inherited | command.env, should_stop)

        require_flags(self._engine, self._command, names, installed)

    def examine(self, should_stop: Callable[[], bool]) -> list[str]:
        return [f"Found {find_program(self._command.revealed(environment_without_secrets() | self._secrets))}."]

    def death(self) -> ServerFailed | None:
        return self._exit("while it was being measured")

    def log_tail(self) -> str:
        return telling_end(file_end(self._log), self._hidden) if self._log else ""

    def stop(self) -> None:
        if isinstance(self._process, Supervised):
            self._process.end()
        if self._log:
            self._log.close()
        self._process = self._log = None

    def _launch_for(self, knobs: Knobs, address: Address) -> tuple[list[str], dict[str, str], Endpoint]:
        inherited = environment_without_secrets()
        command, values = self._engine.apply(self._command, knobs), inherited | self._secrets
        placeholders, command = command.placeholders(), command.revealed(values)
        command = self._engine.launchable(command, host=address.host, port=address.port, api_key=self._api_key)
        env = inherited | {"PYTHONUNBUFFERED": "1"} | command.env
        api_key = command.value_of("--api-key") or env.get(self._engine.api_key_variable) or self._api_key
        self._hidden = [api_key, *(values[name] for name in placeholders)]
        return [find_program(command), *command.argv[1:]], env, Endpoint(url=address.url, api_key=api_key)

    def _fingerprint(self, knobs: Knobs) -> str:
        assert self._post
        command = self._engine.apply(self._command, knobs)
        return hashlib.sha256(
            repr((command.argv, sorted(command.env.items()), str(self._post.address))).encode()
        ).hexdigest()

    def _once_ready(self, endpoint: Endpoint, should_stop: Callable[[], bool]) -> Endpoint:
        assert self._process
        wait_until_ready(
            endpoint,
            self._engine,
            timeout_s=self._start_timeout_s,
            failure=lambda: self._exit("before it was ready"),
            log_tail=self.log_tail,
            should_stop=should_stop,
        )
        return replace(endpoint, parent_pid=self._process.group)  # Its supervisor, or its keeper, leads the group.

    def _exit(self, when: str) -> ServerFailed | None:
        status = self._process.exit_status if self._process else None
        return None if status is None else exit_failure(status, when, self.log_tail())


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
