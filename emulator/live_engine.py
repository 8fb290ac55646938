"""Runs the scheduler on the wall clock."""

import asyncio
import time
from dataclasses import dataclass, field

from benchmarks.monitoring.buckets import Buckets
from emulator.metrics import Metrics, PowerModel
from tuner.engine.scheduler import Scheduler, Sequence, Step

_CATCH_UP_S = 0.02  # Timers fire late. Up to this much is made up, so that steps keep their average length.


@dataclass(slots=True)
class Output:
    """The owner of a sequence. `changed` is set when it has new tokens, or its client has left."""

    arrived_at: float = field(default_factory=time.monotonic)
    admitted_at: float = 0.0
    started_at: float = 0.0
    last_chunk_at: float = 0.0
    tokens: int = 0
    abandoned: bool = False
    changed: asyncio.Event = field(default_factory=asyncio.Event)


class LiveEngine:
    """With a scheduler for each data-parallel replica, which has `cards` to itself."""

    def __init__(
        self, *schedulers: Scheduler, cards: int = 1, speedup: float = 1.0, buckets: Buckets | None = None
    ) -> None:
        self.schedulers, self.profile, self._speedup = schedulers, schedulers[0].profile, speedup
        indexes = (range(place * cards, (place + 1) * cards) for place in range(len(schedulers)))
        self._power = {each: PowerModel(cards=next(indexes)) for each in schedulers}
        self.metrics = Metrics(self._power, buckets or {})
        self._loop_tasks: dict[Scheduler, asyncio.Task[None]] = {}

    def submit(self, sequence: Sequence) -> Output:
        output = sequence.owner = Output()
        scheduler = min(self.schedulers, key=lambda each: len(each.running) + len(each.waiting))
        scheduler.add(sequence)
        if scheduler not in self._loop_tasks or self._loop_tasks[scheduler].done():
            self._loop_tasks[scheduler] = asyncio.create_task(self._run(scheduler))
        return output

    def abandon(self, sequence: Sequence) -> None:
        for scheduler in self.schedulers:
            scheduler.abort(sequence)
        sequence.owner.abandoned = True
        sequence.owner.changed.set()

    async def _run(self, scheduler: Scheduler) -> None:
        ends_at = time.monotonic()
        self._power[scheduler].set_stepping(True)
        while not scheduler.is_idle:
            began_at = time.monotonic()
            step = scheduler.advance()
            self.metrics.finishing += len(step.finished)
            ends_at = max(ends_at, began_at - _CATCH_UP_S) + step.duration_s / self._speedup
            await asyncio.sleep(ends_at - time.monotonic())
            self._publish(scheduler, step, began_at)
        self._power[scheduler].set_stepping(False)

    def _publish(self, scheduler: Scheduler, step: Step, began_at: float) -> None:
        now = time.monotonic()
        self.metrics.finishing -= len(step.finished)
        for sequence in step.admitted:
            sequence.owner.admitted_at = began_at
        for sequence in step.started:
            sequence.owner.started_at = now
            if not sequence.owner.abandoned:  # At once, as in vLLM, so a cancelled request is in no later histogram.
                self.metrics.observe(ttft=now - sequence.owner.arrived_at)
        for sequence in (*scheduler.running, *step.finished):
            output = sequence.owner
            if (tokens := scheduler.generated(sequence)) > output.tokens:
                if output.tokens:
                    self.metrics.observe(itl=now - output.last_chunk_at)
                output.tokens, output.last_chunk_at = tokens, now
                output.changed.set()
        for sequence in step.finished:
            if (output := sequence.owner).abandoned:
                continue
            self.metrics.observe(
                queue=output.admitted_at - output.arrived_at,
                prefill=output.started_at - output.admitted_at,
                decode=now - output.started_at,
                e2e=now - output.arrived_at,
                tpot=(now - output.started_at) / max(sequence.output_tokens - 1, 1),  # 0 for one token, as in vLLM.
                prompt_tokens=sequence.prompt_tokens,
                output_tokens=sequence.output_tokens,
            )
