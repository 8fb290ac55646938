"""A set of replicas behind one dispatcher: the runtime that the policies drive."""

import asyncio
from collections.abc import Sequence
from random import SystemRandom
from time import monotonic
from typing import Any

from benchmarks.slo import Slo
from gateway.legs import Leg
from gateway.lengths import LengthLearner
from gateway.replicas import Replica
from gateway.settings import UpstreamSettings
from tuner.policies.dispatcher import Dispatcher
from tuner.policies.settings import Policies
from tuner.policies.traffic import Attempt, Request, Timer, Upstream

Member = tuple[Replica, UpstreamSettings]


class Lane:
    def __init__(self, name: str, members: Sequence[Member], policies: Policies, slo: Slo) -> None:
        self.name, self._loop = name, asyncio.get_running_loop()
        self._upstreams: dict[tuple[str, bool], Upstream] = {}
        self._members: dict[Upstream, Member] = {}
        self.lengths: LengthLearner | None = None
        self._take(members, policies, slo)
        self.dispatcher = Dispatcher(self, list(self._members), policies, slo=slo, seed=SystemRandom().getrandbits(32))

    def update(self, members: Sequence[Member], policies: Policies, slo: Slo) -> None:
        """Requests in flight go on, and count against the new limit."""
        if (list(members), policies, slo) != (list(self._members.values()), self.policies, self.slo):
            self._take(members, policies, slo)
            self._reconfigure()

    def learn(self) -> None:
        if self.lengths and self.lengths.learn() and self.policies.bins > 1:
            self._reconfigure()

    def send(self, attempt: Attempt) -> None:
        exchange = attempt.request.owner
        attempt.handle = Leg(exchange, attempt, *self._members[attempt.upstream], holds=self._may_replace_attempts)
        exchange.send(attempt.handle)

    def cancel(self, attempt: Attempt) -> None:
        if attempt.handle:
            attempt.handle.cancel()

    def refuse(self, request: Request, reason: str) -> None:
        if request.owner:
            request.owner.refuse(reason)

    def call_at(self, time_s: float, timer: Timer, argument: Any) -> None:
        self._loop.call_later(max(time_s - monotonic(), 0), _ring, timer, argument, time_s)

    def _take(self, members: Sequence[Member], policies: Policies, slo: Slo) -> None:
        known = self._upstreams
        self._members = {
            known.setdefault((each.url, each.fallback), Upstream(len(known), each.fallback)): (replica, each)
            for replica, each in members
        }
        self.policies, self.slo = policies, slo
        self._may_replace_attempts = bool(
            policies.hedge or policies.retries or policies.retry_after_s or policies.deadline_s
        )
        self.lengths = LengthLearner(policies, self.lengths) if policies.uses_lengths else None

    def _reconfigure(self) -> None:
        bins = self.lengths.bins if self.lengths else None
        self.dispatcher.reconfigure(list(self._members), self.policies, monotonic(), slo=self.slo, bins=bins)


def _ring(timer: Timer, argument: Any, time_s: float) -> None:
    timer(argument, max(monotonic(), time_s))  # The loop rounds to a millisecond, so it can be early.
