"""What an exhausted error budget forbids."""

import time

from benchmarks.monitoring.compliance import PERIOD_S, budget_left, lateness
from console.monitoring.history import windows_of
from console.monitoring.models import Status
from console.targets.models import Target


def frozen_because(target: Target) -> str:
    """Why no change should be made by itself. Empty unless a budget is surely exhausted."""
    if not (status := Status.objects.select_related("monitor").filter(monitor__target=target).first()):
        return ""
    period = windows_of(status, [PERIOD_S], time.time())[PERIOD_S]
    for objective in status.monitor.slo:
        if (left := budget_left(period, objective)) and left[1] <= 0:
            requests, late, _ = lateness(period.tally, objective)
            return (
                f"The 30-day error budget of {target} for {objective} is exhausted ({late:,.0f} of {requests:,.0f} "
                "requests were late), so automatic changes are frozen."
            )
    return ""
