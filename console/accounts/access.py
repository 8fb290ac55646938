"""Who may use a route. Each says so in its urls.py, and one that does not is refused to everybody."""

from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple

from asgiref.sync import iscoroutinefunction, markcoroutinefunction
from django.http import HttpRequest

from console.accounts.roles import Role, role_of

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


def for_anyone(view: View) -> View:
    return declared(view, Access(Role.NONE, Role.NONE))


def for_viewers(view: View, *, may_post: bool = False) -> View:
    """To post to it takes an operator, unless it changes only the viewer's own account."""
    return declared(view, Access(Role.VIEWER, Role.VIEWER if may_post else Role.OPERATOR))


def for_operators(view: View) -> View:
    return declared(view, Access(Role.OPERATOR, Role.OPERATOR))


def for_admins(view: View) -> View:
    return declared(view, Access(Role.ADMIN, Role.ADMIN))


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
