"""Failures that a user can act on. Each message names the cause and the remedy."""

from collections.abc import Iterator
from contextlib import contextmanager


class TailtunerError(Exception):
    """Shown to the user as it is, without a traceback."""


class BadInput(TailtunerError):
    """What was asked for cannot work. `field` names the value at fault, where there is one."""

    def __init__(self, message: str, *, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class CannotMeasure(TailtunerError):
    """The request was sound, but the server or this machine let it down."""


class ServerFailed(CannotMeasure):
    """A server that we launched did not start, or died."""


class Disturbed(CannotMeasure):
    """Our own tools spoilt the attempt, as a load process that dies does. It says nothing of the server."""


class ServerDisturbed(ServerFailed, Disturbed):
    """A server that we launched was lost or never ran, whatever its settings: as with a dead tunnel, or no node."""


class Stopped(Exception):
    """Someone asked for the work to end."""


@contextmanager
def blaming(field: str) -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        error.field = field
        raise
