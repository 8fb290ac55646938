"""What tailtuner itself does to a monitored server, whose metrics cannot tell that from real traffic or an outage."""

import math
import sys
from itertools import chain

import numpy as np
from django.conf import settings
from django.db.models import Max, Q
from msgspec.structs import replace

from benchmarks.monitoring.compliance import NOW_S
from benchmarks.monitoring.histograms import LATENCIES, LENGTHS, REPLIES, SERVER_STAGES, Tally
from benchmarks.records import Records
from benchmarks.slo import POOLED
from console.jobs.models import ACTIVE_STATES, Job, State
from console.jobs.target_spec import host_and_port
from console.monitoring.models import Monitor, Source, Status, silence_s
from console.rollouts.models import Rollout, Step
from console.runs.models import RecordChunk, Run
from console.studies.models import Study

_PROMETHEUS_LAG_INTERVALS = 4  # Its samples are as old as its own scrape interval.
_CLEAR_S = 2 * NOW_S  # With no load of ours, in which an alert can fire or resolve.
_STORED_WITHIN_S = 3  # A request's record, after its end.
_TPOT_SLACK = 1.05  # Unlike the other latencies, it can read a little lower at the client.


def without_own_load(status: Status, tally: Tally, *, inside: float, since_s: float, now_s: float) -> Tally:
    """What users sent. `inside` is the number of requests in the server, and `since_s` when it was last read.

    A job's time is left out whole, since users are then slow on purpose. That would blind a monitor if jobs kept
    coming, so those that follow without a clear spell only have their own requests taken out.
    """
    memory, lag = status.remembered, _PROMETHEUS_LAG_INTERVALS * (status.monitor.source == Source.PROMETHEUS)
    jobs = _loading_jobs(status, since_s=since_s - lag * settings.MONITOR_INTERVAL_S)
    if jobs:
        memory.spell_s = now_s if now_s - memory.loaded_s > _CLEAR_S else memory.spell_s
        memory.loaded_s = now_s
    memory.excused = [each for each in jobs if each in memory.excused or now_s - memory.spell_s <= silence_s()]
    memory.own_load = bool(memory.excused)
    stored = RecordChunk.objects.filter(run__in=memory.runs, pk__gt=memory.newest_chunk)
    chunks = dict(stored.values_list("pk", "count"))
    memory.newest_chunk = max(chunks, default=memory.newest_chunk)
    if memory.own_load:
        memory.held, memory.chunks = b"", []
        return Tally(own_load_s=tally.seen_s, restarts=tally.restarts, vitals=tally.vitals)
    if jobs:
        mixed = (*LENGTHS, *SERVER_STAGES, POOLED, REPLIES)  # With ours. Only each request's latencies are sorted out.
        kept = {key: each for key, each in tally.histograms.items() if key not in mixed}
        tally = replace(tally, histograms=kept, backlog_growth=0.0)
    if not (jobs or memory.held or any(memory.chunks)):
        return tally
    # A record can be stored before the metrics show its request, so it is only held back until they surely do.
    memory.chunks.append(list(chunks))
    due, memory.chunks = memory.chunks[: -1 - lag], memory.chunks[-1 - lag :]
    pool = (Tally.decode(memory.held) + Tally(histograms=tally.histograms)).without(_at_most(due))
    # It can also be stored after, so as many of the slowest are held back as may be ours and have none yet.
    latest = tally.requests * _STORED_WITHIN_S / settings.MONITOR_INTERVAL_S
    unrecorded = inside + max(tally.requests - sum(chunks.values()), latest)
    slowest = [math.inf, sys.float_info.max] * math.ceil(unrecorded) if jobs else []
    users = pool.without(_at_most(memory.chunks)).without(dict.fromkeys(LATENCIES, slowest))
    held = pool - users
    memory.held = held.encode() if any(each.count for each in held.histograms.values()) else b""
    return replace(tally, histograms=users.histograms, waiting_s=0.0 if tally["e2e"].succeeded else tally.waiting_s)


def restarter_of(status: Status) -> Job | None:
    """The job that may have the server down on purpose. If it cannot bring it back, the next job is no excuse."""
    memory, job = status.remembered, _restarting_job(status.monitor)
    if not job or memory.restarter not in ("", _key(job.kind, job.pk)):
        return None
    memory.restarter = _key(job.kind, job.pk)
    return job


def _restarting_job(monitor: Monitor) -> Job | None:
    running = {"target": monitor.target_id, "state": State.RUNNING}
    first_start = [] if monitor.server_url else [Step.BEFORE]
    rollouts = Rollout.objects.filter(**running, step__in=[Step.APPLYING, Step.ROLLING_BACK, *first_start])
    benchmarks = Run.objects.filter(**running, study=None, rollouts=None)
    others = chain(*(each.only("target_snapshot") for each in (Study.objects.filter(**running), benchmarks)))
    return rollouts.only("pk").first() or next((each for each in others if each.spec.may_restart), None)


def _loading_jobs(status: Status, *, since_s: float) -> list[str]:
    """The status remembers which runs could still matter, so that finished ones are never searched."""
    memory, target_id, url = status.remembered, status.monitor.target_id, status.monitor.server_url
    if memory.newest_run is None:
        memory.newest_run = Run.objects.aggregate(newest=Max("pk"))["newest"] or 0

    def is_ours(target: int | None, at: object) -> bool:
        return target == target_id or bool(url and at and host_and_port(str(at)) == host_and_port(url))

    could_matter = Q(state__in=ACTIVE_STATES) | Q(pk__gt=memory.newest_run) | Q(pk__in=memory.runs)
    columns = ("pk", "target", "target_snapshot__url", "state", "started_at", "ended_at")
    owners = ("what_if", "study", "rollouts")
    runs = list(Run.objects.filter(could_matter, imported_from="").order_by().values_list(*columns, *owners))
    loading = {
        pk: started_at and (_key(Study.kind, study) or _key(Rollout.kind, rollout) or _key(Run.kind, pk))
        for pk, target, at, state, started_at, ended_at, what_if, study, rollout in runs
        if is_ours(target, at)
        and not what_if
        and (state in ACTIVE_STATES or (ended_at and ended_at.timestamp() >= since_s))
    }
    memory.runs, memory.newest_run = list(loading), max([memory.newest_run, *(run[0] for run in runs)])
    studies = Study.objects.filter(state=State.RUNNING).order_by().values_list("pk", "target", "target_snapshot__url")
    return [*filter(None, loading.values()), *(_key(Study.kind, pk) for pk, *place in studies if is_ours(*place))]


def _key(kind: str, pk: int | None) -> str:
    return f"{kind} {pk}" if pk else ""


def _at_most(chunks: list[list[int]]) -> dict[str, list[float]]:
    """What their requests added to each latency's histogram. One that was rejected as a caller's error is in none."""
    stored = RecordChunk.objects.filter(pk__in=list(chain(*chunks))).values_list("data", flat=True)
    records = Records.join(Records.decode(bytes(each)) for each in stored)
    rejections = [
        code for code, label in enumerate(records.labels) if label.startswith("http_4") and "429" not in label
    ]
    records = records.where(np.flatnonzero(~np.isin(records["status"], rejections)))
    e2e_s = np.where(records.ok, records["e2e_s"], np.inf)
    tpot_s = np.where(records.ok, np.nan_to_num(records.latency_s("tpot")) * _TPOT_SLACK, np.inf)
    return {"e2e": e2e_s.tolist(), "ttft": np.fmin(records["ttft_s"], e2e_s).tolist(), "tpot": tpot_s.tolist()}
