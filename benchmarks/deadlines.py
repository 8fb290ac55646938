"""Ends child processes whose parent has lost the right to run them, even if that parent is frozen.

The parent keeps writing a later deadline into each child's pipe. Deadlines are on the monotonic clock, which the
processes of one machine share.
"""

import contextlib
import math
import os
import struct
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import IO

from benchmarks.errors import Stopped

_TIME = struct.Struct("<d")
_RENEWAL_S = 0.25


class Deadline:
    def __init__(self, until: float = math.inf) -> None:
        self.until = until
        self._pipes: set[IO[bytes]] = set()
        self._shorter: Deadline | None = None
        self._moving = threading.Lock()

    @property
    def has_run_out(self) -> bool:
        return time.monotonic() >= min(self.until, (self._shorter or self).until)

    def send_to(self, pipe: IO[bytes]) -> None:
        if self.until < math.inf:
            self._pipes.add(pipe)

    def move(self, until: float) -> None:
        """Once it has run out, it stays so: a child may be gone already."""
        with self._moving:
            self.until = 0.0 if self.has_run_out else until
        for pipe in list(self._pipes):
            try:
                pipe.write(_TIME.pack(self.until))
                pipe.flush()
            except (OSError, ValueError):
                self._pipes.discard(pipe)
                with contextlib.suppress(OSError):  # What it could not send would fail its owner's close.
                    pipe.close()

    @contextlib.contextmanager
    def over_children(self) -> Iterator[None]:
        """Applies to the children that this thread starts."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    @contextlib.contextmanager
    def shortened(self, most_still_s: float) -> Iterator["Deadline"]:
        """A deadline that runs out with this one, or if this process stands still that long. Then both have."""
        if self.until == math.inf:
            yield self
            return

        def next_until() -> float:
            return min(self.until, time.monotonic() + most_still_s)

        def renew(done: threading.Event) -> None:
            while not done.wait(_RENEWAL_S):
                shorter.move(next_until())

        shorter = self._shorter = Deadline(next_until())
        try:
            with in_background(renew, patience_s=0):
                yield shorter
        finally:
            if shorter.has_run_out:
                self.move(0.0)
            self._shorter = None


_current: ContextVar[Deadline | None] = ContextVar("deadline", default=None)


def current_deadline() -> Deadline:
    return _current.get() or Deadline()


def require_lease() -> None:
    if current_deadline().has_run_out:  # The server may be a successor's by now.
        raise Stopped


def polling(should_stop: Callable[[], bool], *, pause_s: float, timeout_s: float) -> Iterator[None]:
    """For a loop that looks at once, and after each pause until the time is up. Raises Stopped."""
    give_up_at = time.monotonic() + timeout_s
    while True:
        yield
        if should_stop():
            raise Stopped
        if time.monotonic() > give_up_at:
            return
        time.sleep(pause_s)


def read_deadline(descriptor: int) -> float | None:
    """The latest, in the child. None once the parent has closed the pipe."""
    data = os.read(descriptor, 512 * _TIME.size)
    return _TIME.unpack(data[-_TIME.size :])[0] if data else None


@contextlib.contextmanager
def in_background(work: Callable[[threading.Event], None], *, patience_s: float) -> Iterator[None]:
    """Runs the work beside a block. Its event is set when the block ends, and it then has `patience_s` to finish."""
    done = threading.Event()
    thread = threading.Thread(target=work, args=(done,), daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join(patience_s)
