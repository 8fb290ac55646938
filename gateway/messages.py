"""HTTP messages: the routes and headers that are forwarded, what is read from bodies, and the gateway's own replies."""

import hashlib
import re
from http import HTTPStatus
from itertools import pairwise
from typing import Any, NamedTuple
from zlib import crc32

import msgspec

from benchmarks.load.reply import Failure, Reply
from tuner.policies.traffic import DEADLINE, RATE_LIMITED, SERVER_ERROR, SHED, TIMEOUT, UNAVAILABLE, Prefix

Header = tuple[bytes, bytes, bytes]  # Its name in lower case, its name as it came, and its value.

MAX_HEAD_BYTES = 64 * 2**10
MAX_HEADERS = 128
HOP_BY_HOP = frozenset(
    b"connection http2-settings keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer "
    b"transfer-encoding upgrade".split()
)

# No part may begin with a dot or hold an escape, so that no server can read it as a way to another route.
_ONE_MODEL = re.compile(rb"/v1/models(/\w[\w.:@-]*)+")
_ONE_RESPONSE = re.compile(rb"/v1/responses/(\w[\w.:@-]*)(/cancel)?")
KEYED_PATHS = (b"/v1/", b"/v2/", b"/inference/", b"/cohere/")  # vLLM's --api-key guards no others.
_ANTHROPIC_ERRORS = {400: "invalid_request", 401: "authentication", 404: "not_found", 429: "rate_limit"}
_ANTHROPIC_ERRORS |= {503: "overloaded", 504: "timeout"}

_BYTES_PER_TOKEN = 4
_MOST_TOKENS = 10**7
_LENGTH_KEYS = ("max_completion_tokens", "max_tokens", "max_output_tokens")
_NOTHING = msgspec.Raw(b"")
_BLOCK_BYTES, _MOST_BLOCKS, _MOST_PARTS = 1024, 64, 4096
_BILLING = re.compile(rb'"x-anthropic-billing-header[^"]*')  # New in each request. vLLM leaves it out of the prompt.

_decode_top = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode

_USAGE = re.compile(rb'"(prompt|input|completion|output|cached|cache_\w{4,8}_input)_tokens"\s*:\s*(\d{1,9})\b')
_OVERLAP_BYTES = 64
_OPENINGS = ("content_block_start", "response.output_item.added")
_ENDINGS = ("message_stop", "message-end", "response.completed", "response.incomplete", "response.failed")
_BROKEN = ("stream_error", "truncated")


class OwnReply(NamedTuple):
    status: int
    body: bytes
    headers: bytes = b"content-type: application/json\r\n"

    def head(self) -> bytes:
        """Without the empty line that ends it."""
        phrase = HTTPStatus(self.status).phrase.encode()
        return b"HTTP/1.1 %d %s\r\n%scontent-length: %d\r\n" % (self.status, phrase, self.headers, len(self.body))

    def for_target(self, target: bytes) -> "OwnReply":
        """Anthropic's clients know another shape of error."""
        if self.status < 400 or not target.startswith(b"/v1/messages"):
            return self
        kind = _ANTHROPIC_ERRORS.get(self.status, "api" if self.status >= 500 else "invalid_request")
        error = msgspec.json.decode(self.body)["error"] | {"type": f"{kind}_error"}
        return self._replace(body=msgspec.json.encode({"type": "error", "error": error}))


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


class WholeReply(Reply):
    """One that is not streamed. Quotes in its text are escaped, so only real keys match."""

    _tail, _counts = b"", dict[bytes, int]()

    def feed(self, body: bytes, at: float) -> None:
        self._read_usage(text := self._tail + body)
        self._tail = text[-_OVERLAP_BYTES:]

    def close(self, *, whole: bool) -> Failure | None:
        return None if whole else Failure("truncated", "")

    def _read_usage(self, text: bytes) -> None:
        if found := _USAGE.findall(text):
            count = (counts := self._counts | {name: int(count) for name, count in found}).get
            self._counts, self.usage_tokens = counts, count(b"completion", count(b"output"))
            self.cached_tokens = count(b"cached", count(b"cache_read_input", self.cached_tokens))
            apart = count(b"cache_read_input", 0) + count(b"cache_creation_input", 0)  # Anthropic's input omits them.
            self.prompt_tokens = min(count(b"prompt", count(b"input", 0) + apart), _MOST_TOKENS) or None


