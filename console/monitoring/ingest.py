"""Where traffic enters: a reader's poll, or a gateway's records."""

import math
import time
from collections.abc import Iterable, Sequence

from django.conf import settings
from django.db import transaction
from msgspec.structs import replace

from benchmarks.monitoring.buckets import shared_bounds
from benchmarks.monitoring.compliance import tally_leavers, tally_records
from benchmarks.monitoring.counters import BRIDGED_INTERVALS, Cursor, Reading, advance
from benchmarks.monitoring.failures import requests_inside
from benchmarks.monitoring.histograms import LATENCIES, REPLIES, Tally, can_show
from benchmarks.records import Records
from console.monitoring.alarms import judge
from console.monitoring.history import store_totals
from console.monitoring.memory import Memory, Probe
from console.monitoring.models import Source, Status, locked_status, silence_s
from console.monitoring.own_load import restarter_of, without_own_load
from console.monitoring.sources import Poll
from console.targets.models import Target

_FAILED_PROBE = dict.fromkeys((*LATENCIES, REPLIES), math.inf)


@transaction.atomic
def record_requests(
    target: Target,
    records: Records,
    *,
    left_s: Iterable[Sequence[float | None]] = (),
    is_overdue: bool = False,
    now_s: float | None = None,
) -> bool:
    """Takes the requests that ended since the last call. Call it with none too, or the time counts as unseen.

    `left_s` has the TTFT, the stay and the longest gap of each caller who left.
    `is_overdue` says that a late request has not ended.
    False, and nothing is kept, unless the target's monitor has the gateway as its source.
    """
    if not (status := locked_status(monitor__target=target, monitor__source=Source.GATEWAY)):
        return False
    monitor, now_s = status.monitor, now_s or time.time()
    tally = tally_records(records, monitor.slo, monitor.watched) + tally_leavers(left_s, monitor.watched)
    gap_s = max(now_s - (status.read_s or now_s), 0.0)  # So several gateways count each second once.
    seen_s = gap_s if gap_s <= silence_s() else 0.0
    _add(status, replace(tally, seen_s=seen_s, waiting_s=seen_s * is_overdue))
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
    since_s, is_gateway = max(cursor.at_s, poll.at_s - bridge_s), monitor.source == Source.GATEWAY
    if monitor.is_stopped or (poll.probe if is_gateway else poll.reading):
        memory.restarter = ""
    restarter = restarter_of(status) if poll.probe_problem or not poll.reading else None
    memory.own_restart = bool(restarter and not poll.reading)
    tally, problems = Tally(), [f"{restarter} is restarting it."] if memory.own_restart else list(poll.problems)
    if (poll.probe or (poll.probe_problem and poll.reading)) and not is_gateway:
        cursor = cursor.with_probe(poll.probe or _FAILED_PROBE, poll.at_s)
    if poll.reading:
        tally, cursor = advance(cursor, poll.reading, now_s=poll.at_s, interval_s=interval_s)
        problems += _note_reading(status, poll, poll.reading, cursor)
    if is_gateway:
        outside = {key: tally[key] for key in tally.histograms.keys() & {each.key for each in monitor.outside_stages}}
        memory.own_load, tally = False, Tally(histograms=outside, vitals=tally.vitals)  # Its records have the rest.
    else:
        tally = without_own_load(status, tally, inside=requests_inside(cursor.gauges), since_s=since_s, now_s=poll.at_s)
    if memory.own_load:
        cursor = cursor.without_suspects()
    if poll.probe or (poll.probe_problem and not restarter):
        _note_probe(memory, poll)
    _add(status, tally)
    status.cursor, status.problem = cursor.encode(), " ".join(problems)
    if poll.reading:
        store_totals(status, poll.at_s)
    judge(status, poll.at_s)


def _add(status: Status, tally: Tally) -> None:
    status.totals = (Tally.decode(status.totals) + tally).encode()


def _note_reading(status: Status, poll: Poll, reading: Reading, cursor: Cursor) -> list[str]:
    """What is missing from it."""
    monitor, memory = status.monitor, status.remembered
    if bounds := shared_bounds(reading.series.values()):  # Beside a gateway, the server may have gone unread.
        memory.bounds, memory.simulated = bounds, reading.simulated
    if monitor.source == Source.GATEWAY:
        is_silent = poll.at_s - (status.read_s or status.began_s) > 2 * settings.MONITOR_INTERVAL_S
        return ["No gateway is sending its records."] if is_silent else []
    status.read_s = poll.at_s
    memory.replicas = cursor.replicas
    return [
        f"The server's metrics cannot show {each}." for each in monitor.watched if not can_show(each, memory.bounds)
    ]


def _note_probe(memory: Memory, poll: Poll) -> None:
    if poll.probe:
        memory.probe = Probe(at_s=poll.at_s, took_s=poll.probe["e2e"])
    else:
        failures = (memory.probe.failures if memory.probe else 0) + 1
        memory.probe = Probe(at_s=poll.at_s, failures=failures, problem=poll.probe_problem)
