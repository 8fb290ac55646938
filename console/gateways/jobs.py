"""Carries out a shift. The gateway reads its share from the shift's row, so each step is one write."""

import time
from itertools import accumulate
from typing import Any

from benchmarks.errors import Stopped
from benchmarks.record_layout import UNFINISHED
from benchmarks.reports.comparison import regressions
from benchmarks.reports.objectives import INCONCLUSIVE, MET, MISSED, good_requests
from benchmarks.slo import Slo
from console.gateways.models import Shift
from console.gateways.services import promote
from console.gateways.traffic import MOST_RECORDS, report_on, unpack
from console.jobs.claims import Claim
from console.jobs.registry import executes
from console.rollouts.models import Outcome
from gateway.records import Record, as_records
from tuner.guard import LOOK_LENGTHS, early_stop_rule, probe_verdict, requests_needed

PASSED, WORSE = "passed", "worse"
_FEWEST_REQUESTS = 30
_SHOWN = ("source", "requests", "attainment", "ttft_ms", "e2e_ms")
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
                if is_over or _is_clearly_lost(new[-5000:], slo):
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


def _is_clearly_lost(new: list[Record], slo: Slo) -> bool:
    records, rule = as_records(new, start_s=0), early_stop_rule(slo)
    return int((~good_requests(records, slo)).sum()) >= max(rule.misses, min(rule.share, 1) * len(records))


def judge_step(
    old: list[Record], new: list[Record], slo: Slo, *, look: int, is_last: bool, is_comparable: bool
) -> dict[str, Any]:
    """The new replicas against the SLO, and against the old on the same traffic.

    The last step must prove the SLO. An earlier one need only be within it, since it has few requests.
    """
    before, after = report_on(old, slo), report_on(new, slo)
    verdict, count = probe_verdict([as_records(new, start_s=0)], slo, look), after["requests"]["sent"] if after else 0
    no_rates = {"goodput_rps": None}  # The two get different shares.
    worse = regressions(before | no_rates, after | no_rates) if before and after and is_comparable else []
    if after and (verdict == MISSED or _is_clearly_lost(new, slo)):
        late = round(count * (1 - after["attainment"]))
        result, why = MISSED, f"The new replicas missed the SLO: {late:,} of {count:,} requests were late or failed."
    elif worse:
        result, why = WORSE, f"On the same traffic, the new replicas are worse than the old. {' '.join(worse)}"
    elif verdict == MET or (not is_last and after and after["within_slo"] and count >= _FEWEST_REQUESTS):
        standing = "met the SLO" if verdict == MET else "were within the SLO as measured"
        result, why = PASSED, f"The new replicas {standing} over {count:,} requests."
    else:
        needed = requests_needed(slo, look) if is_last else _FEWEST_REQUESTS
        doubt = f"it takes at least {needed:,}" if count < needed else "too many were late to be sure"
        result, why = INCONCLUSIVE, f"The new replicas got {count:,} requests, and {doubt}."
    sides = {side: each and {key: each[key] for key in _SHOWN} for side, each in (("old", before), ("new", after))}
    return {"result": result, "why": why, "compared": is_comparable and bool(before), **sides}