class _Part(msgspec.Struct, gc=False):
    type: Any = None
    status: Any = None
    finish_reason: Any = None
    token_ids: Any = None
    index: int = 0


class _Event(msgspec.Struct, gc=False):
    type: str = ""
    error: Any = None
    delta: _Part | str | None = None
    content_block: _Part | None = None
    item: _Part | None = None
    response: _Part | None = None
    choices: list[_Part] = []


_decode_event = msgspec.json.Decoder(_Event).decode


class EventReply(WholeReply):
    """Reads the events of Anthropic, Cohere and Responses, and token ids, as the chunks that they stand for."""

    feed, close = Reply.feed, Reply.close

    def _take(self, event_type: bytes, data: bytes, at: float) -> None:
        try:
            event = _decode_event(data)
        except (ValueError, RecursionError):
            return super()._take(event_type, data, at)
        kind, self._saw_event = event.type or event_type.decode(errors="replace"), True
        part = event.response or event.content_block or event.item or event.delta
        part = part if isinstance(part, _Part) else _Part()
        is_call = kind == "tool-call-start" or (kind in _OPENINGS and part.type in ("tool_use", "function_call"))
        if is_call or (kind.endswith("delta") and kind != "message_delta" and part.type != "signature_delta"):
            return super()._take(b"", b'{"choices":[{"text":"x"}]}', at)
        for each in event.choices:
            choice = {"index": each.index, "text": "x" if each.token_ids else None, "finish_reason": each.finish_reason}
            super()._take(b"", msgspec.json.encode({"choices": [choice]}), at)
        self._read_usage(data)
        has_failed = part.finish_reason == "ERROR" or part.status in ("failed", "cancelled")
        if event.error or kind in ("error", "response.failed") or (kind in _ENDINGS and has_failed):
            self.fail("stream_error", "")
        elif kind in _ENDINGS:
            self.gaps.finish(at, 0)
            self.done = True


class Route(NamedTuple):
    operation: str = ""  # OpenTelemetry's name, if it has one. Without any, a request is neither limited nor recorded.
    length_key: str = ""  # What caps a reply.
    stream: type[Reply] = Reply
    method: bytes = b"POST"


GENERATING = ("chat", "text_completion", "generate_content")
REALTIME = Route(method=b"GET")  # A WebSocket.
ROUTES = {
    b"/v1/chat/completions": Route("chat", "max_tokens"),
    b"/v1/completions": Route("text_completion", "max_tokens"),
    b"/v1/responses": Route("chat", "max_output_tokens", EventReply),
    b"/inference/v1/generate": Route("text_completion", "", EventReply),
    b"/invocations": Route("generate_content", "max_tokens"),
    b"/v1/chat/completions/batch": Route("batch"),
    b"/v1/audio/transcriptions": Route("transcription"),
    b"/v1/audio/translations": Route("translation"),
    b"/v1/models": Route(method=b"GET"),
    **dict.fromkeys((b"/v1/messages", b"/cohere/v2/chat"), Route("chat", "max_tokens", EventReply)),
    **dict.fromkeys((b"/v1/embeddings", b"/v2/embed", b"/pooling"), Route("embeddings")),
    **dict.fromkeys((b"/classify", b"/v1/systemone"), Route("classify")),
    **dict.fromkeys((b"/score", b"/v1/score", b"/generative_scoring"), Route("score")),
    **dict.fromkeys((b"/rerank", b"/v1/rerank", b"/v2/rerank"), Route("rerank")),
    **dict.fromkeys((b"/tokenize", b"/detokenize", b"/v1/messages/count_tokens"), Route()),
    **{b"/v1/%s/render" % each: Route() for each in (b"chat/completions", b"completions", b"messages", b"responses")},
    **dict.fromkeys(
        (b"/v1/chat/completions/derender", b"/v1/completions/derender", b"/cohere/v2/chat/render"), Route()
    ),
}


