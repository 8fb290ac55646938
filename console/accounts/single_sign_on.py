"""Signing in by a header from a trusted proxy."""

import contextlib
from typing import Any

from django.conf import settings
from django.contrib import auth
from django.contrib.auth.models import User
from django.http import HttpRequest

from benchmarks.errors import BadInput
from console.accounts import services
from console.accounts.actors import Actor, acting_as
from console.accounts.peers import client_address, is_trusted_proxy

VIA = "single sign-on"
SESSION_MARK = "by_proxy"


def vouched_name(peer: str, header_value: str) -> str:
    return header_value.strip() if settings.SSO_HEADER and is_trusted_proxy(peer) else ""


def has_lapsed(session: Any, user: Any, name: str) -> bool:
    """A session that the proxy began lasts only while the proxy names its user."""
    return bool(session.get(SESSION_MARK)) and name != user.get_username()


def follow_proxy(request: HttpRequest) -> None:
    name = vouched_name(request.META.get("REMOTE_ADDR", ""), request.headers.get(settings.SSO_HEADER, ""))
    with acting_as(Actor(name or request.user.get_username(), VIA, address=client_address(request))):
        if has_lapsed(request.session, request.user, name):
            auth.logout(request)
        if name and not request.user.is_authenticated and (user := _user_named(name)):
            auth.login(request, user)
            request.session[SESSION_MARK] = True


def _user_named(name: str) -> User | None:
    """Never one with a password: whoever is called "admin" at the identity provider is not our admin."""
    if settings.SSO_ROLE and not User.objects.filter(username=name).exists():
        with contextlib.suppress(BadInput):  # Not a usable name, or another request has just added it.
            services.add_user(name, role=settings.SSO_ROLE, password=None)
    user = User.objects.filter(username=name, is_active=True).first()
    return user if user and not user.has_usable_password() else None
