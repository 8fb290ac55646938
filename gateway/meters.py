"""Watches a reply go by for its timing, counts and fate."""

import re

from benchmarks.load.reply import Failure, Reply

_USAGE = re.compile(rb'"(prompt|input|completion|output)_tokens"\s*:\s*(\d{1,9})\b')
_OVERLAP_BYTES = 64
_OUTPUT_EVENT = b".delta\n"
_BROKEN = ("stream_error", "truncated")


class Scan:
    """For a reply that is not a stream of completions. Quotes in its text are escaped, so only real keys match."""

    __slots__ = ("_is_stream", "_tail", "first_at", "last_at", "outputs", "prompt_tokens", "usage_tokens")
    done = False

    def __init__(self, *, is_stream: bool) -> None:
        self._is_stream, self._tail = is_stream, b""
        self.first_at: float | None = None
        self.last_at = 0.0
        self.outputs = 0
        self.prompt_tokens: int | None = None
        self.usage_tokens: int | None = None

    def feed(self, body: bytes, at: float) -> None:
        text = self._tail + body
        for side, count in _USAGE.findall(text):
            if side in (b"prompt", b"input"):
                self.prompt_tokens = int(count)
            else:
                self.usage_tokens = int(count)
        if self._is_stream and (outputs := text.count(_OUTPUT_EVENT) - self._tail.count(_OUTPUT_EVENT)):
            self.outputs += outputs
            self.first_at, self.last_at = self.first_at or at, at
        self._tail = text[-_OVERLAP_BYTES:]

    def close(self, *, whole: bool) -> Failure | None:
        return None if whole else Failure("truncated", "")


Meter = Reply | Scan


def fault_in(meter: Meter, *, is_whole: bool) -> str:
    """Only its kind, since a server's complaint may quote the prompt. An empty or unusual stream is no fault."""
    failure = meter.close(whole=is_whole)
    return failure.kind if failure and failure.kind in _BROKEN else "" if is_whole or meter.done else "truncated"
