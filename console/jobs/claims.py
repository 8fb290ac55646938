"""A claim is a worker's right to run a job and write its results."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from django.conf import settings
from django.db import InterfaceError, OperationalError, connection, models, transaction
from django.db.models.functions import Now

from benchmarks.deadlines import Deadline, in_background
from console.jobs.events import add_event
from console.jobs.models import Job, State

logger = logging.getLogger(__name__)

T = TypeVar("T")
Listener = Callable[[str, dict[str, Any]], None]

DATABASE_TROUBLE = (OperationalError, InterfaceError)

_STOP_POLL_S = 0.25
_HEARTBEATS_PER_LEASE = 10
_OWN_SHARE_OF_LEASE = 0.75  # A worker gives up before anyone else may take over.
_RETRY_S = 0.5

process_is_ending = threading.Event()  # Set by Ctrl-C, and when a worker shuts down.


class ClaimLost(Exception):
    """The job was declared dead, or is about to be, and may be someone else's by now."""


def failure_of(work: Callable[[], object]) -> Exception | None:
    """With the claim or the database gone, nothing can be written, so those are raised."""
    try:
        work()
    except (ClaimLost, *DATABASE_TROUBLE):
        raise
    except Exception as error:
        return error
    return None


class Claim:
    def __init__(self, job: Job, listener: Listener | None = None) -> None:
        self.job, self._listener, self._patience_s = job, listener, _OWN_SHARE_OF_LEASE * settings.LEASE_S
        self._deadline = Deadline(time.monotonic() + self._patience_s)
        self._stop = threading.Event()
        self._writes, self._is_writing = job.writes, False
        self.trouble: Exception | None = None  # The database's, while it lasts.

    @property
    def is_lost(self) -> bool:
        return self._deadline.has_run_out

    def should_stop(self) -> bool:
        return self._stop.is_set() or process_is_ending.is_set() or self.is_lost

    def patiently(self, work: Callable[[], T]) -> T:
        """Does the work again until the database answers, for as long as the claim holds."""
        give_up_at = time.monotonic() + self._patience_s
        while True:
            try:
                result, self.trouble = work(), None
                return result
            except DATABASE_TROUBLE as error:
                connection.close()
                if self._listener and not self.trouble:
                    self._listener("phase", {"text": f"Waiting for the database ({str(error).strip()})"})
                self.trouble = error
                if self.is_lost or time.monotonic() > give_up_at:
                    raise ClaimLost from error
                time.sleep(_RETRY_S)

    def write(self, work: Callable[[], object]) -> None:
        """In a transaction that goes through once, and only while the job is still ours."""
        if self._is_writing:
            work()
            return
        self._is_writing = True
        try:
            self.patiently(lambda: self._write_once(work))
        finally:
            self._is_writing = False
        self._writes += 1

    def save(self, job: Job, **values: Any) -> None:
        self.write(lambda: job.row().update(**values))
        for name, value in values.items():
            setattr(job, name, value)

    def emit(self, kind: str, data: dict[str, Any]) -> None:
        self.write(lambda: add_event(self.job.stream, kind, data))
        if self._listener:
            self._listener(kind, data)

    def phase(self, text: str) -> None:
        self.emit("phase", {"text": text})

    @contextmanager
    def kept_alive(self) -> Iterator[None]:
        """Load and servers that the block starts end by themselves if the heartbeats stop."""
        self.write(lambda: None)  # We may have been frozen since the job was claimed.
        with in_background(self._beat, patience_s=self._patience_s), self._deadline.over_children():
            yield

    def _write_once(self, work: Callable[[], object]) -> None:
        if self.is_lost:
            raise ClaimLost
        with transaction.atomic():
            if connection.vendor == "postgresql":  # Frozen in here, we would hold the row against our successor.
                connection.cursor().execute(
                    "SELECT set_config('idle_in_transaction_session_timeout', %s, true)", [f"{self._patience_s:.0f}s"]
                )
            if self._own_row().filter(writes=self._writes).update(writes=self._writes + 1, heartbeat_at=Now()):
                work()
            # A commit can go through although its answer is lost.
            elif not self._own_row().filter(writes=self._writes + 1).exists():
                raise ClaimLost

    def _own_row(self) -> models.QuerySet[Any]:
        return self.job.row().filter(state=State.RUNNING, fence=self.job.fence)

    def _beat(self, done: threading.Event) -> None:
        beat_at = time.monotonic()
        while not done.wait(_STOP_POLL_S) and not self.is_lost:
            try:
                if not self._own_row().filter(stop_requested=False).exists():
                    self._stop.set()
                if (now := time.monotonic()) - beat_at > settings.LEASE_S / _HEARTBEATS_PER_LEASE:
                    self._deadline.move(now + self._patience_s if self._own_row().update(heartbeat_at=Now()) else 0.0)
                    beat_at = now
            except DATABASE_TROUBLE as error:
                logger.warning("Heartbeat of %s failed: %s", self.job, error)
                self.trouble = self.trouble or error
                connection.close()
        connection.close()
