"""The roles, and who is acting now: the audit log names them, and services ask what they may do.

Flags and settings import this, so it needs no Django.
"""

import getpass
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import IntEnum
from typing import Any, NamedTuple

from benchmarks.errors import BadInput

VISITOR = "(visitor)"  # No user can have this name.


class Role(IntEnum):
    """Each may do all that those before it may."""

    NONE = 0
    VIEWER = 1
    OPERATOR = 2
    ADMIN = 3

    def __str__(self) -> str:
        return self.name.lower()


_DUTIES = {
    Role.VIEWER: "reads everything but users and the audit log",
    Role.OPERATOR: "also sends load, rolls out changes to servers, and publishes factsheets",
    Role.ADMIN: "also sets launch commands and credentials, and manages users",
}
ROLE_NAMES = [str(role) for role in _DUTIES]


def role_choices(highest: Role = Role.ADMIN) -> list[tuple[str, str]]:
    """For a form."""
    return [(str(role), f"{str(role).capitalize()}: {duty}.") for role, duty in _DUTIES.items() if role <= highest]


def role_named(name: str) -> Role:
    if name not in ROLE_NAMES:
        raise BadInput(f"{name!r} is not a role. Use one of: {', '.join(ROLE_NAMES)}.", field="role")
    return Role[name.upper()]


def granted_role(user: Any) -> Role:
    """Django's own two flags hold it, so that `createsuperuser` makes an admin and no page needs another query."""
    return Role.ADMIN if user.is_superuser else Role.OPERATOR if user.is_staff else Role.VIEWER


def flags_of(role: Role) -> dict[str, bool]:
    return {"is_superuser": role >= Role.ADMIN, "is_staff": role >= Role.OPERATOR}


def role_of(user: Any) -> Role:
    """NONE for a visitor, and for a user who is disabled."""
    return granted_role(user) if user.is_active else Role.NONE


class Actor(NamedTuple):
    name: str
    via: str  # Such as "page", "command line" or "Study 3".
    role: Role = Role.NONE
    address: str = ""

    @property
    def is_admin(self) -> bool:
        return self.role >= Role.ADMIN


_BACKGROUND = Actor("tailtuner", "background")
_current = ContextVar("actor", default=_BACKGROUND)


def current_actor() -> Actor:
    return _current.get()


@contextmanager
def acting_as(actor: Actor) -> Iterator[None]:
    token = _current.set(actor)
    try:
        yield
    finally:
        _current.reset(token)


def command_line_actor() -> Actor:
    """An admin, because whoever has a shell here can run any command and read the secret key already."""
    try:
        name = f"{getpass.getuser()} (command line)"
    except (KeyError, OSError):  # A container's user may have no name.
        name = "command line"
    return Actor(name, "command line", Role.ADMIN)
