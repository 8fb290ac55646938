"""HTTP heads: what is passed on, and the gateway's own replies."""

from http import HTTPStatus
from typing import NamedTuple

import msgspec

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
