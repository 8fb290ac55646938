"""Renews a monitor's assessment, and fires and resolves its alerts: everything that it can alert on is here."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec
from django.conf import settings
from django.db import transaction

from benchmarks.monitoring.compliance import (
    BURNS,
    COVERAGE_TO_PASS,
    HOUR_S,
    NOW_S,
    PERIOD_S,
    Finding,
    burn_rate,
    histogram_key,
    is_above,
    is_burning,
    requests_under,
)
from benchmarks.monitoring.histograms import FAILED
from benchmarks.monitoring.rules import next_alarm
from benchmarks.monitoring.wording import (
    format_burn,
    format_failures,
    format_latency,
    format_seconds,
    format_shares,
    format_window,
)
from benchmarks.reports.objectives import INCONCLUSIVE, MISSED
from benchmarks.slo import Objective
from console.alerts import services as alerts
from console.monitoring.assessment import Windows, assess_composite, assess_now, assess_period, window_lengths_s
from console.monitoring.history import windows_of
from console.monitoring.models import State, Status, locked_status, silence_s
from console.monitoring.tuning import find_energy, find_tuning

ASSESSMENT_FORMAT = 1

_UNREAD_INTERVALS = 3
_FAILED_PROBES = 3
_DRIFT_PATIENCES = 5


class Condition(NamedTuple):
    name: str  # Unique within its monitor.
    kind: str
    severity: str
    holds: Finding
    title: str  # It follows the target's name.
    detail: str
    for_s: float
    clear_s: float


def judge(status: Status, now_s: float) -> None:
    """Inside the transaction that locked the status, which it saves."""
    monitor, memory, state = status.monitor, status.remembered, _state(status, now_s)
    if not 0 <= now_s - memory.tuning_s < silence_s():
        memory.tuning, memory.energy, memory.tuning_s = find_tuning(monitor), find_energy(monitor), now_s
    windows, now = windows_of(status, window_lengths_s(monitor), now_s), None
    if state == State.WATCHING:
        now = assess_now(monitor, windows, memory.tuning, replicas=memory.replicas)
        if windows[NOW_S].tally.seen_s >= COVERAGE_TO_PASS * NOW_S:
            memory.note_demand(now["demand_rps"], now_s)
    conditions = [] if state == State.STOPPED else _find_conditions(status, windows, now, now_s)
    status.assessment = {
        "format": ASSESSMENT_FORMAT,
        "at_s": now_s,
        "state": state,
        "restarting": memory.own_restart,
        "simulated": _is_simulated(status),
        "now": now,
        "period": assess_period(monitor, windows[PERIOD_S]),
        "tuning": msgspec.to_builtins(memory.tuning),
        "energy": memory.energy,
        "alerts": _update_alarms(status, conditions, now_s),
    }
    status.judged_s = now_s
    status.save()


def judge_unread(now_s: float) -> None:
    """With no worker to read a target, nobody else would say that it has no data."""
    since_s = now_s - _UNREAD_INTERVALS * settings.MONITOR_INTERVAL_S
    for pk in list(Status.objects.filter(judged_s__lt=since_s, began_s__lt=since_s).values_list("pk", flat=True)):
        with transaction.atomic():
            if status := locked_status(pk=pk, judged_s__lt=since_s):
                status.problem = f"No worker is reading it. It needs one {status.monitor.reader_needed}."
                status.remembered.own_load = status.remembered.own_restart = False
                judge(status, now_s)


def _state(status: Status, now_s: float) -> State:
    if status.monitor.is_stopped:
        return State.STOPPED
    memory, is_read = status.remembered, status.read_s and now_s - status.read_s <= silence_s() / 2
    if memory.own_load and (is_read or memory.own_restart):
        return State.OWN_LOAD
    return State.WATCHING if is_read else State.NO_DATA


def _is_simulated(status: Status) -> bool:
    return status.remembered.simulated or status.monitor.target.spec.is_emulator


def _update_alarms(status: Status, conditions: Iterable[Condition], now_s: float) -> list[dict[str, Any]]:
    """Those that are firing."""
    monitor, before = status.monitor, status.remembered.alarms
    was_firing, after, firing = {name for name, alarm in before.items() if alarm.is_firing}, {}, []
    for each in conditions:
        waits = {"now_s": now_s, "for_s": each.for_s, "clear_s": each.clear_s}
        alarm = before.get(each.name)
        if now_s - status.judged_s > silence_s():  # Nobody knows whether it held meanwhile.
            alarm = next_alarm(alarm, None, **waits)
        is_paused = each.holds is None and status.remembered.own_load  # Or regular jobs would outlast any wait.
        if not (alarm := next_alarm(alarm, each.holds, **waits) or (alarm if is_paused else None)):
            continue
        after[each.name] = alarm
        if alarm.is_firing:
            words = {"kind": each.kind, "severity": each.severity}
            firing.append(words | {"name": each.name, "title": each.title, "since_s": alarm.since_s})
            if each.name not in was_firing:
                link = monitor.get_absolute_url() + ("#drift" if each.kind == "drift" else "")
                simulated = " (simulated)" * _is_simulated(status)
                words |= {"title": f"{monitor.target}{simulated}: {each.title}", "detail": each.detail, "link": link}
                alerts.fire(monitor.alert_key(each.name), target=monitor.target, **words)
    for name in was_firing - set(after):
        alerts.resolve(monitor.alert_key(name))
    status.remembered.alarms = after
    return firing


def _find_conditions(status: Status, windows: Windows, now: dict[str, Any] | None, now_s: float) -> Iterator[Condition]:
    """With no `now`, nothing recent was seen, and so what is said of traffic neither begins nor ends."""
    for condition in _of_traffic(status, windows, now):
        yield condition if now else condition._replace(holds=None)
    yield from _of_availability(status, now_s)


def _of_traffic(status: Status, windows: Windows, now: dict[str, Any] | None) -> Iterator[Condition]:
    monitor, patience_s, stages = status.monitor, silence_s(), _overspending(now)
    for objective in monitor.slo:
        page, ticket = (_burn(objective, severity, windows, stages) for severity in ("page", "ticket"))
        yield page
        yield ticket._replace(holds=None) if page.holds and ticket.holds else ticket  # One of them is news enough.
    for rule in monitor.plain_rules:
        objective, window, over = rule.objective, windows[rule.over_s], format_window(rule.over_s)
        value = format_latency(window.tally[histogram_key(objective)].percentile(objective.percentile))
        failed = requests_under(window.tally, objective).counts.get(FAILED)
        title = f"{objective.label} is above {format_seconds(objective.limit_s)}"
        detail = f"It was {value} over the last {over}{format_failures(failed)}.{stages}"
        clear_s = max(rule.for_s, 2 * settings.MONITOR_INTERVAL_S)
        holds = is_above(window, objective)
        yield Condition(str(rule), "latency", rule.severity, holds, title, detail, rule.for_s, clear_s)
    recent = windows[NOW_S]
    was_seen = recent.coverage >= COVERAGE_TO_PASS and recent.span_s >= NOW_S
    finished = recent.tally["e2e"].succeeded
    is_stuck = not finished and recent.tally.waiting_s >= COVERAGE_TO_PASS * NOW_S
    detail = "Requests are waiting and none has finished for 5 minutes, so no latency shows it."
    holds = is_stuck if was_seen or finished else None
    yield Condition("stalled", "stalled", "page", holds, "no request finishes", detail, 0, 0)
    if monitor.composite:
        yield _composite(status, windows, now, stages)
    drifts = now and now["drifts"]
    holds = (None if drifts is None else bool(drifts)) if status.remembered.tuning else False
    title, wait_s = "traffic has left the workload that it was tuned for", _DRIFT_PATIENCES * patience_s
    detail = " ".join([*(drifts or []), "Tune it again."])
    yield Condition("drift", "drift", "ticket", holds, title, detail, wait_s, wait_s)


def _of_availability(status: Status, now_s: float) -> Iterator[Condition]:
    patience_s, memory = silence_s(), status.remembered
    is_silent = now_s - (status.read_s or status.began_s) > patience_s / 2
    holds = None if is_silent and memory.own_restart else is_silent
    yield Condition("no data", "no_data", "page", holds, "no data", status.problem, patience_s / 2, patience_s / 4)
    holds, title = None if is_silent else bool(status.problem), "part of its data is missing"
    yield Condition("part", "no_data", "ticket", holds, title, status.problem, patience_s, patience_s)
    if status.monitor.probe and (probe := memory.probe):
        holds = None if memory.own_load else probe.failures >= _FAILED_PROBES
        yield Condition("probe", "probe", "page", holds, "it fails its probe", probe.problem, 0, patience_s)


def _burn(objective: Objective, severity: str, windows: Windows, stages: str) -> Condition:
    burns = [burn for burn in BURNS if burn.severity == severity]
    findings = [is_burning(windows[burn.long_s], windows[burn.short_s], objective, burn) for burn in burns]
    holds = True if any(findings) else None if None in findings else False
    burn = burns[findings.index(holds)]
    rates = (f"{format_burn(burn_rate(windows[s].tally, objective))} over {format_window(s)}" for s in burn[1:3])
    failed = format_failures(requests_under(windows[burn.long_s].tally, objective).counts.get(FAILED))
    limit = burn.late_share(objective) / objective.allowed_share
    title = f"it is spending its error budget for {objective} too fast"
    detail = f"When it fired, the burn rate was {' and '.join(rates)}; the limit is {limit:.3g}×{failed}.{stages}"
    return Condition(f"{objective} {severity}", "burn_rate", severity, holds, title, detail, 0, silence_s())


def _composite(status: Status, windows: Windows, now: dict[str, Any] | None, stages: str) -> Condition:
    recent, holds, late = now and now["composite"], None, None
    if recent and (late := recent["late_share"]):
        hour = assess_composite(status.monitor, windows[HOUR_S]) if recent["verdict"] == MISSED else None
        is_unseen = recent["verdict"] == INCONCLUSIVE and windows[NOW_S].coverage < COVERAGE_TO_PASS
        holds = None if is_unseen else bool(hour and hour["verdict"] == MISSED)
    title, detail = f"the whole chain misses {status.monitor.composite}", f"Late: {format_shares(late)}.{stages}"
    return Condition("composite", "composite", "ticket", holds, title, detail, silence_s(), silence_s())


def _overspending(now: dict[str, Any] | None) -> str:
    names = [stage["name"] for stage in now["stages"] if stage["verdict"] == MISSED] if now else []
    return f" Over budget: {', '.join(names)}." if names else ""
