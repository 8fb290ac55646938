"""Leaves the middle of a stream in the kernel for a while, and reads it in one go.

Only a reply's first and last tokens are timed, and a read costs several times what parsing its token does.
"""

import heapq
import math
from itertools import count
from typing import TYPE_CHECKING

from benchmarks.load.request import Request

if TYPE_CHECKING:
    from benchmarks.load.connection import Connection

_LONGEST_S = 0.25
_FORGIVEN_SURPRISES = 2
_FORGIVEN_SHARE = 0.0005  # Of the times that a stream was parked.


class Parking:
    def __init__(self, *, lengths_are_known: bool) -> None:
        self._trusted = lengths_are_known
        self._parked: list[tuple[float, int, Connection]] = []
        self._order = count()
        self._surprises = 0
        self.is_crowded = False
        self.next_at = math.inf

    def park(self, connection: "Connection", request: Request) -> bool:
        """For half the time that the reply still needs at its pace so far, so that its end is read promptly."""
        reply = request.reply
        tokens = reply.usage_tokens or reply.outputs
        if not (self._trusted and self.is_crowded) or reply.first_at is None or reply.outputs < 2 or tokens < 2:
            return False
        gap_s = (reply.last_at - reply.first_at) / (tokens - 1)
        rest_s = min((request.shape.output_tokens - tokens - 1) * gap_s / 2, _LONGEST_S)
        if rest_s <= 1.5 * gap_s:
            return False
        heapq.heappush(self._parked, (reply.last_at + rest_s, next(self._order), connection))
        self.next_at = self._parked[0][0]
        return True

    def wake_next(self) -> None:
        _, order, connection = heapq.heappop(self._parked)
        self.next_at = self._parked[0][0] if self._parked else math.inf
        request = connection.request
        connection.wake()
        if request and connection.request is not request:  # It ended while parked, so we were late to see that.
            self._surprises += 1
            self._trusted = self._trusted and self._surprises <= _FORGIVEN_SURPRISES + _FORGIVEN_SHARE * order
