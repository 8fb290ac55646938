"""Stores running totals, thins them as they age, and gives the traffic and the error budget of any window."""

import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

from django.conf import settings
from django.db import connection
from django.db.models import F, Max, Min, Q
from django.db.models.functions import Floor

from benchmarks.monitoring.compliance import NOW_S, PERIOD_S, budget_left, lateness
from benchmarks.monitoring.histograms import Tally, Window
from benchmarks.slo import POOLED
from benchmarks.units import HOUR_S, MINUTE_S
from console.monitoring.models import Status, Total
from console.targets.models import Target

_COARSEST_S = 6 * HOUR_S  # These rows stay until they expire.
_KEPT_S = {HOUR_S: 73 * HOUR_S, 15 * MINUTE_S: 25 * HOUR_S, NOW_S: 7 * HOUR_S, 0: HOUR_S + NOW_S}  # By step.

# Through the ORM, building this query takes longer than all the rest of a reading.
_FIRST_FROM = f"(SELECT data FROM {Total._meta.db_table} WHERE monitor_id = %s AND at_s >= %s ORDER BY at_s LIMIT 1)"


@dataclass(frozen=True)
class Slice:
    start_s: float
    end_s: float
    before: Tally  # The running totals at each end.
    after: Tally

    @cached_property
    def tally(self) -> Tally:
        return self.after - self.before

    @property
    def has_restart(self) -> bool:
        return self.after.restarts > self.before.restarts


def store_totals(status: Status, now_s: float) -> None:
    last_s = status.remembered.stored_s
    step_s = next((step_s for step_s in (_COARSEST_S, *_KEPT_S) if step_s and now_s // step_s > last_s // step_s), 0)
    Total.objects.create(monitor_id=status.pk, at_s=now_s, step_s=step_s, data=status.totals)
    status.remembered.stored_s = now_s
    for finer_s, kept_s in _KEPT_S.items() if step_s else ():
        Total.objects.filter(monitor_id=status.pk, step_s=finer_s, at_s__lt=now_s - kept_s).delete()


def windows_of(status: Status, lengths_s: Iterable[float], now_s: float) -> dict[float, Window]:
    """Each begins at the first row inside it, so that it never holds older traffic."""
    lengths_s, totals, slack_s = list(set(lengths_s)), Tally.decode(status.totals), settings.MONITOR_INTERVAL_S / 2
    with connection.cursor() as cursor:
        starts = [value for length_s in lengths_s for value in (status.pk, now_s - length_s - slack_s)]
        cursor.execute("SELECT " + ", ".join([_FIRST_FROM] * len(lengths_s)), starts)
        firsts = cursor.fetchone()
    return {
        length_s: Window(totals - Tally.decode(first) if first else Tally(), min(length_s, now_s - status.began_s))
        for length_s, first in zip(lengths_s, firsts, strict=True)
    }


def slices_of(monitor_id: int, start_s: float, end_s: float, *, step_s: float) -> list[Slice]:
    """Each is about `step_s` long, or as short as the rows that are left allow."""
    rows = Total.objects.filter(monitor_id=monitor_id, at_s__range=(start_s, end_s)).order_by("at_s")
    return _between(list(rows.values_list("at_s", "data")), step_s)


def slices_by_monitor(keys: dict[int, str], start_s: float, *, step_s: float) -> dict[int, list[Slice]]:
    """Of one histogram for each monitor, up to now, in one query that brings only the rows at their ends."""
    recent = Total.objects.filter(monitor_id__in=list(keys), at_s__gte=start_s)
    firsts = recent.values("monitor").annotate(row=Min("pk")).values("row")
    lasts = recent.values("monitor", step=Floor(F("at_s") / step_s)).annotate(row=Max("pk")).values("row")
    ends, stored = Total.objects.filter(Q(pk__in=firsts) | Q(pk__in=lasts)).order_by("at_s"), defaultdict(list)
    for monitor_id, at_s, data in ends.values_list("monitor", "at_s", "data"):
        stored[monitor_id].append((at_s, data))
    return {pk: _between(stored[pk], step_s, key) for pk, key in keys.items()}


def _between(stored: list[tuple[float, Any]], step_s: float, only: str = "") -> list[Slice]:
    chosen = {at_s // step_s: (at_s, data) for at_s, data in stored}  # The last of each step.
    ends = [(at_s, Tally.decode(data, only)) for at_s, data in [*stored[:1], *chosen.values()]]
    return [Slice(a_s, b_s, before, after) for (a_s, before), (b_s, after) in pairwise(ends) if b_s > a_s]


def frozen_because(target: Target) -> str:
    """Why no change should be made by itself. Empty unless a budget is surely exhausted."""
    if not (status := Status.objects.select_related("monitor").filter(monitor__target=target).first()):
        return ""
    period = windows_of(status, [PERIOD_S], time.time())[PERIOD_S]
    for objective in status.monitor.slo:
        if (left := budget_left(period, objective)) and left[1] <= 0:
            requests, late, _ = lateness(period.tally, objective)
            spent = f"{late / requests:.2%}" if objective.metric == POOLED else f"{late:,.0f}"
            whole = "gaps" if objective.metric == POOLED else f"{requests:,.0f} requests"
            return (
                f"The 30-day error budget of {target} for {objective} is exhausted ({spent} of {whole} were late), "
                "so automatic changes are frozen."
            )
    return ""
