"""Carries out a shift. The gateway reads its share from the shift's row, so each step is one write."""

import time
from itertools import accumulate
from typing import Any

from benchmarks.errors import Stopped
from benchmarks.record_layout import UNFINISHED
from benchmarks.reports.objectives import INCONCLUSIVE
from console.gateways.judging import PASSED, is_clearly_lost, judge_step
from console.gateways.models import Shift
from console.gateways.services import promote
from console.gateways.traffic import MOST_RECORDS, unpack
from console.jobs.claims import Claim
from console.jobs.registry import executes
from console.rollouts.models import Outcome
from gateway.records import Record
from tuner.guard import LOOK_LENGTHS

_POLL_S = 0.5
_LATE_BATCH_S = 30.0  # Batches of several instances come out of order.


@executes(Shift)
def execute_shift(shift: Shift, claim: Claim) -> None:
    while not shift.outcome:
        percent = shift.percent
        claim.save(shift, step_began_s=time.time())  # After a worker's death, the step begins again.
        claim.phase(f"Step {len(shift.steps) + 1} of {len(shift.percents)}: {percent:g}% goes to the new replicas")
        step = _Step(shift, claim).watch() | {"percent": percent}
        claim.write(lambda step=step: _end_step(shift, claim, step))  # type: ignore[misc]


def _end_step(shift: Shift, claim: Claim, step: dict[str, Any]) -> None:
    stored = shift.row().get()  # A write may be tried again.
    if stored.stop_requested:
        raise Stopped
    claim.save(shift, steps=[*stored.steps, step])
    reason = f"At {step['percent']:g}% of the traffic: {step['why']}"
    if step["result"] != PASSED:
        claim.save(
            shift, outcome=Outcome.PAUSED if step["result"] == INCONCLUSIVE else Outcome.ROLLED_BACK, reason=reason
        )
    elif len(shift.steps) == len(shift.percents):
        promote(shift, reason)


class _Step:
    def __init__(self, shift: Shift, claim: Claim) -> None:
        self._shift, self._claim, self._began_s = shift, claim, shift.step_began_s or 0.0
        self._old: list[Record] = []
        self._new: list[Record] = []
        self._read: set[int] = set()
        self._read_s = self._began_s
        self._old_name = shift.gateway.set_name
        olds, news = shift.old_targets.count(), shift.new_targets.count()
        # With more of the traffic for each replica than the old have, equal ones would look worse.
        self._is_comparable = shift.percent * olds <= (100 - shift.percent) * news

    def watch(self) -> dict[str, Any]:
        shift, slo = self._shift, self._shift.slo
        for look, lengths in enumerate(accumulate(LOOK_LENGTHS)):
            while True:
                time.sleep(_POLL_S)
                if self._claim.should_stop():
                    raise Stopped
                new = self._claim.patiently(self._read_more)
                is_over = time.time() >= self._began_s + lengths * shift.step_s or len(new) >= MOST_RECORDS * (look + 1)
                if is_over or is_clearly_lost(new[-5000:], slo):
                    break
            is_last = shift.percent == 100
            step = judge_step(self._old, new, slo, look=look, is_last=is_last, is_comparable=self._is_comparable)
            if step["result"] != INCONCLUSIVE:
                break
        return step

    def _read_more(self) -> list[Record]:
        """The new set's requests so far, with a failure for each that is overdue."""
        gateway, name = self._shift.gateway, self._shift.set_name
        recent = gateway.batches.filter(ended_s__gte=max(self._began_s, self._read_s - _LATE_BATCH_S))
        for batch in gateway.batches.filter(pk__in=set(recent.values_list("pk", flat=True)) - self._read):
            self._read.add(batch.pk)
            self._read_s = max(self._read_s, batch.ended_s)
            arrived = [each for each in unpack(batch) if each.start_s >= self._began_s]
            self._new += [each for each in arrived if each.set == name]
            self._old += [each for each in arrived if each.set == self._old_name]
        del self._old[:-MOST_RECORDS]
        overdue = sum(each.overdue.get(name, 0) for each in gateway.live_instances())
        return self._new + [Record(start_s=time.time(), e2e_s=0, prompt_tokens=1, status=UNFINISHED)] * overdue
