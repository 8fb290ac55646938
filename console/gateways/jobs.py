"""Carries out a preview, and a shift. The gateway reads its share from the shift's row, so each step is one write."""

import time
from itertools import accumulate
from typing import Any

from benchmarks.errors import Stopped
from benchmarks.http_client import unless_stopped
from benchmarks.reports.comparison import regressions
from benchmarks.reports.objectives import INCONCLUSIVE, MET, MISSED, bad_requests
from benchmarks.servers.discovery import discover
from benchmarks.slo import Slo
from console.gateways.models import Preview, Shift
from console.gateways.services import promote
from console.gateways.traffic import MOST_RECORDS, report_on, traffic_of, unpack
from console.jobs.claims import Claim
from console.jobs.registry import executes
from console.rollouts.models import Outcome
from console.targets.selectors import endpoint_of
from console.targets.servers import launcher_for
from console.workloads.services import with_data
from gateway.cache_preview import preview
from gateway.records import Record, as_records
from tuner.guard import FEWEST_REQUESTS, LOOK_LENGTHS, WORSE, early_stop_rule, probe_verdict, requests_needed, ruling

PASSED = "passed"
_RECENT_REQUESTS = 5000
_SHOWN = ("source", "requests", "attainment", "ttft_ms", "itl_ms", "max_itl_ms", "e2e_ms", "prefix_cache")
_POLL_S = 0.5
_LATE_BATCH_S = 30.0  # Batches of several instances come out of order.


@executes(Preview)
def execute_preview(job: Preview, claim: Claim) -> None:
    with launcher_for(job, claim) as launcher:
        endpoint = launcher.start(job.spec.own_knobs or {}, claim.should_stop)
        server = unless_stopped(lambda: discover(endpoint, job.spec.model, job.spec.engine_name), claim.should_stop)
        work = {"endpoint": endpoint, "server": server, "workload": with_data(job.workload), "load": job.load}
        result = preview(job.cache_settings, claim.phase, should_stop=claim.should_stop, **work)
        claim.save(job, result=result, simulated=server.is_simulated)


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
        self._must_compare = (
            shift.percent == 100
            and not any(step["compared"] for step in shift.steps)
            and any(map(endpoint_of, shift.old_targets.all()))
        )
        self._earlier: list[Record] = []
        if self._must_compare:  # With what the old set did when it last had all the traffic.
            began_s = (shift.started_at or shift.created_at).timestamp()
            earlier = traffic_of(shift.gateway, began_s - sum(LOOK_LENGTHS) * shift.step_s, began_s)
            self._earlier, self._is_comparable = [each for each in earlier if each.set == self._old_name], olds <= news

    def watch(self) -> dict[str, Any]:
        shift, slo = self._shift, self._shift.slo
        for look, lengths in enumerate(accumulate(LOOK_LENGTHS)):
            while True:
                time.sleep(_POLL_S)
                if self._claim.should_stop():
                    raise Stopped
                new = self._claim.patiently(self._read_more)
                is_over = time.time() >= self._began_s + lengths * shift.step_s or len(new) >= MOST_RECORDS * (look + 1)
                if is_over or _is_clearly_lost(new, slo):
                    break
            is_last = shift.percent == 100
            step = judge_step(
                self._earlier if is_last else self._old,
                new,
                slo,
                look=look,
                is_last=is_last,
                is_comparable=self._is_comparable,
                must_compare=self._must_compare,
            )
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
        return self._new + [Record(start_s=time.time(), e2e_s=0, prompt_tokens=1, status="overdue")] * overdue


def _is_clearly_lost(new: list[Record], slo: Slo) -> bool:
    records, rule = as_records(new[-_RECENT_REQUESTS:], start_s=0), early_stop_rule(slo)
    return int(bad_requests(records, slo).sum()) >= max(rule.misses, min(rule.share, 1) * len(records))


def judge_step(
    old: list[Record],
    new: list[Record],
    slo: Slo,
    *,
    look: int,
    is_last: bool,
    is_comparable: bool,
    must_compare: bool = False,
) -> dict[str, Any]:
    """The new replicas against the SLO, and against the old on the same traffic.

    The last step must prove the SLO. An earlier one need only be within it, since it has few requests.
    """
    before, after, records = report_on(old, slo), report_on(new, slo), as_records(new, start_s=0)
    verdict, count = MISSED if _is_clearly_lost(new, slo) else probe_verdict([records], slo, look), len(records)
    no_rates = {"goodput_rps": None}  # The two get different shares.
    worse = regressions(before | no_rates, after | no_rates) if before and after else []
    # Replicas that are no worse although each has more to do have been compared too.
    is_compared = bool(
        before and after and before["requests"]["sent"] >= FEWEST_REQUESTS and (is_comparable or not worse)
    )
    will_do = verdict == INCONCLUSIVE and not is_last and after and after["within_slo"] and count >= FEWEST_REQUESTS
    result = ruling(
        MET if will_do else verdict,
        is_worse=is_comparable and bool(worse),
        lacks_comparison=must_compare and not is_compared,
    )
    if result == MISSED:
        late = int(bad_requests(records, slo).sum())
        why = f"The new replicas missed the SLO: {late:,} of {count:,} requests were late or failed."
        for each in after["objectives"] if after else ():
            if each["unit"] == "gaps":
                why += f" So were {each['misses']:,} of {each['count']:,} gaps, for {each['spec']}."
    elif result == WORSE:
        why = f"On the same traffic, the new replicas are worse than the old. {' '.join(worse)}"
    elif result == MET:
        standing = "met the SLO" if verdict == MET else "were within the SLO as measured"
        result, why = PASSED, f"The new replicas {standing} over {count:,} requests."
    elif verdict == MET:
        cause = f"They are fewer, which may be why: {' '.join(worse)}" if worse else "Those had too few requests."
        why = f"The new replicas met the SLO, but no step could compare them with the old. {cause}"
    else:
        needed = requests_needed(slo, look) if is_last else FEWEST_REQUESTS
        doubt = f"it takes at least {needed:,}" if count < needed else "too many were late or not measured to be sure"
        why = f"The new replicas got {count:,} requests, and {doubt}."
    sides = {side: each and {key: each[key] for key in _SHOWN} for side, each in (("old", before), ("new", after))}
    return {"result": result, "why": why, "compared": is_compared or result == WORSE, **sides}
