"""Who is acting now. The audit log names them, and services ask what they may do."""

import getpass
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from console.accounts.roles import Role


class Actor(NamedTuple):
    name: str
    via: str  # Such as "page", "command line" or "Study 3".
    role: Role = Role.NONE
    address: str = ""

    @property
    def is_admin(self) -> bool:
        return self.role >= Role.ADMIN


VISITOR = "(visitor)"  # No user can have this name.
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
