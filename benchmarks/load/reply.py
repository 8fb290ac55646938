"""Reads one OpenAI chat or completions stream, and keeps its timing, counts and fate, and its text if asked."""

import math
import zlib
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import msgspec

from benchmarks.record_layout import BURST_GAP_S, NOT_KNOWN, gap_bin
from benchmarks.server_info import error_text

MAX_EVENT_BYTES = 4 * 2**20

_CR, _LF = b"\r\n"
_BOM = b"\xef\xbb\xbf"
_KEPT_BODY_BYTES = 4096
_MAX_COUNT = 2**31 - 1
_MOST_TOKENS_A_STEP = 8  # With speculative decoding.
_PROMPT_READ_S = 0.002  # Chunks that were read together, and this soon, came together.
_MOST_CHOICES = 255
_TEXTS = ("content", "reasoning", "reasoning_content", "refusal")


class EventParser:
    """Server-sent events, as WHATWG defines them, from bytes split anywhere. One that is cut short is never given."""

    __slots__ = ("_after_cr", "_data", "_line", "_size", "_started", "_type", "is_between_events")

    def __init__(self) -> None:
        self._line = b""
        self._data: list[bytes] = []
        self._type = b""
        self._size = 0
        self._started = self._after_cr = self.is_between_events = False

    def feed(self, chunk: bytes) -> list[tuple[bytes, bytes]]:
        """Each event's type and data."""
        if not chunk:
            return []
        if self._after_cr and chunk.startswith(b"\n"):
            chunk = chunk[1:]
        self._after_cr = chunk.endswith(b"\r")
        *lines, self._line = (self._line + chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")).split(b"\n")
        if lines and not self._started:
            self._started = True
            lines[0] = lines[0].removeprefix(_BOM)
        events = []
        for line in lines:
            if line:
                self._take_field(line)
                continue
            if self._data:
                events.append((self._type, b"\n".join(self._data)))
            self._data, self._type, self._size = [], b"", 0
        if self._size + len(self._line) > MAX_EVENT_BYTES:
            raise BufferError(f"An event grew past {MAX_EVENT_BYTES // 2**20} MiB without ending.")
        self.is_between_events = not (self._line or self._data or self._type or self._after_cr)
        return events

    def _take_field(self, line: bytes) -> None:
        name, _, value = line.partition(b":")
        value = value.removeprefix(b" ")
        if name == b"event":
            self._type = value
        elif name in (b"data", b"error"):  # Some llama.cpp releases report a failure in a field of that name.
            self._data.append(value)
            self._size += len(value) + 1
            if name == b"error":
                self._type = name


class _Delta(msgspec.Struct, gc=False):
    role: Any = None
    content: Any = None
    reasoning: Any = None
    reasoning_content: Any = None
    refusal: Any = None
    tool_calls: Any = None
    function_call: Any = None
    audio: Any = None


class _Details(msgspec.Struct, gc=False):
    reasoning_tokens: int | None = None
    cached_tokens: int | None = None


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None


class _Choice(msgspec.Struct, gc=False):
    index: int | None = None
    delta: _Delta | None = None
    text: str | None = None
    finish_reason: str | None = None
    usage: _Usage | None = None  # Where Moonshot puts it.


class _Chunk(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    object: Any = None
    x_groq: "_Chunk | None" = None  # Where Groq puts the usage.


_decode = msgspec.json.Decoder(_Chunk, strict=False).decode


class Failure(NamedTuple):
    kind: str
    message: str


@dataclass(slots=True, eq=False)
class Gaps:
    """The times between a reply's chunks of output, as a histogram, so that a long reply needs no more memory."""

    counts: dict[int, int] = field(default_factory=dict)  # By `gap_bin`.
    longest_s: float = math.nan
    longest_ended_at: float = math.nan
    last_at: dict[int, float] = field(default_factory=dict)  # Of each choice that is under way.

    def add(self, at: float, choice: int = 0) -> None:
        before, self.last_at[choice] = self.last_at.get(choice), at
        if before is not None:
            gap_s = at - before if at > before else 0.0
            each = gap_bin(gap_s)
            self.counts[each] = self.counts.get(each, 0) + 1
            if not gap_s <= self.longest_s:
                self.longest_s, self.longest_ended_at = gap_s, at

    def copy(self) -> Self:
        return replace(self, counts=self.counts.copy(), last_at=self.last_at.copy())

    def forget(self, gap_s: float, count: int) -> None:
        if (left := self.counts.pop(gap_bin(gap_s), 0) - count) > 0:
            self.counts[gap_bin(gap_s)] = left

    def wait_until(self, at: float) -> None:
        """A wait that no output ends is no ITL, but it can be the longest gap."""
        if self.last_at and not (gap_s := max(at - min(self.last_at.values()), 0.0)) <= self.longest_s:
            self.longest_s, self.longest_ended_at = gap_s, at

    def finish(self, at: float, choice: int) -> None:
        if self.counts:
            self.wait_until(at)
        self.last_at.pop(choice, None)


@dataclass(slots=True, eq=False, repr=False)
class Reply:
    http_status: int = 200
    done: bool = False  # [DONE] came, or a failure did: nothing after it counts.
    failure: Failure | None = None
    first_at: float | None = None
    last_at: float = 0.0
    outputs: int = 0  # Chunks that held generated output.
    blanks: int = 0  # Chunks of empty text, which may be tokens.
    gap_lag_s: float = 0.0  # By how much a gap may be too long, because we were busy.
    prompt_tokens: int | None = None
    usage_tokens: int | None = None
    cached_tokens: int = NOT_KNOWN
    choices: int = 1
    gaps: Gaps = field(default_factory=Gaps)
    message: dict[str, Any] | None = None  # Given a dict, it assembles there what its first choice says.
    _calls: dict[str, dict[str, Any]] | None = None  # The message's tool calls, by the index in their deltas.
    _gaps_with_blanks: Gaps | None = None  # Whether blank chunks were tokens shows only at the end.
    _parser: EventParser = field(default_factory=EventParser)
    _body: bytes = b""
    _finish_reason: str | None = None
    _first_blank_at: float = 0.0
    _last_blank_at: float = 0.0
    _saw_event: bool = False
    _is_flowing: bool = False  # Past its first event, and between two.
    _usage: _Usage | None = None
    _saw_other_output: bool = False  # Such as reasoning.
    _characters: int = 0
    _burst_outputs: int = 0  # The first chunk, and those that came with it.
    _burst_characters: int = 0

    @property
    def burst_tokens(self) -> int:
        """Later tokens that came with the first, as behind a proxy that buffers. Chunks hold tokens by their length."""
        tokens, chunks = self.usage_tokens or self.outputs, self._burst_outputs
        by_length = round(tokens * self._burst_characters / max(self._characters, 1))
        count = min(max(by_length, chunks), tokens - (self.outputs - chunks))
        return max(count - 1, 0) if chunks > 1 or count > _MOST_TOKENS_A_STEP else 0

    def feed(self, body: bytes, at: float) -> None:
        # Nearly every read is exactly one event of one line.
        data = body[6:-2]
        if self._is_flowing and body[:6] == b"data: " and body[-2:] == b"\n\n" and _LF not in data and _CR not in data:
            return self._take(b"", data, at)
        if not self._saw_event:
            self._body += body[: _KEPT_BODY_BYTES - len(self._body)]
            if self.http_status != 200:
                return
        try:
            for event_type, data in self._parser.feed(body):
                self._take(event_type, data, at)
        except BufferError as error:
            self.fail("malformed", str(error))
        self._is_flowing = self._saw_event and self._parser.is_between_events

    def read_late(self, blind_s: float, *, merged: int, waited_s: float) -> None:
        """After `waited_s`, chunks got the time of a later one, and may have come up to `blind_s` before it."""
        self.gap_lag_s = max(self.gap_lag_s, blind_s)
        for gaps in filter(None, (self.gaps, self._gaps_with_blanks)) if blind_s > _PROMPT_READ_S else ():
            gaps.forget(0.0, merged)
            gaps.forget(waited_s, waited_s < 2 * blind_s)  # A stall that we mostly watched is real.

    def forget_gaps(self) -> None:
        self.gap_lag_s = 0.0
        for gaps in filter(None, (self.gaps, self._gaps_with_blanks)):
            gaps.counts, gaps.longest_s, gaps.longest_ended_at = {}, math.nan, math.nan

    def close(self, *, whole: bool) -> Failure | None:
        """Settles the outcome. `whole` says that HTTP's own framing ended properly."""
        if self.http_status != 200:
            return Failure(f"http_{self.http_status}", error_text(self._body) or "The response had no body.")
        if self.failure:
            return self.failure
        if whole and not self._saw_event:
            if self._body.removeprefix(_BOM).lstrip().startswith((b"{", b"<")):
                return Failure("not_a_stream", f"The response is not an event stream: {error_text(self._body)}")
            return Failure("empty", "The stream held no event.")
        if not (self.done or (whole and self._finish_reason)):
            how = "ended with neither a finish reason nor [DONE]" if whole else "was cut off before its end"
            return Failure("truncated", f"The stream {how}.")
        self._count_blank_tokens()
        self._leave_out_hidden_reasoning()
        return Failure("empty", "The stream held no generated output.") if self.first_at is None else None

    def _take(self, event_type: bytes, data: bytes, at: float) -> None:
        if self.done:
            return
        self._saw_event = True
        if event_type == b"error":
            return self.fail("stream_error", error_text(data))
        try:
            chunk = _decode(data)
        except (ValueError, RecursionError):
            return self._take_other(event_type, data, at)
        if chunk.error or chunk.object == "error":
            return self.fail("stream_error", error_text(data))
        usage = chunk.usage
        for choice in chunk.choices or ():
            delta, index = choice.delta, min(choice.index, _MOST_CHOICES - 1) if choice.index else 0
            if index >= self.choices:
                self.choices = index + 1
            if self.message is not None and not index:
                self._keep(self.message, delta or _Delta(content=choice.text))
            text = choice.text if delta is None else delta.content
            if text or (delta is not None and self._holds_other_output(delta)) or self._usage_grew(usage, choice):
                self._characters += len(text) if type(text) is str and text else 1
                if self._burst_outputs == self.outputs and (not self.outputs or at - self.last_at < BURST_GAP_S):
                    self._burst_outputs, self._burst_characters = self.outputs + 1, self._characters
                self.outputs += 1
                self.last_at = at
                if self.first_at is None:
                    self.first_at = at
                self.gaps.add(at, index)
                if self._gaps_with_blanks:
                    self._gaps_with_blanks.add(at, index)
            elif text == "" and (delta is None or not delta.role):
                self._first_blank_at = self._first_blank_at if self.blanks else at
                self._last_blank_at = at
                self.blanks += 1
                self._gaps_with_blanks = self._gaps_with_blanks or self.gaps.copy()
                self._gaps_with_blanks.add(at, index)
            if choice.finish_reason:
                for gaps in filter(None, (self.gaps, self._gaps_with_blanks)):
                    gaps.finish(at, index)
                self._finish_reason = choice.finish_reason
                usage = usage or choice.usage or (chunk.x_groq.usage if chunk.x_groq else None)
                if choice.finish_reason in ("error", "abort"):
                    self.fail("stream_error", f"The server ended the reply with finish reason {choice.finish_reason}.")
        if usage is not None:
            self._usage = usage
            if usage.completion_tokens and 0 < usage.completion_tokens <= _MAX_COUNT:
                self.usage_tokens = usage.completion_tokens
            if usage.prompt_tokens and 0 < usage.prompt_tokens <= _MAX_COUNT:
                self.prompt_tokens = usage.prompt_tokens
            details = usage.prompt_tokens_details
            if details and details.cached_tokens is not None and 0 <= details.cached_tokens <= _MAX_COUNT:
                self.cached_tokens = details.cached_tokens

    def _keep(self, message: dict[str, Any], delta: _Delta) -> None:
        _merge(message, {name: getattr(delta, name) for name in _TEXTS})
        self._calls = self._calls or {}
        for part in delta.tool_calls if isinstance(delta.tool_calls, list) else ():
            if isinstance(part, dict):
                call = self._calls.get(index := str(part.pop("index", 0)))
                if call is None or part.get("id") not in (None, "", call.get("id")):  # Some give every call index 0.
                    call = self._calls[index] = {}
                    message.setdefault("tool_calls", []).append(call)
                _merge(call, part)

    def _take_other(self, event_type: bytes, data: bytes, at: float) -> None:
        repaired = data.decode(errors="replace").encode()  # The specification replaces bytes that are not UTF-8.
        if repaired != data:
            self._take(event_type, repaired, at)
        elif data.strip() == b"[DONE]":
            self.done = True
        elif data.strip() and event_type in (b"", b"message"):  # Other types, such as pings, are not for us.
            self.fail("malformed", f"An event is not an OpenAI chunk: {error_text(data)}")

    def _holds_other_output(self, delta: _Delta) -> bool:
        reasoning = delta.reasoning or delta.reasoning_content
        holds = bool(reasoning or delta.tool_calls or delta.function_call or delta.refusal or delta.audio)
        self._saw_other_output |= holds
        return holds

    def _usage_grew(self, usage: _Usage | None, choice: _Choice) -> bool:
        """Special tokens and partial characters have no text, but running usage shows them."""
        if usage is None or not usage.completion_tokens:
            return False
        if self.usage_tokens is None:  # A lone total on the closing chunk says nothing about that chunk.
            return not choice.finish_reason and usage.completion_tokens > self.outputs
        return usage.completion_tokens > self.usage_tokens

    def _count_blank_tokens(self) -> None:
        """Without running usage, chunks of empty text were tokens if the total needs exactly them."""
        if not self.blanks or self.usage_tokens != self.outputs + self.blanks:
            return
        if self._gaps_with_blanks and (self.outputs or self._finish_reason == "length"):
            self.gaps = self._gaps_with_blanks
            self.first_at = self._first_blank_at if self.first_at is None else min(self.first_at, self._first_blank_at)
            self.last_at = max(self.last_at, self._last_blank_at)

    def _leave_out_hidden_reasoning(self) -> None:
        """Tokens that are never streamed come before the first that is, so counting them would flatter TPOT."""
        details = self._usage.completion_tokens_details if self._usage else None
        if details and self.usage_tokens and not self._saw_other_output:
            streamed = self.usage_tokens - (details.reasoning_tokens or 0)
            if self.outputs <= streamed < self.usage_tokens:
                self.usage_tokens = streamed

    def fail(self, kind: str, message: str) -> None:
        if not self.done:
            self.failure, self.done = Failure(kind, message), True


def _merge(whole: dict[str, Any], part: dict[str, Any]) -> None:
    for name, value in part.items():
        held = whole.get(name)
        if isinstance(held, dict) and isinstance(value, dict):
            _merge(held, value)
        elif isinstance(held, str) and isinstance(value, str) and (name in _TEXTS or name == "arguments"):
            whole[name] += value
        elif value is not None and not held:
            whole[name] = value


class Inflater:
    """Feeds a reply whose body a proxy has compressed, although it was asked not to."""

    def __init__(self, reply: Reply, encoding: bytes) -> None:
        self._reply, self._encoding = reply, encoding
        self._stream: Any = None

    def feed(self, body: bytes, at: float) -> None:
        if self._stream is None:
            has_header = body[0] == 0x1F or body[0] & 0x0F == zlib.DEFLATED  # "deflate" is sent with and without one.
            self._stream = zlib.decompressobj(32 + zlib.MAX_WBITS if has_header else -zlib.MAX_WBITS)
        try:
            while body and not self._reply.done:
                self._reply.feed(self._stream.decompress(body, MAX_EVENT_BYTES), at)
                body = self._stream.unconsumed_tail
                if self._stream.eof:  # Some compress each event by itself.
                    body, self._stream = self._stream.unused_data, zlib.decompressobj(32 + zlib.MAX_WBITS)
        except zlib.error:
            encoding = error_text(self._encoding)
            self._reply.fail("malformed", f"The response is encoded as {encoding}, and is not valid gzip or deflate.")
