"""The HTTP client for any URL that a user gave, and small requests to a server that cannot hang or flood us."""

import codecs
import concurrent.futures
import contextlib
import os
import ssl
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit
from urllib.request import proxy_bypass

import httpcore
import httpx
import msgspec

from benchmarks.addresses import allowed_addresses
from benchmarks.endpoint import Endpoint, api_prefixes
from benchmarks.errors import Stopped
from benchmarks.server_info import says_busy

CONTROL_TIMEOUT_S = 5.0

_DEFAULT_LIMITS = httpx.Limits(max_connections=100, max_keepalive_connections=20)
_MAX_BODY_BYTES = 32 * 2**20
_REDIRECTS = (301, 302, 307, 308)
_MOST_REDIRECTS = 5
_BUSY_PATIENCE_S = 10.0
_FIRST_PAUSE_S = 0.1
_LONGEST_PAUSE_S = 1.0
_PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY")

T = TypeVar("T")


class _CheckingBackend(httpcore.SyncBackend):
    def connect_tcp(self, host: str, port: int, *arguments: Any, **options: Any) -> httpcore.NetworkStream:
        try:
            *others, last = (each[4][0] for each in allowed_addresses(host, port))
        except OSError as error:
            raise httpcore.ConnectError(str(error)) from error
        for address in others:  # A name such as localhost has several, and the server may listen on only one.
            with contextlib.suppress(httpcore.ConnectError, httpcore.ConnectTimeout):
                return super().connect_tcp(address, port, *arguments, **options)
        return super().connect_tcp(last, port, *arguments, **options)


def guarded_client(
    *, verify: ssl.SSLContext | bool = True, limits: httpx.Limits = _DEFAULT_LIMITS, **options: Any
) -> httpx.Client:
    """Checks the address of each connection, follows no redirect, and ignores proxy variables."""
    transport = httpx.HTTPTransport(verify=verify, limits=limits, trust_env=False)
    transport._pool._network_backend = _CheckingBackend()  # httpx does not pass this option of httpcore's on.
    return httpx.Client(transport=transport, trust_env=False, follow_redirects=False, **options)


def ignored_proxy_note(url: str) -> str:
    """A sentence to add to a failed connection's message, if other programs here would have gone through a proxy."""
    names = sorted(name for name, value in os.environ.items() if value and name.upper() in _PROXY_VARIABLES)
    if not names or proxy_bypass(urlsplit(url).netloc):
        return ""
    return f" tailtuner ignored {' and '.join(names)}: it connects directly, so run it where it can reach that address."


class Answer(NamedTuple):
    status: int
    body: bytes
    route: str = ""  # The path and query that answered, after any redirects.
    moved_to: str = ""  # Of a redirect that was not followed, without its query.

    @property
    def is_busy(self) -> bool:
        return says_busy(self.status, self.body)

    @property
    def may_be_misrouted(self) -> bool:
        """For a route that they lack, some proxies refuse the key, and some serve a web page."""
        is_page = self.status == 200 and self.body.lstrip().startswith(b"<")
        return is_page or self.status in (401, 403, 404, 405) or 300 <= self.status < 400

    def json(self) -> Any:
        """None unless it is a success that holds JSON."""
        try:
            return msgspec.json.decode(self.body) if self.status == 200 else None
        except ValueError:
            return None

    def json_object(self) -> dict[str, Any]:
        return value if isinstance(value := self.json(), dict) else {}


def control_client(endpoint: Endpoint) -> httpx.Client:
    """Ignores proxy variables, as the load does, so that both take the same path."""

    def add_query(request: httpx.Request) -> None:
        request.url = request.url.copy_with(raw_path=endpoint.with_query(request.url.raw_path.decode()).encode())

    return guarded_client(
        base_url=endpoint.url,
        headers={"cache-control": "no-store"} | endpoint.request_headers(),
        verify=endpoint.ssl_context() if endpoint.url.startswith("https:") else False,
        limits=httpx.Limits(max_keepalive_connections=0),
        event_hooks={"request": [add_query] if endpoint.query else []},
    )


def ask(
    client: httpx.Client, path: str, body: Any = None, *, method: str = "POST", timeout_s: float = CONTROL_TIMEOUT_S
) -> Answer:
    """Follows redirects within the origin only, so that no other server is sent the key.

    httpx's own timeout is for each read, which a server that drips bytes never trips.
    """
    give_up_at, url = time.monotonic() + timeout_s, httpx.URL(path)
    for _ in range(1 + _MOST_REDIRECTS):
        content = bytearray()
        try:
            with client.stream("GET" if body is None else method, url, json=body, timeout=timeout_s) as response:
                for piece in response.iter_bytes():
                    content += piece
                    if time.monotonic() > give_up_at or len(content) > _MAX_BODY_BYTES:
                        raise httpx.ReadTimeout("The response did not end.")
        except httpx.InvalidURL:
            raise httpx.RemoteProtocolError("It redirects to something that is not a server's URL.") from None
        asked = response.url
        answer = Answer(response.status_code, bytes(content).removeprefix(codecs.BOM_UTF8), asked.raw_path.decode())
        if answer.status not in _REDIRECTS or not response.next_request:
            return answer
        url = response.next_request.url.copy_with(userinfo=b"")
        if (url.scheme, url.netloc) != (asked.scheme, asked.netloc):
            break
    return answer._replace(moved_to=str(url.copy_with(query=None, fragment=None))[:200])


def ask_api(client: httpx.Client, route: str, body: Any = None, *, timeout_s: float = CONTROL_TIMEOUT_S) -> Answer:
    """Asks for one of OpenAI's routes, such as /models, which a server may have with or without /v1."""
    likely, other = api_prefixes(str(client.base_url))
    first = ask(client, likely + route, body, timeout_s=timeout_s)
    with contextlib.suppress(httpx.HTTPError):
        # Where the models are listed, the API is. Beside it, llama.cpp has a /completions that is not OpenAI's.
        if first.may_be_misrouted and (route == "/models" or not ask(client, f"{likely}/models").json()):
            second = ask(client, other + route, body, timeout_s=timeout_s)
            if not second.may_be_misrouted or (first.status == 404 and second.status in (401, 403)):
                return second
    return first


def once_free(asking: Callable[[], Answer]) -> Answer:
    """Asks again while the server says that it is busy, for a while."""
    give_up_at, pause_s = time.monotonic() + _BUSY_PATIENCE_S, _FIRST_PAUSE_S
    while (answer := asking()).is_busy and time.monotonic() + pause_s < give_up_at:
        time.sleep(pause_s)
        pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
    return answer


def optional_json(
    client: httpx.Client, path: str, body: Any = None, *, asking: Callable[..., Answer] = ask
) -> dict[str, Any]:
    """The object from a route that not every server has; empty where there is none."""
    try:
        return once_free(lambda: asking(client, path, body)).json_object()
    except (httpx.HTTPError, ValueError):
        return {}


def unless_stopped(work: Callable[[], T], should_stop: Callable[[], bool]) -> T:
    """Does the work in a thread, so that Stop need not wait for a slow server."""
    outcome: concurrent.futures.Future[T] = concurrent.futures.Future()

    def do_it() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=do_it, daemon=True).start()
    while not concurrent.futures.wait([outcome], timeout=0.1).done:
        if should_stop():
            raise Stopped
    return outcome.result()
