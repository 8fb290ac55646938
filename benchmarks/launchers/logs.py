"""The end of a server's log, fit to be stored and shown."""

import os
import re
import signal
from typing import IO

from benchmarks.endpoint import redact
from benchmarks.engines.secrets import secrets_in_json
from benchmarks.errors import ServerFailed

TAIL_BYTES = 64 * 1024

_TAIL_LINES = 20
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]")
_ERROR_LINE = re.compile(r"\b\w*(Error|Exception): |out of memory", re.IGNORECASE)


def file_end(log: IO[bytes]) -> bytes:
    return os.pread(log.fileno(), TAIL_BYTES, max(os.fstat(log.fileno()).st_size - TAIL_BYTES, 0))


def exit_failure(status: int, when: str, tail: str) -> ServerFailed:
    how = f"exited with status {status}" if status >= 0 else f"was ended by a signal ({signal.strsignal(-status)})"
    return failure_with_log(f"The server {how} {when}. Fix the command or the setting that its log points to.", tail)


def telling_end(log: bytes, secrets: list[str]) -> str:
    secrets = [*secrets, *(part for each in secrets for part in secrets_in_json(each))]  # A server reformats JSON.
    text = redact(_ESCAPES.sub("", log[-TAIL_BYTES:].decode(errors="replace")), secrets)
    lines = [line[:500] for line in text.splitlines() if line.strip()]
    earlier, last = lines[:-_TAIL_LINES], lines[-_TAIL_LINES:]
    # vLLM ends with a long traceback from its API process, well after the engine has printed the real cause.
    causes = [line for line in earlier if _ERROR_LINE.search(line)][-2:]
    return "\n".join([*causes, "...", *last] if causes else last)


def failure_with_log(sentence: str, tail: str) -> ServerFailed:
    return ServerFailed(f"{sentence}\nThe end of its log:\n{tail}" if tail else f"{sentence} Its log is empty.")
