"""Virtual time: what happens next, and when."""

import gc
from contextlib import ExitStack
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
        heap, usual = self._heap, gc.get_threshold()
        with ExitStack() as undo:
            # An ended request leaves no cycle, so searching those in flight for one is time lost.
            if 0 < usual[0] < _OBJECTS_PER_COLLECTION:  # Otherwise another simulation has seen to it, and will undo it.
                gc.set_threshold(_OBJECTS_PER_COLLECTION)
                undo.callback(gc.set_threshold, *usual)
            while heap:
                time_s, _, timer, argument = heappop(heap)
                self.now_s = time_s
                timer(argument, time_s)

    def stop(self) -> None:
        """After the event in hand, whatever more it sets."""
        self.call_at(self.now_s, lambda _, __: self._heap.clear())
