"""What protects the console in a browser: the settings for a proxy in front of it, and the content security policy."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

from django.http import HttpRequest, HttpResponse

from benchmarks.errors import BadInput

POLICY = (
    "default-src 'none'; script-src 'self'; "
    "style-src 'self' 'unsafe-inline'; "  # Plotly adds style sheets and attributes as it draws.
    "img-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)

_YEAR_S = int(timedelta(days=365).total_seconds())
_DEFAULT_PORTS = {"http": 80, "https": 443}


def as_origin(address: str) -> str:
    """As a browser would send it."""
    try:
        parts = urlsplit(address.lower())
        usable = parts.scheme in _DEFAULT_PORTS and parts.hostname and parts.path in ("", "/") and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise BadInput(
            f"{address!r} in TAILTUNER_TRUSTED_ORIGINS is not an origin. "
            "Write a scheme and a host with no path, such as https://tailtuner.example.com"
        )
    return f"{parts.scheme}://{parts.netloc.removesuffix(f':{_DEFAULT_PORTS[parts.scheme]}')}"


def hosts_of(origins: list[str]) -> list[str]:
    hosts = (urlsplit(origin).hostname or "" for origin in origins)
    return [f"[{host}]" if ":" in host else host.removeprefix("*") for host in hosts]


def tls_settings(origins: list[str]) -> dict[str, Any]:
    """Empty unless every origin is https: only then is there surely a proxy to have written the forwarded headers."""
    if not origins or not all(origin.startswith("https://") for origin in origins):
        return {}
    return {
        "SECURE_PROXY_SSL_HEADER": ("HTTP_X_FORWARDED_PROTO", "https"),
        "USE_X_FORWARDED_HOST": True,
        "SECURE_SSL_REDIRECT": True,
        "SECURE_SSL_HOST": None if "*" in origins[0] else urlsplit(origins[0]).netloc,
        "SECURE_REDIRECT_EXEMPT": [r"^(healthz|metrics)$"],  # Health checks and scrapes do not come through the proxy.
        "SESSION_COOKIE_SECURE": True,
        "CSRF_COOKIE_SECURE": True,
        "SECURE_HSTS_SECONDS": _YEAR_S,
        "SECURE_HSTS_INCLUDE_SUBDOMAINS": True,
        "SECURE_HSTS_PRELOAD": True,
    }


def policy_middleware(get_response: Callable[[HttpRequest], HttpResponse]) -> Callable[[HttpRequest], HttpResponse]:
    def with_policy(request: HttpRequest) -> HttpResponse:
        response = get_response(request)
        response.headers.setdefault("Content-Security-Policy", POLICY)
        return response

    return with_policy
