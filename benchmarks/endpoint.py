"""Where a server is, and what it takes to be let in."""

import re
import ssl
from urllib.parse import urlsplit

import msgspec

from benchmarks.errors import BadInput

_ROUTE_SUFFIX = re.compile(r"/v1(/models|/completions|/chat/completions)?$")
_HEADER_NAME = re.compile(r"[!#$%&'*+\-.^_`|~0-9A-Za-z]+")
_HEADER_VALUE = re.compile(r"[\x20-\x7e]*")
_FRAMING_HEADERS = {"content-length", "transfer-encoding", "connection", "content-type", "accept-encoding"}
_SHORTEST_SECRET = 4
_TELLING_PREFIX = 6


class Endpoint(msgspec.Struct, frozen=True, kw_only=True):
    url: str  # As `normalise_url` returns it.
    api_key: str = ""
    headers: dict[str, str] = {}
    ca_pem: str = ""
    is_tunnelled: bool = False  # Through SSH, whose delay counts in every latency.
    parent_pid: int | None = None  # Of a server that was launched on this machine: all its processes are below that.

    def __repr__(self) -> str:
        return f"Endpoint({self.url})"

    def request_headers(self) -> dict[str, str]:
        bearer = {"authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        return bearer | {name.lower(): value for name, value in self.headers.items()}

    def ssl_context(self) -> ssl.SSLContext:
        return trusting(self.ca_pem)

    def redact(self, text: str) -> str:
        """Servers echo what they were sent, so their words pass through here before they are kept."""
        return redact(text, [self.api_key, *(value.rpartition(" ")[2] for value in self.headers.values())])


def redact(text: str, secrets: list[str]) -> str:
    for secret in secrets:
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "***")
            cut_at = text.find(secret[:_TELLING_PREFIX])  # The text may have been cut short inside the secret.
            if cut_at >= 0 and secret.startswith(text[cut_at:]):
                text = text[:cut_at] + "***"
    return text


def trusting(ca_pem: str) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cadata=ca_pem or None)
    except (ssl.SSLError, TypeError, ValueError):
        raise BadInput(
            "The CA certificate cannot be read. Give PEM text, which starts with -----BEGIN CERTIFICATE-----.",
            field="ca_pem",
        ) from None


def normalise_url(text: str) -> str:
    """The server's root, from the URL of the root, of /v1, or of a route under it."""
    text = text.strip()
    try:
        parts = urlsplit(text if "://" in text else f"http://{text}")
        sound = parts.scheme in ("http", "https") and bool((parts.hostname or "").encode("idna")) and parts.port != 0
    except ValueError:
        sound = False
    if "@" in text or "?" in text:
        raise BadInput("The URL holds a login or a query. Give the bare URL, and the key apart from it.", field="url")
    if not sound or not re.fullmatch(r"[\x21-\x7e]+", text):
        raise BadInput(f"{text!r} is not a server's URL. Write one such as http://gpu-host:8000.", field="url")
    return f"{parts.scheme}://{parts.netloc.lower()}{_ROUTE_SUFFIX.sub('', parts.path.rstrip('/'))}"


def check_api_key(key: str) -> str:
    if not _HEADER_VALUE.fullmatch(key.strip()):
        raise BadInput("The API key holds a line break or a non-ASCII character. Paste it again.", field="api_key")
    return key.strip()


def parse_headers(lines: list[str]) -> dict[str, str]:
    headers = {}
    for number, line in enumerate(filter(str.strip, lines), 1):
        name, colon, value = (part.strip() for part in line.partition(":"))
        if not (colon and _HEADER_NAME.fullmatch(name) and _HEADER_VALUE.fullmatch(value)):
            raise BadInput(f"Header {number} is not valid. Write 'Name: value' on one line, in ASCII.", field="headers")
        if name.lower() in _FRAMING_HEADERS:
            raise BadInput(f"tailtuner sets the {name} header itself. Leave it out.", field="headers")
        headers[name] = value
    return headers
