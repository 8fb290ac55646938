"""Asks a server for one token, since an engine that is hung, or still loading, can answer /health."""

import re

import httpx

from benchmarks.endpoint import Endpoint
from benchmarks.load.request import ROUTES, prompt_fields
from benchmarks.server_errors import error_text
from benchmarks.servers.control import ask, control_client

_ERROR_EVENT = re.compile(rb'^(error:|event: ?error|data: ?\{ ?"(error": ?[{"]|object": ?"error"))', re.MULTILINE)


def token_problem(endpoint: Endpoint, model: str, *apis: str, timeout_s: float) -> str:
    """What came instead of a token; empty if one came. An API is tried only if the one before it is refused."""
    try:
        with control_client(endpoint) as client:
            for api in apis:
                body = {"model": model, "max_tokens": 1, "stream": True} | prompt_fields(api, "time")
                answer = ask(client, ROUTES[api], body, timeout_s=timeout_s)
                if not httpx.codes.is_client_error(answer.status) or answer.status == httpx.codes.TOO_MANY_REQUESTS:
                    break
    except httpx.TimeoutException:
        return f"no answer within {timeout_s:g} s"
    except httpx.HTTPError:
        return "the connection failed"
    is_streaming = answer.status == httpx.codes.OK
    has_failed = _ERROR_EVENT.search(answer.body)  # A stream has said 200 before its engine fails.
    if answer.status == httpx.codes.TOO_MANY_REQUESTS or (is_streaming and has_failed and b"overloaded" in answer.body):
        return ""  # It is busy giving tokens to others.
    if is_streaming and not has_failed and b'"choices"' in answer.body:
        return ""
    return f"HTTP {answer.status}: {endpoint.redact(error_text(answer.body)).rstrip('.') or 'an empty answer'}"
