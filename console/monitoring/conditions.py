"""Everything that a monitor can alert on, and whether each holds now."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from django.conf import settings

from benchmarks.monitoring.compliance import (
    BURNS,
    COVERAGE_TO_PASS,
    HOUR_S,
    NOW_S,
    Finding,
    burn_rate,
    histogram_key,
    is_above,
    is_burning,
)
from benchmarks.monitoring.wording import format_burn, format_latency, format_seconds, format_shares, format_window
from benchmarks.reports.objectives import INCONCLUSIVE, MISSED
from benchmarks.slo import Objective
from console.monitoring.assessing import Windows, assess_composite
from console.monitoring.models import Status, silence_s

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


def find_conditions(status: Status, windows: Windows, now: dict[str, Any] | None, now_s: float) -> Iterator[Condition]:
    """With no `now`, nothing recent was seen, and so what is said of traffic neither begins nor ends."""
    for condition in _of_traffic(status, windows, now):
        yield condition if now else condition._replace(holds=None)
    yield from _of_sight(status, now_s)


def _of_traffic(status: Status, windows: Windows, now: dict[str, Any] | None) -> Iterator[Condition]:
    monitor, patience_s, stages = status.monitor, silence_s(), _overspending(now)
    for objective in monitor.slo:
        page, ticket = (_burn(objective, severity, windows, stages) for severity in ("page", "ticket"))
        yield page
        yield ticket._replace(holds=None) if page.holds and ticket.holds else ticket  # One of them is news enough.
    for rule in monitor.plain_rules:
        objective, window, over = rule.objective, windows[rule.over_s], format_window(rule.over_s)
        value = format_latency(window.tally[histogram_key(objective)].percentile(objective.percentile))
        title = f"{objective.label} is above {format_seconds(objective.limit_s)}"
        detail = f"It was {value} over the last {over}.{stages}"
        clear_s = max(rule.for_s, 2 * settings.MONITOR_INTERVAL_S)
        holds = is_above(window, objective)
        yield Condition(str(rule), "latency", rule.severity, holds, title, detail, rule.for_s, clear_s)
    recent = windows[NOW_S]
    was_seen = recent.coverage >= COVERAGE_TO_PASS and recent.span_s >= NOW_S
    is_stuck = not recent.tally.requests and recent.tally.waiting_s >= COVERAGE_TO_PASS * NOW_S
    detail = "Requests are waiting and none has finished for 5 minutes, so no latency shows it."
    holds = is_stuck if was_seen or recent.tally.requests else None
    yield Condition("stalled", "stalled", "page", holds, "no request finishes", detail, 0, 0)
    if monitor.composite:
        yield _composite(status, windows, now, stages)
    drifts = now and now["drifts"]
    holds = (None if drifts is None else bool(drifts)) if status.remembered.tuning else False
    title, wait_s = "traffic has left the workload that it was tuned for", _DRIFT_PATIENCES * patience_s
    yield Condition(
        "drift", "drift", "ticket", holds, title, " ".join([*(drifts or []), "Tune it again."]), wait_s, wait_s
    )


def _of_sight(status: Status, now_s: float) -> Iterator[Condition]:
    patience_s, memory = silence_s(), status.remembered
    is_silent = now_s - (status.read_s or status.began_s) > patience_s / 2
    holds = None if is_silent and (memory.own_load or memory.own_restart) else is_silent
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
    title = f"it is spending its error budget for {objective} too fast"
    detail = f"The burn rate is {' and '.join(rates)}; the limit is {burn.rate:g}×.{stages}"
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
