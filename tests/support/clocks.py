"""A wall clock that a test sets, and work done by several threads at once."""

from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta
from threading import Barrier

from django.db import connection
from django.utils import timezone


class Clock:
    """Behind `timezone.now`. It goes on from where it is set."""

    def __init__(self, monkeypatch):
        real, self._offset = timezone.now, timedelta()
        monkeypatch.setattr(timezone, "now", lambda: real() + self._offset)

    def set(self, text):
        self._offset += datetime.fromisoformat(f"{text}Z") - timezone.now()

    def skip(self, **length):
        self._offset += timedelta(**length)


def all_at_once(work, threads=6):
    barrier = Barrier(threads)

    def run(_):
        barrier.wait()
        try:
            return work()
        finally:
            connection.close()

    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(run, range(threads)))
