"""Who may use a route. Each says so in its urls.py, and one that does not is refused to everybody."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, NamedTuple

from asgiref.sync import iscoroutinefunction, markcoroutinefunction
from django.conf import settings
from django.contrib.auth.views import redirect_to_login
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse

from console.accounts import stale_tabs
from console.accounts.proxies import client_address, follow_proxy
from console.accounts.roles import VISITOR, Actor, Role, acting_as, role_of

View = Callable[..., Any]

_SAFE_METHODS = ("GET", "HEAD", "OPTIONS")


class Access(NamedTuple):
    to_read: Role
    to_change: Role
    to_delete: Role | None = None  # Where DELETE takes more than the other changes.

    def needed_for(self, method: str) -> Role:
        if method == "DELETE" and self.to_delete:
            return self.to_delete
        return self.to_read if method in _SAFE_METHODS else self.to_change


def access_of(view: Any) -> Access | None:
    return getattr(view, "access", None)


def request_role(request: HttpRequest) -> Role:
    """A way of signing in that grants less than the user has sets `request.role_limit`."""
    return min(role_of(request.user), getattr(request, "role_limit", Role.ADMIN))


def abilities(request: HttpRequest) -> dict[str, Any]:
    """For templates: `can.operate` and `can.administer`."""
    role = request_role(request) if hasattr(request, "user") else Role.NONE
    return {"can": {"operate": role >= Role.OPERATOR, "administer": role >= Role.ADMIN}}


def declared(view: View, access: Access) -> View:
    @wraps(view)
    def routed(*arguments: Any, **named: Any) -> Any:  # A copy, since one view may serve several routes.
        return view(*arguments, **named)

    routed.access = access  # type: ignore[attr-defined]
    return markcoroutinefunction(routed) if iscoroutinefunction(view) else routed


def for_viewers(view: View, *, may_post: bool = False) -> View:
    """To post to it takes an operator, unless it changes only the viewer's own account."""
    return declared(view, Access(Role.VIEWER, Role.VIEWER if may_post else Role.OPERATOR))


for_anyone = partial(declared, access=Access(Role.NONE, Role.NONE))
for_operators = partial(declared, access=Access(Role.OPERATOR, Role.OPERATOR))
for_admins = partial(declared, access=Access(Role.ADMIN, Role.ADMIN))


class AccessMiddleware:
    """Signs in by proxy, names the actor, and holds each request to its route's role."""

    def __init__(self, get_response: Callable[[HttpRequest], HttpResponse]) -> None:
        self._get_response = get_response

    def __call__(self, request: HttpRequest) -> HttpResponse:
        if settings.SSO_HEADER:
            follow_proxy(request)
        name, via = request.user.get_username() or VISITOR, getattr(request, "via", "page")
        with acting_as(Actor(name, via, request_role(request), client_address(request))):
            response = self._get_response(request)
        if response.status_code == 405 and request.method == "GET" and _is_page(request):
            return stale_tabs.to_nearest_page(request)
        return response

    def process_view(self, request: HttpRequest, view: View, *_: Any) -> HttpResponse | None:
        if (access := access_of(view)) is None:
            raise PermissionDenied("This page does not say which role it needs, so nobody may use it.")
        role, needed = request_role(request), access.needed_for(request.method or "")
        if role >= needed:
            return None
        if role is Role.NONE:
            is_form = request.method not in _SAFE_METHODS
            return stale_tabs.to_login(request) if is_form else redirect_to_login(request.get_full_path())
        raise PermissionDenied(f"That takes the role {needed}, and yours is {role}. An admin can change it.")


def _is_page(request: HttpRequest) -> bool:
    """The routes for programs take no cookie, and so no CSRF token."""
    return bool(request.resolver_match and not getattr(request.resolver_match.func, "csrf_exempt", False))
