"""What a trusted proxy vouches for: a client's address, and with single sign-on its user.

uvicorn must leave the peer's address alone (--no-proxy-headers).
"""

import contextlib
import ipaddress
from typing import Any

from django.conf import settings
from django.contrib import auth
from django.contrib.auth.models import User
from django.http import HttpRequest

from benchmarks.errors import BadInput
from console.accounts import services
from console.accounts.roles import Actor, acting_as

_VIA = "single sign-on"
_SESSION_MARK = "by_proxy"


def _is_trusted_proxy(peer: str) -> bool:
    address = _parsed(peer)
    return address is not None and any(address in network for network in settings.TRUSTED_PROXIES)


def client_address(request: HttpRequest) -> str:
    """Each proxy appends its own peer, so only the entries on the right, which ours wrote, are believed."""
    address = request.META.get("REMOTE_ADDR", "")
    hops = [hop.strip() for hop in request.headers.get("x-forwarded-for", "").split(",")]
    while hops and _is_trusted_proxy(address) and _parsed(hops[-1]):
        address = hops.pop()
    return str(_parsed(address) or "")


def vouched_name(peer: str, header_value: str) -> str:
    return header_value.strip() if settings.SSO_HEADER and _is_trusted_proxy(peer) else ""


def has_lapsed(session: Any, user: Any, name: str) -> bool:
    """A session that the proxy began lasts only while the proxy names its user."""
    return bool(session.get(_SESSION_MARK)) and name != user.get_username()


def follow_proxy(request: HttpRequest) -> None:
    name = vouched_name(request.META.get("REMOTE_ADDR", ""), request.headers.get(settings.SSO_HEADER, ""))
    with acting_as(Actor(name or request.user.get_username(), _VIA, address=client_address(request))):
        if has_lapsed(request.session, request.user, name):
            auth.logout(request)
        if name and not request.user.is_authenticated and (user := _user_named(name)):
            auth.login(request, user)
            request.session[_SESSION_MARK] = True


def _user_named(name: str) -> User | None:
    """Never one with a password: whoever is called "admin" at the identity provider is not our admin."""
    if settings.SSO_ROLE and not User.objects.filter(username=name).exists():
        with contextlib.suppress(BadInput):  # Not a usable name, or another request has just added it.
            services.add_user(name, role=settings.SSO_ROLE, password=None)
    user = User.objects.filter(username=name, is_active=True).first()
    return user if user and not user.has_usable_password() else None


def _parsed(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(text.partition("%")[0])
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address
