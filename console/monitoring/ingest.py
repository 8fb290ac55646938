"""Where traffic enters: a reader's poll, or a gateway's records."""

import time

from django.conf import settings
from django.db import transaction
from django.db.models import Max, Q
from msgspec.structs import replace

from benchmarks.monitoring.compliance import tally_records
from benchmarks.monitoring.counters import BRIDGED_INTERVALS, Cursor, Reading, advance
from benchmarks.monitoring.histograms import LATENCIES, Tally, can_show
from benchmarks.records import Records
from console.jobs.models import ACTIVE_STATES, State
from console.jobs.target_spec import host_and_port
from console.monitoring.alarms import judge
from console.monitoring.history import store_totals
from console.monitoring.memory import Memory, Probe
from console.monitoring.models import Monitor, Source, Status, locked_status, silence_s
from console.monitoring.sources import Poll
from console.rollouts.models import Rollout, Step
from console.runs.models import Run
from console.studies.models import Study
from console.targets.models import Target

_PROMETHEUS_LAG_INTERVALS = 4  # Its samples are as old as its own scrape interval.


@transaction.atomic
def record_requests(target: Target, records: Records, *, now_s: float | None = None) -> bool:
    """Takes the requests that ended since the last call. Call it with none too, or the time counts as unseen.

    False, and nothing is kept, unless the target's monitor has the gateway as its source.
    """
    if not (status := locked_status(monitor__target=target, monitor__source=Source.GATEWAY)):
        return False
    monitor, now_s = status.monitor, now_s or time.time()
    tally = tally_records(records, monitor.slo, monitor.watched)
    gap_s = max(now_s - (status.read_s or now_s), 0.0)  # So several gateways count each second once.
    _add(status, replace(tally, seen_s=gap_s if gap_s <= silence_s() else 0.0))
    status.read_s = max(now_s, status.read_s or 0)
    status.save(update_fields=["totals", "read_s"])
    return True


@transaction.atomic
def record_poll(poll: Poll) -> None:
    if not (status := locked_status(pk=poll.monitor_id)):
        return
    monitor, memory, interval_s = status.monitor, status.remembered, settings.MONITOR_INTERVAL_S
    cursor, bridge_s = Cursor.decode(status.cursor), BRIDGED_INTERVALS * interval_s
    if cursor.at_s - bridge_s < poll.at_s <= cursor.at_s:
        return  # Another reader was quicker.
    lag_s = _PROMETHEUS_LAG_INTERVALS * interval_s if monitor.source == Source.PROMETHEUS else 0
    since_s = max(cursor.at_s, poll.at_s - bridge_s) - lag_s
    memory.own_load = monitor.source != Source.GATEWAY and _was_loaded(status, monitor.server_url, since_s=since_s)
    restarter = _restarter_of(monitor) if poll.probe_problem or not poll.reading else None
    memory.own_restart = bool(restarter and not poll.reading)
    tally, problems = Tally(), [f"{restarter} is restarting it."] if memory.own_restart else list(poll.problems)
    if poll.probe and monitor.source != Source.GATEWAY:
        cursor = cursor.with_probe(poll.probe, poll.at_s)
    if poll.reading:
        tally, cursor = advance(cursor, poll.reading, now_s=poll.at_s, interval_s=interval_s)
        problems += _note_reading(status, poll, poll.reading)
    if memory.own_load:
        tally = Tally(own_load_s=tally.seen_s, restarts=tally.restarts)
    if poll.probe or (poll.probe_problem and not restarter):
        _note_probe(memory, poll)
    _add(status, tally)
    status.cursor, status.problem = cursor.encode(), " ".join(problems)
    if poll.reading:
        store_totals(status, poll.at_s)
    judge(status, poll.at_s)


def _add(status: Status, tally: Tally) -> None:
    status.totals = (Tally.decode(status.totals) + tally).encode()


def _note_reading(status: Status, poll: Poll, reading: Reading) -> list[str]:
    """What is missing from it."""
    monitor, memory, series = status.monitor, status.remembered, reading.series.values()
    if monitor.source == Source.GATEWAY:
        is_silent = poll.at_s - (status.read_s or status.began_s) > 2 * settings.MONITOR_INTERVAL_S
        return ["No gateway is sending its records."] if is_silent else []
    status.read_s = poll.at_s
    memory.simulated = poll.simulated
    memory.replicas = len({each.instance for each in series if each.key == "e2e"})
    memory.bounds = {each.key: each.bounds[:-1] for each in series if each.key in LATENCIES}
    return [
        f"The server's metrics cannot show {each}." for each in monitor.watched if not can_show(each, memory.bounds)
    ]


def _note_probe(memory: Memory, poll: Poll) -> None:
    if poll.probe:
        memory.probe = Probe(at_s=poll.at_s, took_s=poll.probe["e2e"])
    else:
        failures = (memory.probe.failures if memory.probe else 0) + 1
        memory.probe = Probe(at_s=poll.at_s, failures=failures, problem=poll.probe_problem)


def _was_loaded(status: Status, url: str, *, since_s: float) -> bool:
    """By tailtuner itself, which a server's metrics cannot tell from real traffic.

    The status remembers which runs could still matter, so that finished ones are never searched.
    """
    memory, target_id = status.remembered, status.monitor.target_id
    if memory.newest_run is None:
        memory.newest_run = Run.objects.aggregate(newest=Max("pk"))["newest"] or 0

    def is_ours(target: int | None, at: object) -> bool:
        return target == target_id or bool(url and at and host_and_port(str(at)) == host_and_port(url))

    could_matter = Q(state__in=ACTIVE_STATES) | Q(pk__gt=memory.newest_run) | Q(pk__in=memory.runs)
    columns = ("pk", "target", "target_snapshot__url", "state", "started_at", "ended_at", "what_if")
    runs = list(Run.objects.filter(could_matter).order_by().values_list(*columns))
    loading = {
        pk: started_at
        for pk, target, at, state, started_at, ended_at, what_if in runs
        if is_ours(target, at)
        and not what_if
        and (state in ACTIVE_STATES or (ended_at and ended_at.timestamp() >= since_s))
    }
    memory.runs, memory.newest_run = list(loading), max([memory.newest_run, *(run[0] for run in runs)])
    studies = Study.objects.filter(state=State.RUNNING).order_by().values_list("target", "target_snapshot__url")
    return any(loading.values()) or any(is_ours(*study) for study in studies)


def _restarter_of(monitor: Monitor) -> Rollout | Study | None:
    """The job that may have the server down on purpose. If it cannot bring it back, it ends, and that pages."""
    running = {"target": monitor.target_id, "state": State.RUNNING}
    first_start = [] if monitor.server_url else [Step.BEFORE]
    rollouts = Rollout.objects.filter(**running, step__in=[Step.APPLYING, Step.ROLLING_BACK, *first_start])
    studies = Study.objects.filter(**running).only("target_snapshot")
    return rollouts.only("pk").first() or next((each for each in studies if each.spec.may_restart), None)
