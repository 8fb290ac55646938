"""Load that goes on from one measurement to the next, so that no time goes to draining and warming up again."""

import contextlib
import time
from collections.abc import Callable
from typing import Self

from msgspec.structs import replace

from benchmarks.load.generator import LoadGenerator, Progress, divided
from benchmarks.load.messages import Cut, Plan, Steer, frame
from benchmarks.workloads.spec import Load

_SETTLING_POLL_S = 0.05


class Traffic:
    """It begins with enough processes for the `busiest` load that may follow."""

    def __init__(self, busiest: Load) -> None:
        self._busiest = busiest
        self._flow: _Flow | None = None
        self.plan: Plan | None = None  # Of what is flowing.

    def can_go_on(self, load: Load) -> bool:
        """Users cannot become arrivals, nor arrivals users."""
        is_alike = self.plan and bool(self.plan.load.concurrency) == bool(load.concurrency)
        return bool(is_alike and self._flow and self._flow.is_alive)

    def generator(self, plan: Plan, *, is_glimpse: bool, should_stop: Callable[[], bool]) -> LoadGenerator:
        """For one measurement, which holds every request that was in flight during it."""
        if not (self._flow and self.plan and self.can_go_on(plan.load) and plan == replace(self.plan, load=plan.load)):
            self.end()
            sized = max(
                (divided(replace(plan, load=each)) for each in (plan.load, self._busiest)), key=lambda each: each.shards
            )
            self._flow = _Flow(
                replace(sized, load=plan.load, goes_on=True), shards=range(sized.shards), should_stop=should_stop
            )
        self.plan, self._flow.load, self._flow.is_glimpse = plan, plan.load, is_glimpse
        return self._flow

    def end(self) -> None:
        flow, self._flow, self.plan = self._flow, None, None
        if flow:
            flow.end()


class _Flow(LoadGenerator):
    """Each `with` is a measurement, on a clock of its own. Leaving it, or `stop`, leaves the load running."""

    load: Load
    is_glimpse = _is_cut = False

    def __enter__(self) -> Self:
        if not self._processes:
            return super().__enter__()
        self._start_at, self._stopped_at_s = time.monotonic(), None
        self._latest, self._heard_at_s = {}, [0.0] * len(self._shards)
        self._order(Steer(self._start_at, self.load))
        return self

    def __exit__(self, *raised: object) -> None:
        if any(raised) or self.failure:
            self.end()

    @property
    def is_alive(self) -> bool:
        return bool(self._processes) and all(process.poll() is None for process in self._processes)

    def collect(self, wait_s: float) -> Progress:
        left_s = self.load.last_due_s - self.elapsed_s
        is_settled = sum(batch.is_settled for batch in self._latest.values()) == len(self._shards)
        if not self._is_cut and left_s <= 0 and (is_settled or self.is_glimpse):
            self._order(Cut())
        return super().collect(min(wait_s, left_s if left_s > 0 else _SETTLING_POLL_S))

    def stop(self) -> None:
        if not self._is_cut:
            self._stopped_at_s = self.elapsed_s
            self._order(Cut())

    def end(self) -> None:
        self._cleanup.close()

    def _order(self, order: Steer | Cut) -> None:
        self._is_cut = isinstance(order, Cut)
        for pipe in self._orders:
            with contextlib.suppress(BrokenPipeError):  # Its reader reports the death.
                pipe.write(frame(order))
