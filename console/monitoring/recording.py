"""Where traffic enters: a reader's visit, or a gateway's records."""

import time

from django.conf import settings
from django.db import transaction
from msgspec.structs import replace

from benchmarks.monitoring.compliance import tally_records
from benchmarks.monitoring.counters import BRIDGED_INTERVALS, Cursor, Reading, advance
from benchmarks.monitoring.histograms import LATENCIES, can_show
from benchmarks.monitoring.tallies import Tally
from benchmarks.records import Records
from console.monitoring.history import store_totals
from console.monitoring.judging import judge
from console.monitoring.memory import Memory, Probe
from console.monitoring.models import Source, Status, locked_status, silence_s
from console.monitoring.own_work import restarter_of, was_loaded
from console.monitoring.sources import Visit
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
def record_visit(visit: Visit) -> None:
    if not (status := locked_status(pk=visit.monitor_id)):
        return
    monitor, memory, interval_s = status.monitor, status.remembered, settings.MONITOR_INTERVAL_S
    cursor, bridge_s = Cursor.decode(status.cursor), BRIDGED_INTERVALS * interval_s
    if cursor.at_s - bridge_s < visit.at_s <= cursor.at_s:
        return  # Another reader was quicker.
    lag_s = _PROMETHEUS_LAG_INTERVALS * interval_s if monitor.source == Source.PROMETHEUS else 0
    since_s = max(cursor.at_s, visit.at_s - bridge_s) - lag_s
    memory.own_load = monitor.source != Source.GATEWAY and was_loaded(status, monitor.server_url, since_s=since_s)
    restarter = restarter_of(monitor) if visit.probe_problem or not visit.reading else None
    memory.own_restart = bool(restarter and not visit.reading)
    tally, problems = Tally(), [f"{restarter} is restarting it."] if memory.own_restart else list(visit.problems)
    if visit.probe and monitor.source != Source.GATEWAY:
        cursor = cursor.with_probe(visit.probe, visit.at_s)
    if visit.reading:
        tally, cursor = advance(cursor, visit.reading, now_s=visit.at_s, interval_s=interval_s)
        problems += _note_reading(status, visit, visit.reading)
    if memory.own_load:
        tally = Tally(own_load_s=tally.seen_s, restarts=tally.restarts)
    if visit.probe or (visit.probe_problem and not restarter):
        _note_probe(memory, visit)
    _add(status, tally)
    status.cursor, status.problem = cursor.encode(), " ".join(problems)
    if visit.reading:
        store_totals(status, visit.at_s)
    judge(status, visit.at_s)


def _add(status: Status, tally: Tally) -> None:
    status.totals = (Tally.decode(status.totals) + tally).encode()


def _note_reading(status: Status, visit: Visit, reading: Reading) -> list[str]:
    """What is missing from it."""
    monitor, memory, series = status.monitor, status.remembered, reading.series.values()
    if monitor.source == Source.GATEWAY:
        is_silent = visit.at_s - (status.read_s or status.began_s) > 2 * settings.MONITOR_INTERVAL_S
        return ["No gateway is sending its records."] if is_silent else []
    status.read_s = visit.at_s
    memory.simulated = visit.simulated
    memory.replicas = len({each.instance for each in series if each.key == "e2e"})
    memory.bounds = {each.key: each.bounds[:-1] for each in series if each.key in LATENCIES}
    return [
        f"The server's metrics cannot show {each}." for each in monitor.watched if not can_show(each, memory.bounds)
    ]


def _note_probe(memory: Memory, visit: Visit) -> None:
    if visit.probe:
        memory.probe = Probe(at_s=visit.at_s, took_s=visit.probe["e2e"])
    else:
        failures = (memory.probe.failures if memory.probe else 0) + 1
        memory.probe = Probe(at_s=visit.at_s, failures=failures, problem=visit.probe_problem)
