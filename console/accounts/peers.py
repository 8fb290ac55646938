"""What a request's peer may vouch for. uvicorn must leave the peer's address alone (--no-proxy-headers)."""

import ipaddress

from django.conf import settings
from django.http import HttpRequest


def is_trusted_proxy(peer: str) -> bool:
    address = _parsed(peer)
    return address is not None and any(address in network for network in settings.TRUSTED_PROXIES)


def client_address(request: HttpRequest) -> str:
    """Each proxy appends its own peer, so only the entries on the right, which ours wrote, are believed."""
    address = request.META.get("REMOTE_ADDR", "")
    hops = [hop.strip() for hop in request.headers.get("x-forwarded-for", "").split(",")]
    while hops and is_trusted_proxy(address) and _parsed(hops[-1]):
        address = hops.pop()
    return str(_parsed(address) or "")


def _parsed(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(text.partition("%")[0])
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address
