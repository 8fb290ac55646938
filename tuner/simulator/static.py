"""Replicas with static batches, drawn from one set of bins. A batch's replies all end when its longest does."""

from typing import NamedTuple

from tuner.engine.profiles import Profile
from tuner.policies.batching import Batch, Batcher
from tuner.policies.traffic import Attempt
from tuner.simulator.events import Events
from tuner.simulator.servers import Replies, Usage, output_tokens_of


class _Running(NamedTuple):
    replica: int
    batch: Batch
    left_tokens: list[int]  # Each member's, as it began.
    steps: int
    began_s: float
    first_s: float


class StaticPool:
    """An attempt's handle is the tokens that it has had so far."""

    def __init__(
        self,
        profile: Profile,
        batcher: Batcher,
        events: Events,
        replies: Replies,
        *,
        slownesses: list[float],
        kv_tokens: int,
        batch_wait_s: float,
    ) -> None:
        self._profile, self._batcher, self._call_at, self._replies = profile, batcher, events.call_at, replies
        self.slownesses, self._kv_tokens, self._batch_wait_s = slownesses, kv_tokens, batch_wait_s
        self._idle = (1 << len(slownesses)) - 1  # A bit a replica.
        self._serving = [(1 << each.stop) - (1 << each.start) for each in batcher.replicas_of]
        self._running: dict[int, _Running] = {}
        self._usage = Usage()

    def add(self, attempt: Attempt, now_s: float) -> None:
        attempt.handle = 0
        self._offer_soon(self._batcher.add(attempt, now_s), now_s)

    def abort(self, attempt: Attempt, now_s: float) -> None:
        """A batch that has begun runs on."""
        self._batcher.remove(attempt)

    def usage(self, now_s: float) -> Usage:
        busy_s = self._usage.busy_s + sum(now_s - each.began_s for each in self._running.values())
        so_far = self._usage
        return Usage(busy_s=busy_s, batches=so_far.batches, members=so_far.members, stragglers=so_far.stragglers)

    def gauges(self) -> dict[str, float]:
        running = sum(len(each.left_tokens) for each in self._running.values())
        return {"running": running, "waiting": self._batcher.waiting}

    def _offer_soon(self, number: int, now_s: float) -> None:
        if self._idle & self._serving[number]:
            self._call_at(now_s, self._offer, number)  # Requests that come together start together.
        if self._batch_wait_s:
            self._call_at(now_s + self._batch_wait_s, self._offer, number)

    def _offer(self, number: int, now_s: float) -> None:
        while (idle := self._idle & self._serving[number]) and self._begin(idle.bit_length() - 1, now_s):
            pass

    def _begin(self, replica: int, now_s: float) -> bool:
        batch = self._batcher.take(replica, now_s, most_tokens=self._kv_tokens) if self._batcher.waiting else None
        if batch is None:
            return False
        left_tokens = [output_tokens_of(each) - each.handle for each in batch.members]
        context_tokens = sum(each.request.prompt_tokens + each.handle for each in batch.members)
        profile, size, steps = self._profile, len(left_tokens), int(min(max(left_tokens), batch.most_steps))
        first_s = profile.step_s + context_tokens * (profile.prefill_token_s + profile.cached_token_s)
        # Members that are done are padded, so they cost as much as the others.
        step_s = (
            profile.step_s + size * profile.sequence_s + (context_tokens + size * steps / 2) * profile.cached_token_s
        )
        slowness = self.slownesses[replica]
        running = self._running[replica] = _Running(replica, batch, left_tokens, steps, now_s, first_s * slowness)
        self._idle ^= 1 << replica
        self._usage.batches += 1
        self._usage.members += size
        self._call_at(now_s + running.first_s, self._first_tokens, running)
        self._call_at(now_s + running.first_s + (steps - 1) * step_s * slowness, self._end, running)
        return True

    def _first_tokens(self, running: _Running, now_s: float) -> None:
        for attempt in running.batch.members:
            if attempt.is_live and not attempt.handle:
                attempt.request.owner.served_s = running.began_s
                self._replies.first_token(attempt, now_s)

    def _end(self, running: _Running, now_s: float) -> None:
        replica, batch, left_tokens, steps, began_s, first_s = self._running.pop(running.replica)
        self._usage.busy_s += now_s - began_s
        self._batcher.observe(
            batch, first_s=first_s, took_s=now_s - began_s, fewest_tokens=min(steps, *left_tokens), most_tokens=steps
        )
        self._idle |= 1 << replica
        for attempt, left in zip(batch.members, left_tokens, strict=True):
            if attempt.is_live and left > steps:
                attempt.handle += steps
                self._usage.stragglers += 1
                self._offer_soon(self._batcher.add(attempt, now_s, is_straggler=True), now_s)
            elif attempt.is_live:
                self._replies.finished(attempt, now_s, attempt.handle + left)
        if self._batcher.waiting:
            self._call_at(now_s, self._go_on, replica)  # After the users that it has just answered ask again.

    def _go_on(self, replica: int, now_s: float) -> None:
        if self._idle >> replica & 1:
            self._begin(replica, now_s)
