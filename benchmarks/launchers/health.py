"""Whether a server that was started can take requests, and what its log says if it cannot."""

import os
import re
import signal
from typing import IO

import httpx

from benchmarks.endpoint import redact
from benchmarks.engines.base import Engine
from benchmarks.engines.command import secrets_in_json
from benchmarks.engines.memory import memory_line
from benchmarks.errors import ServerFailed
from benchmarks.http_client import ask
from benchmarks.units import format_span

TAIL_BYTES = 64 * 1024

_TAIL_LINES = 20
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]")
_ERROR_LINE = re.compile(r"\b\w*(Error|Exception): .*", re.IGNORECASE)
_ECHO = re.compile(r"(WorkerProc|Engine core) initialization failed|EngineDeadError")  # They only point to the cause.
_TIMEOUT_S = 1.0
_TOKEN_TIMEOUT_S = 10.0


def is_ready(client: httpx.Client, engine: Engine) -> bool:
    try:
        status = ask(client, engine.health_path, timeout_s=_TIMEOUT_S).status
        if status == 404:  # An older release, or a stand-in.
            status = ask(client, "/v1/models", timeout_s=_TIMEOUT_S).status
        if status == 200 and engine.is_healthy_while_loading:
            one_token = {"model": engine.started_model, "prompt": "time", "max_tokens": 1}
            status = ask(client, "/v1/completions", one_token, timeout_s=_TOKEN_TIMEOUT_S).status
        return status == 200
    except httpx.HTTPError:
        return False


def not_ready(timeout_s: float, log_tail: str, *, holdup: str = "") -> ServerFailed:
    remedy = holdup or "If it was still loading, raise the start timeout."
    return failure_with_log(f"The server was not ready after {format_span(timeout_s)}. {remedy}", log_tail)


def exit_failure(status: int, when: str, tail: str) -> ServerFailed:
    how = f"exited with status {status}" if status >= 0 else f"was ended by a signal ({signal.strsignal(-status)})"
    return failure_with_log(f"The server {how} {when}. Fix the command or the knob that its log points to.", tail)


def failure_with_log(sentence: str, tail: str, kind: type[ServerFailed] = ServerFailed) -> ServerFailed:
    return kind(f"{sentence}\nThe end of its log:\n{tail}" if tail else f"{sentence} Its log is empty.")


def file_end(log: IO[bytes]) -> bytes:
    return os.pread(log.fileno(), TAIL_BYTES, max(os.fstat(log.fileno()).st_size - TAIL_BYTES, 0))


def telling_end(log: bytes, secrets: list[str]) -> str:
    """The end of a log, fit to be stored and shown."""
    secrets = [*secrets, *(part for each in secrets for part in secrets_in_json(each))]  # A server reformats JSON.
    text = redact(_ESCAPES.sub("", log[-TAIL_BYTES:].decode(errors="replace")), secrets)
    lines = [line[:500] for line in text.splitlines() if line.strip()]
    earlier, last = lines[:-_TAIL_LINES], lines[-_TAIL_LINES:]
    # vLLM prints the real cause first. Then come tracebacks from each worker, the engine and the API process.
    errors = {error[0]: line for line in earlier if (error := _ERROR_LINE.search(line)) and not _ECHO.search(line)}
    causes = [
        line for line in dict.fromkeys([memory_line(lines), *list(errors.values())[-2:]]) if line and line in earlier
    ]
    return "\n".join([*causes, "...", *last] if causes else last)
