"""Renews a monitor's assessment, and fires and resolves its alerts."""

from collections.abc import Iterable
from typing import Any

import msgspec
from django.conf import settings
from django.db import transaction

from benchmarks.monitoring.compliance import PERIOD_S
from benchmarks.monitoring.rules import next_alarm
from console.alerts import services as alerts
from console.monitoring.assessing import assess_now, assess_period, window_lengths_s
from console.monitoring.conditions import Condition, find_conditions
from console.monitoring.history import windows_of
from console.monitoring.models import State, Status, locked_status, silence_s
from console.monitoring.tuning import find_tuning

ASSESSMENT_FORMAT = 1
_UNREAD_INTERVALS = 3


def judge(status: Status, now_s: float) -> None:
    """Inside the transaction that locked the status, which it saves."""
    monitor, memory, state = status.monitor, status.remembered, _state(status, now_s)
    if not 0 <= now_s - memory.tuning_s < silence_s():
        memory.tuning, memory.tuning_s = find_tuning(monitor), now_s
    windows, now = windows_of(status, window_lengths_s(monitor), now_s), None
    if state == State.WATCHING:
        now = assess_now(monitor, windows, memory.tuning, replicas=memory.replicas)
    conditions = [] if state == State.STOPPED else find_conditions(status, windows, now, now_s)
    status.assessment = {
        "format": ASSESSMENT_FORMAT,
        "at_s": now_s,
        "state": state,
        "restarting": memory.own_restart,
        "simulated": _is_simulated(status),
        "now": now,
        "period": assess_period(monitor, windows[PERIOD_S]),
        "tuning": msgspec.to_builtins(memory.tuning),
        "alerts": _sound_alarms(status, conditions, now_s),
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
    if status.remembered.own_load:
        return State.OWN_LOAD
    return State.WATCHING if status.read_s and now_s - status.read_s <= silence_s() / 2 else State.NO_DATA


def _is_simulated(status: Status) -> bool:
    return status.remembered.simulated or status.monitor.target.spec.is_emulator


def _sound_alarms(status: Status, conditions: Iterable[Condition], now_s: float) -> list[dict[str, Any]]:
    """Those that are firing."""
    monitor, before = status.monitor, status.remembered.alarms
    was_firing, after, firing = {name for name, alarm in before.items() if alarm.is_firing}, {}, []
    for each in conditions:
        waits = {"now_s": now_s, "for_s": each.for_s, "clear_s": each.clear_s}
        alarm = before.get(each.name)
        if now_s - status.judged_s > silence_s():  # Nobody knows whether it held meanwhile.
            alarm = next_alarm(alarm, None, **waits)
        if not (alarm := next_alarm(alarm, each.holds, **waits)):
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
