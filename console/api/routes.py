"""A route for each of the API's paths, with the roles that its operations take."""

from collections.abc import Iterator
from typing import Any

from django.urls import URLPattern, path

from console.accounts.access import Access, declared, for_anyone
from console.accounts.roles import Role
from console.api.describing import SUBJECTS, api


def _access_to(operations: list[Any]) -> Access:
    """A method that the path lacks is refused as its others are, and only then found to be wrong."""
    roles = {each.methods[0]: each.view_func.role for each in operations}
    changing = {role for method, role in roles.items() if method not in ("GET", "DELETE")}
    assert len(changing) <= 1, f"POST, PUT and PATCH on {operations[0].path} must take the same role."
    to_change = min(changing or {max(*roles.values(), Role.OPERATOR)})
    return Access(roles.get("GET", min(roles.values())), to_change, roles.get("DELETE"))


def _routes() -> Iterator[URLPattern]:
    """Ninja makes a route for each operation, of which a path's first serves them all."""
    paths = [view.operations for subject in SUBJECTS for view in subject.path_operations.values()]
    accesses = {operations[0].view_func.__name__: _access_to(operations) for operations in paths}
    for route in api.urls[0]:
        assert isinstance(route, URLPattern)
        if route.name in accesses:
            yield path(str(route.pattern), declared(route.callback, accesses[route.name]), name=route.name)
        elif route.name == "openapi-json":
            yield path(str(route.pattern), for_anyone(route.callback), name=route.name)


urlpatterns = list(_routes())
