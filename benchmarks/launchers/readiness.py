"""Whether a server that was started can take requests."""

import httpx

from benchmarks.engines.base import Engine
from benchmarks.load.request import ROUTES
from benchmarks.servers.control import ask

_TIMEOUT_S = 1.0
_TOKEN_TIMEOUT_S = 10.0


def is_ready(client: httpx.Client, engine: Engine) -> bool:
    try:
        status = ask(client, engine.health_path, timeout_s=_TIMEOUT_S).status
        if status == 404:  # An older release, or a stand-in.
            status = ask(client, "/v1/models", timeout_s=_TIMEOUT_S).status
        if status == 200 and engine.is_healthy_while_loading:
            one_token = {"model": engine.started_model, "prompt": "time", "max_tokens": 1}
            return ask(client, ROUTES["completions"], one_token, timeout_s=_TOKEN_TIMEOUT_S).status < 500
        return status == 200
    except httpx.HTTPError:
        return False
