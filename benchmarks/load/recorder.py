"""Packs ended requests into rows, ready for the pipe to the parent."""

import math
import struct

from benchmarks.endpoint import Endpoint
from benchmarks.load.reply import Failure
from benchmarks.load.request import Request
from benchmarks.record_layout import ONE_OF_MANY, ROW_FORMAT

_pack = struct.Struct(ROW_FORMAT).pack
_MAX_MESSAGES_PER_KIND = 20


class Recorder:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._rows = bytearray()
        self._labels = {"": 0}
        self._messages: dict[str, dict[str, str]] = {}

    def add(self, request: Request, failure: Failure | None, *, ended_at: float, start_at: float) -> None:
        reply, shape, due_at = request.reply, request.shape, request.due_at
        # On a fast link the kernel's stamp and ours can cross by microseconds.
        first_at = math.nan if reply.first_at is None else max(reply.first_at, request.sent_at)
        last_at = math.nan if failure else max(reply.last_at, first_at)
        self._rows += _pack(
            due_at - start_at,
            request.sent_at - start_at,
            (ended_at if failure else last_at) - start_at,
            first_at - due_at,
            last_at - due_at,
            request.sent_at - request.released_at + request.blind_s,
            reply.prompt_tokens or shape.prompt_tokens,
            reply.usage_tokens or reply.outputs,
            shape.prompt_tokens,
            shape.output_tokens,
            self._label(failure.kind) if failure else 0,
            self._label(self._message(failure)) if failure else 0,
            self._label(shape.cohort),
            reply.usage_tokens is None,
        )

    def drain(self) -> tuple[bytes, list[str]]:
        rows, labels = bytes(self._rows), list(self._labels)
        self._rows, self._labels = bytearray(), {"": 0}
        return rows, labels

    def _label(self, text: str) -> int:
        return self._labels.setdefault(text, len(self._labels))

    def _message(self, failure: Failure) -> str:
        known = self._messages.setdefault(failure.kind, {})
        if failure.message not in known:
            if len(known) >= _MAX_MESSAGES_PER_KIND:
                return ONE_OF_MANY
            known[failure.message] = self._endpoint.redact(failure.message)
        return known[failure.message]
