"""The roles. Flags and settings import this, so it stays light."""

from enum import IntEnum
from typing import Any

from benchmarks.errors import BadInput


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
    Role.OPERATOR: "also runs benchmarks and studies, and publishes factsheets",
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
