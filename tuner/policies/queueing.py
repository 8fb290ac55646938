"""Who goes next when a place comes free."""

import heapq
from collections.abc import Callable, Mapping

from tuner.policies.settings import Policies
from tuner.policies.traffic import Request

Order = Callable[[Request], float]  # The lowest goes first, and among equals the earliest.

_PROMPT_TOKENS_PER_OUTPUT_TOKEN = 20  # In the work that they take.
_NEW_SAMPLE_WEIGHT = 0.01


def first_come(request: Request) -> float:
    return request.arrived_s


class ByPriority:
    def __init__(self, priorities: Mapping[str, int]) -> None:
        self._priorities = priorities

    def __call__(self, request: Request) -> float:
        return self._priorities.get(request.cohort, 0)


class ShortestFirst:
    """A request counts as having come later the larger it is, by under `overtake_s`. So none starves."""

    def __init__(self, overtake_s: float) -> None:
        self._overtake_s, self._usual_work = overtake_s, 0.0

    def __call__(self, request: Request) -> float:
        work = 1 + request.expected_tokens + request.prompt_tokens / _PROMPT_TOKENS_PER_OUTPUT_TOKEN
        self._usual_work += (work - self._usual_work) * (_NEW_SAMPLE_WEIGHT if self._usual_work else 1)
        return request.arrived_s + self._overtake_s * work / (work + self._usual_work)


class Queue:
    def __init__(self, order: Order) -> None:
        self._order, self._pushes = order, 0
        self._heap: list[tuple[float, int, Request]] = []
        self.length = 0

    def push(self, request: Request) -> None:
        request.is_queued = True
        self.length += 1
        self._pushes += 1
        heapq.heappush(self._heap, (self._order(request), self._pushes, request))

    def remove(self, request: Request) -> None:
        request.is_queued = False
        self.length -= 1
        if len(self._heap) > 2 * self.length + 64:  # Those that are always overtaken would never be popped.
            self._heap = [entry for entry in self._heap if entry[2].is_queued]
            heapq.heapify(self._heap)

    def pop(self) -> Request:
        while not (request := heapq.heappop(self._heap)[2]).is_queued:
            pass
        self.remove(request)
        return request


def new_queue(policies: Policies) -> Queue:
    if policies.queue == "priority":
        return Queue(ByPriority(policies.priorities))
    return Queue(ShortestFirst(policies.overtake_s) if policies.queue == "shortest-first" else first_come)
