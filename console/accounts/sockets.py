"""Holds a WebSocket to the rules of a page, for as long as it is open."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from importlib import import_module
from typing import Any
from urllib.parse import urlsplit

from channels.db import database_sync_to_async
from channels.routing import URLRouter
from django.conf import settings
from django.contrib import auth
from django.db import Error as DatabaseFailure
from django.http import HttpRequest, parse_cookie
from django.http.request import split_domain_port, validate_host
from django.urls import URLPattern, re_path

from console.accounts.access import access_of
from console.accounts.proxies import has_lapsed, vouched_name
from console.accounts.roles import Role, role_of

Scope = dict[str, Any]
Application = Callable[..., Awaitable[None]]

RECHECK_S = 5.0
LOST_ACCESS = 4403  # The close code on which a page reloads, and so reaches the login.


def guarded_router(routes: list[URLPattern]) -> Application:
    guarded = [URLPattern(route.pattern, _guarded(route.callback), route.default_args, route.name) for route in routes]
    nowhere: Any = _refuse  # For any other path, on which the router would raise.
    router: Application = URLRouter([*guarded, re_path("", nowhere)])
    return router


def is_same_origin(scope: Scope) -> bool:
    """Stricter than Channels' validator, which would let in a page from another port of this host."""
    origin, host = _header(scope, "origin"), _header(scope, "host")
    if origin in settings.CSRF_TRUSTED_ORIGINS:
        return True
    with contextlib.suppress(ValueError):
        return urlsplit(origin).netloc == host and validate_host(split_domain_port(host)[0], settings.ALLOWED_HOSTS)
    return False


def _guarded(consumer: Any) -> Any:
    if (access := access_of(consumer)) is None:
        return _refuse

    async def guard(scope: Scope, receive: Any, send: Any) -> None:
        if not is_same_origin(scope) or role_of(user := await _user_of(scope)) < access.to_read:
            return await _refuse(scope, receive, send)
        serving = asyncio.ensure_future(consumer(scope | {"user": user}, receive, send))
        watching = asyncio.create_task(_until_access_is_lost(scope, access.to_read))
        try:
            await asyncio.wait([serving, watching], return_when=asyncio.FIRST_COMPLETED)
            if serving.done():
                return serving.result()
        finally:
            serving.cancel()
            watching.cancel()
        with contextlib.suppress(OSError):  # The viewer may have left just now.
            await send({"type": "websocket.close", "code": LOST_ACCESS})
        return watching.result()

    return guard


async def _refuse(scope: Scope, receive: Any, send: Any) -> None:
    await receive()
    await send({"type": "websocket.close"})


async def _until_access_is_lost(scope: Scope, needed: Role) -> None:
    while True:
        await asyncio.sleep(RECHECK_S)
        with contextlib.suppress(DatabaseFailure):  # While it is down, there is nothing new to show either.
            if role_of(await _user_of(scope)) < needed:
                return


@database_sync_to_async
def _user_of(scope: Scope) -> Any:
    """Read afresh, so that it shows a logout, a new password, a new role, and a user who is gone."""
    request, key = HttpRequest(), parse_cookie(_header(scope, "cookie")).get(settings.SESSION_COOKIE_NAME)
    request.session = import_module(settings.SESSION_ENGINE).SessionStore(key)
    user = auth.get_user(request)
    name = vouched_name((scope.get("client") or [""])[0], _header(scope, settings.SSO_HEADER.lower()))
    if has_lapsed(request.session, user, name):
        user.is_active = False
    return user


def _header(scope: Scope, name: str) -> str:
    values = [value.decode("latin-1") for key, value in scope["headers"] if key == name.encode()]
    return ("; " if name == "cookie" else ",").join(values)
