"""HTTP messages: the routes and headers that are forwarded, what is read from bodies, and the gateway's own replies."""

import hashlib
import re
from http import HTTPStatus
from typing import Any, NamedTuple

import msgspec

from benchmarks.load.reply import Failure, Reply
from tuner.policies.traffic import DEADLINE, RATE_LIMITED, SERVER_ERROR, SHED, TIMEOUT, UNAVAILABLE

Header = tuple[bytes, bytes, bytes]  # Its name in lower case, its name as it came, and its value.

MAX_HEAD_BYTES = 64 * 2**10
MAX_HEADERS = 128
HOP_BY_HOP = frozenset(
    (
        b"connection",
        b"http2-settings",
        b"keep-alive",
        b"proxy-authenticate",
        b"proxy-authorization",
        b"proxy-connection",
        b"te",
        b"trailer",
        b"transfer-encoding",
        b"upgrade",
    )
)

# No part may begin with a dot or hold an escape, so that no server can read it as a way to another route.
_ONE_MODEL = re.compile(rb"/v1/models(/\w[\w.:@-]*)+")

_BYTES_PER_TOKEN = 4
_MOST_TOKENS = 10**7
_LENGTH_KEYS = ("max_completion_tokens", "max_tokens", "max_output_tokens")
_NOTHING = msgspec.Raw(b"")

_decode_top = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode

_USAGE = re.compile(rb'"(prompt|input|completion|output)_tokens"\s*:\s*(\d{1,9})\b')
_OVERLAP_BYTES = 64
_OUTPUT_EVENT = b".delta\n"
_BROKEN = ("stream_error", "truncated")


class OwnReply(NamedTuple):
    status: int
    body: bytes
    headers: bytes = b"content-type: application/json\r\n"

    def head(self) -> bytes:
        """Without the empty line that ends it."""
        phrase = HTTPStatus(self.status).phrase.encode()
        return b"HTTP/1.1 %d %s\r\n%scontent-length: %d\r\n" % (self.status, phrase, self.headers, len(self.body))


def refusal(status: int, code: str, message: str, headers: bytes = b"") -> OwnReply:
    """In the shape of OpenAI's errors, which its clients know how to show."""
    body = msgspec.json.encode({"error": {"message": message, "type": "gateway_error", "param": None, "code": code}})
    if status in (429, 503):
        headers += b"retry-after: 1\r\n"
    return OwnReply(status, body, b"content-type: application/json\r\n" + headers)


BY_REASON = {
    SHED: refusal(429, SHED, "The servers are full, so this request could not finish in time. Try again shortly."),
    RATE_LIMITED: refusal(429, RATE_LIMITED, "The rate limit has been reached. Try again shortly."),
    DEADLINE: refusal(504, DEADLINE, "No token came before the deadline."),
    TIMEOUT: refusal(504, TIMEOUT, "The server did not answer in time."),
    UNAVAILABLE: refusal(503, UNAVAILABLE, "No server can take requests now. Try again shortly."),
    SERVER_ERROR: refusal(502, SERVER_ERROR, "The server could not be reached, or broke off its reply."),
}


def passed_on(headers: list[Header], dropped: frozenset[bytes]) -> bytes:
    for name, _, value in headers:
        if name == b"connection":  # It lists further headers that are meant for this hop alone.
            dropped = dropped.union(value.lower().replace(b",", b" ").split())
    return b"".join([b"%s: %s\r\n" % (name, value) for lower, name, value in headers if lower not in dropped])


def value_of(headers: list[Header], wanted: bytes) -> bytes:
    for name, _, value in headers:
        if name == wanted:
            return value.strip()
    return b""


class Route(NamedTuple):
    method: bytes
    operation: str = ""  # As OpenTelemetry names it. Without one, a request is neither limited nor recorded.
    length_key: str = ""  # What caps a reply.
    has_choices: bool = False


_MODELS = Route(b"GET")
_ROUTES = {
    b"/v1/chat/completions": Route(b"POST", "chat", "max_tokens", True),
    b"/v1/completions": Route(b"POST", "text_completion", "max_tokens", True),
    b"/v1/responses": Route(b"POST", "chat", "max_output_tokens"),
    b"/v1/embeddings": Route(b"POST", "embeddings"),
    b"/v1/models": _MODELS,
}


def route_of(target: bytes) -> Route | None:
    path = target.partition(b"?")[0]
    return _ROUTES.get(path) or (_MODELS if _ONE_MODEL.fullmatch(path) else None)


class _Message(msgspec.Struct, gc=False):
    role: Any = None
    content: msgspec.Raw = _NOTHING


class _Body(msgspec.Struct, gc=False):
    model: Any = None
    stream: Any = False
    max_tokens: Any = None
    max_completion_tokens: Any = None
    max_output_tokens: Any = None
    messages: list[_Message] = []
    prompt: msgspec.Raw = _NOTHING
    input: msgspec.Raw = _NOTHING
    instructions: msgspec.Raw = _NOTHING
    tools: msgspec.Raw = _NOTHING
    chat_template: msgspec.Raw = _NOTHING


_decode = msgspec.json.Decoder(_Body).decode


class BodySummary(NamedTuple):
    """What the policies and the records need from a request's body. None of its text is kept."""

    model: str = ""
    streams: bool = False
    max_tokens: int = 0  # 0: it names none.
    prompt_tokens: int = 1  # An estimate, from its bytes.
    template: str = ""
    is_readable: bool = False


def read_body(body: bytes) -> BodySummary:
    """One that cannot be read goes on all the same: the server is the judge of it."""
    try:
        found = _decode(body)
    except (ValueError, RecursionError):
        return BodySummary()
    fixed = [each.content for each in found.messages if each.role in ("system", "developer")]
    fixed += [each for each in (found.instructions, found.tools, found.chat_template) if len(each)]
    size = sum([len(each.content) for each in found.messages]) + len(found.prompt) + len(found.input) + len(found.tools)
    most = found.max_completion_tokens or found.max_tokens or found.max_output_tokens
    return BodySummary(
        found.model if isinstance(found.model, str) else "",
        bool(found.stream),
        min(most, _MOST_TOKENS) if isinstance(most, int) and most > 0 else 0,
        size // _BYTES_PER_TOKEN + 1,
        hashlib.sha256(b"\n".join(map(bytes, fixed))).hexdigest()[:12] if fixed else "",
        True,
    )


def rewritten(body: bytes, *, model: str, max_tokens: int | None, length_key: str) -> bytes:
    """Every other value keeps its bytes."""
    try:
        values: dict[str, Any] = _decode_top(body)
    except (ValueError, RecursionError):
        return body
    if model:
        values["model"] = model
    if max_tokens:
        values |= dict.fromkeys([key for key in _LENGTH_KEYS if key in values] or [length_key], max_tokens)
    return msgspec.json.encode(values)


class UsageScanner:
    """For a reply that is not a stream of completions. Quotes in its text are escaped, so only real keys match."""

    __slots__ = ("_is_stream", "_tail", "first_at", "last_at", "outputs", "prompt_tokens", "usage_tokens")
    done, burst_tokens = False, 0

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


Meter = Reply | UsageScanner


def fault_in(meter: Meter, *, is_whole: bool) -> str:
    """Only its kind, since a server's error may quote the prompt. An empty or unusual stream is no fault."""
    failure = meter.close(whole=is_whole)
    return failure.kind if failure and failure.kind in _BROKEN else "" if is_whole or meter.done else "truncated"
