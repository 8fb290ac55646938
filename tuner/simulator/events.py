"""Virtual time: what happens next, and when."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from heapq import heappop, heappush
from typing import Any

from tuner.policies.traffic import Timer

_OBJECTS_PER_COLLECTION = 100_000


class Events:
    """Events at one time happen in the order in which they were set."""

    def __init__(self) -> None:
        self._heap: list[tuple[float, int, Timer, Any]] = []
        self._count, self.now_s = 0, 0.0

    def call_at(self, time_s: float, timer: Timer, argument: Any = None) -> None:
        self._count += 1
        heappush(self._heap, (time_s, self._count, timer, argument))

    def run(self) -> None:
        heap = self._heap
        with _collecting_rarely():
            while heap:
                time_s, _, timer, argument = heappop(heap)
                self.now_s = time_s
                timer(argument, time_s)

    def stop(self) -> None:
        """After the event in hand, whatever more it sets."""
        self.call_at(self.now_s, lambda _, __: self._heap.clear())


@contextmanager
def _collecting_rarely() -> Iterator[None]:
    """An ended request leaves no cycle, so searching those in flight for one is time lost."""
    usual = gc.get_threshold()
    if not 0 < usual[0] < _OBJECTS_PER_COLLECTION:  # Another simulation has seen to it, and will undo it.
        yield
        return
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    try:
        yield
    finally:
        gc.set_threshold(*usual)
