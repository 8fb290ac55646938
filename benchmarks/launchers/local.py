"""Starts a server on this machine, on a free loopback port."""

import os
import re
import shutil
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO

import httpx

from benchmarks.endpoint import Endpoint, redact
from benchmarks.engines.base import Engine
from benchmarks.engines.command import Command
from benchmarks.engines.knobs import Knobs
from benchmarks.errors import BadInput, ServerFailed, Stopped
from benchmarks.launchers.installed import installed_flags
from benchmarks.launchers.supervised import Supervised
from benchmarks.processes import environment_without_secrets
from benchmarks.servers.control import ask, control_client
from benchmarks.units import format_span

_TAIL_LINES = 20
_TAIL_BYTES = 64 * 1024
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]")
_ERROR_LINE = re.compile(r"\b\w*(Error|Exception): |out of memory", re.IGNORECASE)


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
    ) -> None:
        self._engine, self._command, self._start_timeout_s = engine, command, start_timeout_s
        self._secrets, self._api_key = secrets or {}, api_key
        self._process: Supervised | None = None
        self._log: IO[bytes] | None = None
        self._hidden: list[str] = []

    def start(self, knobs: Knobs, should_stop: Callable[[], bool]) -> Endpoint:
        self.stop()
        port, inherited = free_port(), environment_without_secrets()
        command = self._engine.apply(self._command, knobs).without("--uds")
        command = command.with_option("--host", "127.0.0.1").with_option("--port", str(port))
        values = inherited | self._secrets
        placeholders, command = command.placeholders(), command.revealed(values)
        env = inherited | {"PYTHONUNBUFFERED": "1"} | command.env
        if self._api_key:
            env[self._engine.api_key_variable] = self._api_key
        api_key = command.value_of("--api-key") or env.get(self._engine.api_key_variable, "")
        self._hidden = [api_key, *(values[name] for name in placeholders)]
        endpoint = Endpoint(url=f"http://127.0.0.1:{port}", api_key=api_key)
        argv = [find_program(command), *command.argv[1:]]
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  # It lives as long as the server.
        self._process = Supervised(argv, env=env, log=self._log)
        try:
            self._wait_until_ready(endpoint, should_stop)
        except BaseException:
            self.stop()
            raise
        return endpoint

    def check_knobs(self, names: list[str], should_stop: Callable[[], bool]) -> None:
        in_command = {flag for flag, _, _ in self._command.options()}
        knobs = [knob for knob in self._engine.knobs if knob.name in names and knob.flag.startswith("--")]
        if unproven := [knob for knob in knobs if knob.flag not in in_command]:
            inherited = environment_without_secrets()
            command = self._command.revealed(inherited | self._secrets)
            argv = [find_program(command), *command.argv[1:]]
            flags = installed_flags(self._engine, argv, inherited | command.env, should_stop)
            if lacking := next((knob for knob in unproven if flags and knob.flag.partition(".")[0] not in flags), None):
                raise BadInput(
                    f"The installed {self._engine.name} has no flag {lacking.flag}. "
                    f"Leave the knob {lacking.name} out, or use a release that has it."
                )

    def death(self) -> ServerFailed | None:
        return self._exit("while it was being measured")

    def log_tail(self) -> str:
        if self._log is None:
            return ""
        size = os.fstat(self._log.fileno()).st_size
        text = os.pread(self._log.fileno(), _TAIL_BYTES, max(size - _TAIL_BYTES, 0)).decode(errors="replace")
        lines = [line[:500] for line in redact(_ESCAPES.sub("", text), self._hidden).splitlines() if line.strip()]
        earlier, last = lines[:-_TAIL_LINES], lines[-_TAIL_LINES:]
        # vLLM ends with a long traceback from its API process, well after the engine has printed the real cause.
        causes = [line for line in earlier if _ERROR_LINE.search(line)][-2:]
        return "\n".join([*causes, "...", *last] if causes else last)

    def stop(self) -> None:
        if self._process:
            self._process.end()
        if self._log:
            self._log.close()
        self._process = self._log = None

    def _wait_until_ready(self, endpoint: Endpoint, should_stop: Callable[[], bool]) -> None:
        give_up_at = time.monotonic() + self._start_timeout_s
        with control_client(endpoint) as client:
            while not self._is_ready(client):
                if failure := self._exit("before it was ready"):
                    raise failure
                if should_stop():
                    raise Stopped
                if time.monotonic() > give_up_at:
                    raise self._failure(
                        f"The server was not ready after {format_span(self._start_timeout_s)}. "
                        "If it was still loading, raise the start timeout."
                    )
                time.sleep(0.1)

    def _is_ready(self, client: httpx.Client) -> bool:
        try:
            status = ask(client, self._engine.health_path, timeout_s=1.0).status
            return status == 200 or (status == 404 and ask(client, "/v1/models", timeout_s=1.0).status == 200)
        except httpx.HTTPError:
            return False

    def _exit(self, when: str) -> ServerFailed | None:
        status = self._process.exit_status if self._process else None
        if status is None:
            return None
        how = f"exited with status {status}" if status >= 0 else f"was ended by a signal ({signal.strsignal(-status)})"
        return self._failure(f"The server {how} {when}. Fix the command or the setting that its log points to.")

    def _failure(self, sentence: str) -> ServerFailed:
        tail = self.log_tail()
        return ServerFailed(f"{sentence}\nThe end of its log:\n{tail}" if tail else f"{sentence} Its log is empty.")


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
