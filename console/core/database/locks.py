"""Lets one process at a time set the database up, wherever the others run."""

from collections.abc import Iterator
from contextlib import contextmanager

from django.conf import settings
from django.db import connection

from console.core.home import locked

_ADVISORY_LOCK = int.from_bytes(b"tailtune")


@contextmanager
def setup_lock() -> Iterator[None]:
    if connection.vendor != "postgresql":
        with locked(settings.HOME):
            yield
        return
    session = connection.copy()  # Closing it frees the lock, whatever has become of the main connection.
    try:
        with session.cursor() as cursor:
            cursor.execute("SELECT pg_advisory_lock(%s)", [_ADVISORY_LOCK])
        yield
    finally:
        session.close()
