"""The HTTP client for any URL that a user gave, and small requests to a server that cannot hang or flood us."""

import concurrent.futures
import contextlib
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import httpcore
import httpx
import msgspec

from benchmarks.addresses import allowed_addresses
from benchmarks.endpoint import Endpoint
from benchmarks.errors import Stopped

CONTROL_TIMEOUT_S = 5.0

_DEFAULT_LIMITS = httpx.Limits(max_connections=100, max_keepalive_connections=20)
_MAX_BODY_BYTES = 32 * 2**20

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


class Answer(NamedTuple):
    status: int
    body: bytes

    def json_object(self) -> dict[str, Any]:
        """Empty unless it is a success that holds one."""
        try:
            value = msgspec.json.decode(self.body) if self.status == 200 else None
        except ValueError:
            return {}
        return value if isinstance(value, dict) else {}


def control_client(endpoint: Endpoint) -> httpx.Client:
    """Ignores proxy variables, as the load does, so that both take the same path."""
    return guarded_client(
        base_url=endpoint.url,
        headers=endpoint.request_headers(),
        verify=endpoint.ssl_context() if endpoint.url.startswith("https:") else False,
        limits=httpx.Limits(max_keepalive_connections=0),
    )


def ask(client: httpx.Client, path: str, body: Any = None, *, timeout_s: float = CONTROL_TIMEOUT_S) -> Answer:
    """httpx's own timeout is for each read, which a server that drips bytes never trips."""
    give_up_at, content = time.monotonic() + timeout_s, bytearray()
    with client.stream("GET" if body is None else "POST", path, json=body, timeout=timeout_s) as response:
        for piece in response.iter_bytes():
            content += piece
            if time.monotonic() > give_up_at or len(content) > _MAX_BODY_BYTES:
                raise httpx.ReadTimeout("The response did not end.")
    return Answer(response.status_code, bytes(content))


def optional_json(client: httpx.Client, path: str, body: Any = None) -> dict[str, Any]:
    """The object from a route that not every server has; empty where there is none."""
    try:
        return ask(client, path, body).json_object()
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


@contextlib.contextmanager
def in_background(work: Callable[[threading.Event], None], *, patience_s: float) -> Iterator[None]:
    """Runs the work beside a block. Its event is set when the block ends, and it then has `patience_s` to finish."""
    done = threading.Event()
    thread = threading.Thread(target=work, args=(done,), daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join(patience_s)
