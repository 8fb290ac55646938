"""Runs the scheduler on the wall clock."""

import asyncio
import time
from dataclasses import dataclass, field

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
    def __init__(self, scheduler: Scheduler) -> None:
        self._power = PowerModel()
        self.scheduler, self.metrics = scheduler, Metrics(scheduler, self._power)
        self._loop_task: asyncio.Task[None] | None = None

    def submit(self, sequence: Sequence) -> Output:
        output = sequence.owner = Output()
        self.scheduler.add(sequence)
        if self._loop_task is None or self._loop_task.done():
            self._loop_task = asyncio.create_task(self._run())
        return output

    def abandon(self, sequence: Sequence) -> None:
        self.scheduler.abort(sequence)
        sequence.owner.abandoned = True
        sequence.owner.changed.set()

    async def _run(self) -> None:
        ends_at = time.monotonic()
        self._power.set_stepping(True)
        while not self.scheduler.is_idle:
            began_at = time.monotonic()
            step = self.scheduler.advance()
            self.metrics.finishing = len(step.finished)
            ends_at = max(ends_at, began_at - _CATCH_UP_S) + step.duration_s
            await asyncio.sleep(ends_at - time.monotonic())
            self._publish(step, began_at)
        self._power.set_stepping(False)

    def _publish(self, step: Step, began_at: float) -> None:
        now, self.metrics.finishing = time.monotonic(), 0
        for sequence in step.admitted:
            sequence.owner.admitted_at = began_at
        for sequence in step.started:
            sequence.owner.started_at = now
            if not sequence.owner.abandoned:  # At once, as in vLLM, so a cancelled request is in no later histogram.
                self.metrics.observe(ttft=now - sequence.owner.arrived_at)
        for sequence in (*self.scheduler.running, *step.finished):
            output = sequence.owner
            if (tokens := self.scheduler.generated(sequence)) > output.tokens:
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
