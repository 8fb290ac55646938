from typing import Literal

from django.contrib.auth.models import User
from django.db import transaction
from django.http import HttpRequest, HttpResponse
from pydantic import Field

from console.accounts import services
from console.accounts.roles import Role, role_named, role_of
from console.accounts.services import user_json
from console.api.errors import found
from console.api.routing import Resource, Subject, warn
from console.api.schemas import In, Json, Out, Text, search_in
from console.core.removal import removal_warnings

router = Subject("Users", least=Role.ADMIN)

RoleName = Literal["viewer", "operator", "admin"]


class NewUser(In):
    name: Text
    role: RoleName = "viewer"
    password: Text | None = Field(None, description="With none, only single sign-on and links log the user in.")


class UserChange(In):
    role: RoleName | None = None
    active: bool | None = None
    password: Text | None = Field(None, description="Null removes it.")


class UserOut(Out):
    name: str
    role: RoleName
    active: bool
    has_password: bool
    last_login: str | None


@router.post("/users", response={201: UserOut})
def add_user(request: HttpRequest, body: NewUser) -> Json:
    """Add a user."""
    return user_json(services.add_user(body.name, role=role_named(body.role), password=body.password))


@router.patch("/users/{name}", response=UserOut)
def change_user(request: HttpRequest, response: HttpResponse, name: str, body: UserChange) -> Json:
    """Change a user's role or password, or disable the user."""
    user = found(services.user_named, name)
    with transaction.atomic():
        services.change_user(user, role=role_named(body.role) if body.role else None, is_active=body.active)
        if body.given("password"):
            services.set_password(user, body.password)
    warn(response, removal_warnings(user) if role_of(user) < Role.OPERATOR else [])
    return user_json(user)


_users = Resource(router, "/users/{name}", UserOut, user_json, services.user_named)
_users.lists("List the users.", User.objects.order_by("username").all, search_in("username"))
_users.deletes("Delete a user, and the user's tokens.", services.remove_user)
