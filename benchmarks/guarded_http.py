"""The HTTP client for any URL that a user gave: a target, a meter or a webhook."""

import contextlib
import ssl
from typing import Any

import httpcore
import httpx

from benchmarks.addresses import allowed_addresses

_DEFAULT_LIMITS = httpx.Limits(max_connections=100, max_keepalive_connections=20)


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