def route_of(target: bytes) -> Route | None:
    if route := ROUTES.get(path := target.partition(b"?")[0]):
        return route
    if path == b"/v1/realtime":
        return REALTIME
    if match := _ONE_RESPONSE.fullmatch(path):
        return Route(stream=EventReply, method=b"POST" if match[2] else b"GET")
    return ROUTES[b"/v1/models"] if _ONE_MODEL.fullmatch(path) else None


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
    system: msgspec.Raw = _NOTHING
    token_ids: msgspec.Raw = _NOTHING
    cache_salt: Any = None
    previous_response_id: Any = None
    background: Any = False


_decode = msgspec.json.Decoder(_Body).decode


class BodySummary(NamedTuple):
    """What the policies and the records need from a request's body. None of its text is kept."""

    model: str = ""
    streams: bool = False
    max_tokens: int = 0  # 0: it names none.
    prompt_tokens: int = 1  # An estimate, from its bytes.
    template: str = ""
    is_readable: bool = False
    is_deferred: bool = False  # Its reply is fetched later.
    stored_id: str = ""  # Of the stored response that it names.
    prefix: Prefix = ()
    opening: int | None = None  # A key for its first message, which every turn of a session has.


def read_body(target: bytes, body: bytes, *, with_prefix: bool) -> BodySummary:
    """One that cannot be read goes on all the same: the server is the judge of it."""
    if (path := target.partition(b"?")[0]) not in ROUTES and (match := _ONE_RESPONSE.fullmatch(path)):
        return BodySummary(stored_id=match[1].decode())
    try:
        found = _decode(body)
    except (ValueError, RecursionError):
        return BodySummary()
    system = _BILLING.sub(b"", found.system)
    fixed: list[Any] = [each.content for each in found.messages if each.role in ("system", "developer")]
    first = next((each.content for each in found.messages if each.role == "user"), found.prompt or found.input)
    fixed += filter(len, (found.instructions, found.tools, found.chat_template, system))
    parts: list[Any] = [found.tools, system, found.instructions, *[each.content for each in found.messages]]
    parts += found.prompt, found.input, found.token_ids
    is_session = with_prefix or (len(found.messages) > 2 and any(each.role == "assistant" for each in found.messages))
    most = found.max_completion_tokens or found.max_tokens or found.max_output_tokens
    return BodySummary(
        found.model if isinstance(found.model, str) else "",
        bool(found.stream),
        min(most, _MOST_TOKENS) if isinstance(most, int) and most > 0 else 0,
        sum(map(len, parts)) // _BYTES_PER_TOKEN + 1,
        hashlib.sha256(b"\n".join(map(bytes, fixed))).hexdigest()[:12] if fixed else "",
        True,
        bool(found.background and not found.stream),
        found.previous_response_id if isinstance(found.previous_response_id, str) else "",
        _prefix_of(parts, crc32(ascii((found.model, found.cache_salt)).encode())) if with_prefix else (),
        crc32(memoryview(first)[: _BLOCK_BYTES * 4]) if is_session else None,
    )


def _prefix_of(parts: list[Any], key: int) -> Prefix:
    """A stretch ends with each message, and within a long one, whose start others may share."""
    prefix = []
    for part in parts[:_MOST_PARTS]:
        view = memoryview(part)
        ends = [*range(0, len(view), _BLOCK_BYTES)[:_MOST_BLOCKS], len(view)]
        for start, end in pairwise(ends):
            prefix.append((key := crc32(view[start:end], key), (end - start) // _BYTES_PER_TOKEN))
    return prefix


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


def fault_in(meter: Reply, *, is_whole: bool) -> str:
    """Only its kind, since a server's error may quote the prompt. An empty or unusual stream is no fault."""
    failure = meter.close(whole=is_whole)
    return failure.kind if failure and failure.kind in _BROKEN else "" if is_whole or meter.done else "truncated"
