"""A claim is a worker's right to run a job and write its results."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from django.db import DatabaseError, connection, models, transaction
from django.utils import timezone

from console.jobs.events import add_event
from console.jobs.models import Job, State

logger = logging.getLogger(__name__)

Listener = Callable[[str, dict[str, Any]], None]

_STOP_POLL_S = 0.25
_HEARTBEAT_S = 5.0

process_is_ending = threading.Event()  # Set by Ctrl-C, and when a worker shuts down.


class ClaimLost(Exception):
    """The job was declared dead, and may be someone else's by now."""


class Claim:
    def __init__(self, job: Job, listener: Listener | None = None) -> None:
        self.job, self._listener = job, listener
        self._stop = threading.Event()

    def should_stop(self) -> bool:
        return self._stop.is_set() or process_is_ending.is_set()

    @contextmanager
    def writing(self) -> Iterator[None]:
        """A transaction that goes through only while the job is still ours."""
        with transaction.atomic():
            if not self._own_row().update(heartbeat_at=timezone.now()):
                raise ClaimLost
            yield

    def save(self, job: Job, **values: Any) -> None:
        with self.writing():
            job.row().update(**values)
        for name, value in values.items():
            setattr(job, name, value)

    def emit(self, kind: str, data: dict[str, Any]) -> None:
        with self.writing():
            add_event(self.job.stream, kind, data)
        if self._listener:
            self._listener(kind, data)

    def phase(self, text: str) -> None:
        self.emit("phase", {"text": text})

    @contextmanager
    def kept_alive(self) -> Iterator[None]:
        done = threading.Event()
        thread = threading.Thread(target=self._beat, args=(done,), daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def _own_row(self) -> models.QuerySet[Any]:
        return self.job.row().filter(state=State.RUNNING, fence=self.job.fence)

    def _beat(self, done: threading.Event) -> None:
        beat_at = time.monotonic()
        while not done.wait(_STOP_POLL_S):
            try:
                if not self._own_row().filter(stop_requested=False).exists():
                    self._stop.set()
                if time.monotonic() - beat_at > _HEARTBEAT_S:
                    self._own_row().update(heartbeat_at=timezone.now())
                    beat_at = time.monotonic()
            except DatabaseError as error:
                logger.warning("Heartbeat of %s failed: %s", self.job, error)
                connection.close()
        connection.close()
