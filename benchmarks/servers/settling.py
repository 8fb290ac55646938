"""Between trials: waiting until the server has drained, and telling a hung server from an overloaded one."""

import time

import httpx

from benchmarks.endpoint import Endpoint
from benchmarks.servers.control import ask, control_client
from benchmarks.servers.metrics import parse_metrics
from benchmarks.servers.one_token import token_problem

_POLL_S = 0.1
_STEADY_S = 1.5  # A count that has not fallen for this long is someone else's traffic.


def wait_until_drained(endpoint: Endpoint, model: str, *, timeout_s: float) -> None:
    """Requests that we hung up on can go on for a moment, and would be charged to the next trial."""
    fewest, give_up_at, steady_at = float("inf"), time.monotonic() + timeout_s, 0.0
    with control_client(endpoint) as client:
        while time.monotonic() < give_up_at:
            try:
                metrics = parse_metrics(ask(client, "/metrics").body.decode(errors="replace"), model)
            except httpx.HTTPError:
                return
            if (count := metrics.get("running", 0) + metrics.get("waiting", 0)) < fewest:
                fewest, steady_at = count, time.monotonic() + _STEADY_S
            if not count or time.monotonic() > steady_at:
                return
            time.sleep(_POLL_S)


def generates(endpoint: Endpoint, model: str, api: str, *, timeout_s: float) -> bool:
    return not token_problem(endpoint, model, api, timeout_s=timeout_s)
