"""Signs in by proxy, names the actor, and holds each request to its route's role."""

from collections.abc import Callable
from typing import Any

from django.conf import settings
from django.contrib.auth.views import redirect_to_login
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse

from console.accounts.access import View, access_of, request_role
from console.accounts.actors import VISITOR, Actor, acting_as
from console.accounts.peers import client_address
from console.accounts.roles import Role
from console.accounts.single_sign_on import follow_proxy


class AccessMiddleware:
    def __init__(self, get_response: Callable[[HttpRequest], HttpResponse]) -> None:
        self._get_response = get_response

    def __call__(self, request: HttpRequest) -> HttpResponse:
        if settings.SSO_HEADER:
            follow_proxy(request)
        name, via = request.user.get_username() or VISITOR, getattr(request, "via", "page")
        with acting_as(Actor(name, via, request_role(request), client_address(request))):
            return self._get_response(request)

    def process_view(self, request: HttpRequest, view: View, *_: Any) -> HttpResponse | None:
        if (access := access_of(view)) is None:
            raise PermissionDenied("This page does not say which role it needs, so nobody may use it.")
        role, needed = request_role(request), access.needed_for(request.method or "")
        if role >= needed:
            return None
        if role is Role.NONE:
            return redirect_to_login(request.get_full_path())
        raise PermissionDenied(f"That takes the role {needed}, and yours is {role}. An admin can change it.")
