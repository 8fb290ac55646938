"""Calls to the console that TAILTUNER_URL names."""

import os
import ssl
import sys
import time
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

import httpx

from benchmarks.errors import BadInput, CannotMeasure
from benchmarks.units import format_span, parse_duration_s

_FIRST_PATIENCE_S = 20.0  # Until it has once answered, a wrong address is as likely as a restart.
_PATIENCE = "5m"
_TIMEOUT = httpx.Timeout(600, connect=5)
_RETRY_S = 0.5
_BUSY = (429, 502, 503, 504)


class Connection:
    def __init__(self) -> None:
        self.url, self.may_have_arrived, self._has_answered = _url(), False, False
        self._patience_s = parse_duration_s(os.environ.get("TAILTUNER_PATIENCE") or _PATIENCE)
        self._client = httpx.Client(
            base_url=f"{self.url}/api/v1/",
            headers={"Authorization": f"Bearer {_token()}"},
            timeout=_TIMEOUT,
            verify=ssl.create_default_context() if self.url.startswith("https") else False,  # It reads SSL_CERT_FILE.
            trust_env=False,  # Neither a proxy nor a redirect gets the token.
            follow_redirects=False,
        )

    def call(self, method: str, path: str, **options: Any) -> Any:
        response = self.send(method, path, **options)
        try:
            return response.json()
        except ValueError:
            raise self._not_a_console(response) from None

    def send(
        self,
        method: str,
        path: str,
        *,
        stream: bool = False,
        before_retry: Callable[[], None] = lambda: None,
        **options: Any,
    ) -> httpx.Response:
        """Tries until the console answers. Every call is safe to repeat, by its nature or by its idempotency key."""
        patience_s = self._patience_s if self._has_answered else min(self._patience_s, _FIRST_PATIENCE_S)
        lost_at = None
        while True:
            try:
                response = self._client.send(self._client.build_request(method, path, **options), stream=stream)
                self.may_have_arrived = True
                if response.status_code not in _BUSY:
                    break
                response.close()
                trouble, wait_s = f"status {response.status_code}", _wait_s(response)
            except httpx.TransportError as error:
                if "CERTIFICATE_VERIFY_FAILED" in str(error):
                    raise BadInput(f"{self.url} is not trusted ({error}). Name its CA in SSL_CERT_FILE.") from None
                self.may_have_arrived |= not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
                trouble, wait_s = str(error) or type(error).__name__, _RETRY_S
            if self.may_have_arrived:
                patience_s = self._patience_s
            if lost_at is None:
                lost_at = time.monotonic()
                print(f"Waiting for the console at {self.url} ({trouble})", file=sys.stderr)
            if time.monotonic() - lost_at > patience_s:
                raise CannotMeasure(
                    f"The console at {self.url} did not answer for {format_span(patience_s)} ({trouble}). "
                    "Check TAILTUNER_URL, and that the console runs."
                )
            before_retry()
            time.sleep(wait_s)
        self._has_answered = True
        if not response.is_success:
            raise self._refusal(response)
        return response

    def _refusal(self, response: httpx.Response) -> Exception:
        if 300 <= response.status_code < 400:
            where = response.headers.get("location", "").partition("?")[0]
            return BadInput(
                f"{self.url} redirects to {where!r}, and the token is sent nowhere else. Give the final address in "
                "TAILTUNER_URL, or let /api/v1/ through the proxy's login."
            )
        try:
            response.read()
            error = response.json()["error"]
            is_ours = response.status_code >= 500 or error["code"] in ("failed", "unknown_outcome")
            return (CannotMeasure if is_ours else BadInput)(error["message"])
        except (ValueError, KeyError, TypeError, httpx.TransportError):
            return self._not_a_console(response)

    def _not_a_console(self, response: httpx.Response) -> Exception:
        return CannotMeasure(
            f"{self.url} answered with status {response.status_code}, and not as a console does. Check TAILTUNER_URL, "
            "and the limits of any proxy in between."
        )


def _url() -> str:
    """No message repeats the text, which may hold a password."""
    text = os.environ.get("TAILTUNER_URL", "").strip().rstrip("/").removesuffix("/api/v1")
    if not text:
        raise BadInput("TAILTUNER_TOKEN is set, but TAILTUNER_URL is not. Set both, or neither to run on this machine.")
    try:
        parts = urlsplit(text)
        is_sound = parts.scheme in ("http", "https") and parts.port != 0 and parts.hostname and httpx.URL(text).host
    except (ValueError, httpx.InvalidURL):
        is_sound = False
    if not is_sound or parts.query or parts.fragment or "@" in parts.netloc:
        raise BadInput("TAILTUNER_URL is not a console's address. Write it as https://HOST, with no login or query.")
    return parts.geturl()


def _token() -> str:
    if not (token := os.environ.get("TAILTUNER_TOKEN", "").strip()):
        raise BadInput(
            "TAILTUNER_URL is set, but TAILTUNER_TOKEN is not. Make a token on the console's Tokens page, "
            "or unset the URL to run on this machine."
        )
    if not (token.isascii() and token.isprintable()):
        raise BadInput("TAILTUNER_TOKEN holds characters that no token has. Copy it again.")
    return token


def _wait_s(response: httpx.Response) -> float:
    seconds = response.headers.get("retry-after", "")
    return min(max(float(seconds), _RETRY_S), 60) if seconds.isascii() and seconds.isdecimal() else _RETRY_S
