"""Virtual time: what happens next, and when."""

import heapq
from typing import Any

from tuner.policies.traffic import Timer


class Events:
    """Events at one time happen in the order in which they were set."""

    def __init__(self) -> None:
        self._heap: list[tuple[float, int, Timer, Any]] = []
        self._count, self.now_s = 0, 0.0

    def call_at(self, time_s: float, timer: Timer, argument: Any = None) -> None:
        self._count += 1
        heapq.heappush(self._heap, (time_s, self._count, timer, argument))

    def run(self) -> None:
        heap, pop = self._heap, heapq.heappop
        while heap:
            time_s, _, timer, argument = pop(heap)
            self.now_s = time_s
            timer(argument, time_s)

    def stop(self) -> None:
        """After the event in hand, whatever more it sets."""
        self.call_at(self.now_s, lambda _, __: self._heap.clear())
