"""Whether a server that was started can take requests."""

import time
from collections.abc import Callable

import httpx

from benchmarks.endpoint import Endpoint
from benchmarks.engines.base import Engine
from benchmarks.errors import ServerFailed, Stopped
from benchmarks.launchers.logs import failure_with_log
from benchmarks.load.request import ROUTES
from benchmarks.servers.control import ask, control_client
from benchmarks.units import format_span

_TIMEOUT_S = 1.0
_TOKEN_TIMEOUT_S = 10.0


def wait_until_ready(
    endpoint: Endpoint,
    engine: Engine,
    *,
    timeout_s: float,
    failure: Callable[[], ServerFailed | None],
    log_tail: Callable[[], str],
    should_stop: Callable[[], bool],
) -> None:
    give_up_at = time.monotonic() + timeout_s
    with control_client(endpoint) as client:
        while not is_ready(client, engine):
            if error := failure():
                raise error
            if should_stop():
                raise Stopped
            if time.monotonic() > give_up_at:
                raise not_ready(timeout_s, log_tail())
            time.sleep(0.1)


def not_ready(timeout_s: float, log_tail: str, *, holdup: str = "") -> ServerFailed:
    remedy = holdup or "If it was still loading, raise the start timeout."
    return failure_with_log(f"The server was not ready after {format_span(timeout_s)}. {remedy}", log_tail)


def is_ready(client: httpx.Client, engine: Engine) -> bool:
    try:
        status = ask(client, engine.health_path, timeout_s=_TIMEOUT_S).status
        if status == 404:  # An older release, or a stand-in.
            status = ask(client, "/v1/models", timeout_s=_TIMEOUT_S).status
        if status == 200 and engine.is_healthy_while_loading:
            one_token = {"model": engine.started_model, "prompt": "time", "max_tokens": 1}
            status = ask(client, ROUTES["completions"], one_token, timeout_s=_TOKEN_TIMEOUT_S).status
        return status == 200
    except httpx.HTTPError:
        return False
