"""Keeps monitors in step with the rows around them."""

import time
from typing import Any

from django.db.models.signals import post_save, pre_delete
from django.dispatch import receiver

from console.alerts import services as alerts
from console.core.removal import removal_checked
from console.monitoring.models import Monitor, Source, Status
from console.rollouts.models import freeze_checked
from console.slos.models import StoredSlo
from console.targets.models import Target, outage_checked, peak_asked


@receiver(post_save, sender=StoredSlo)
def _follow_edit(instance: StoredSlo, created: bool, raw: bool, **_: Any) -> None:
    if not (created or raw):
        Monitor.objects.filter(stored_slo=instance).update(objectives=instance.objectives)


@receiver(pre_delete, sender=Monitor)
def _resolve_alerts(instance: Monitor, **_: Any) -> None:
    alerts.resolve_all(alerts.firing().filter(key__startswith=instance.alert_key("")))


@receiver(removal_checked, sender=Target)
def _without_target(row: Target, **_: Any) -> list[str]:
    lost = f"The monitor of {row} goes too, with its history and its error budget, and raises no more alerts."
    return [lost] if Monitor.objects.filter(target=row).exists() else []


@receiver(removal_checked, sender=StoredSlo)
def _without_slo(row: StoredSlo, **_: Any) -> list[str]:
    monitors = Monitor.objects.filter(stored_slo=row)
    return [f"The monitor of {each.target} keeps these objectives as its own." for each in monitors]


@receiver(outage_checked)
def _without_server(target: Target, **_: Any) -> list[str]:
    monitors = Monitor.objects.filter(target=target).exclude(source=Source.SCRAPE)
    return [f"The monitor of {target} pages if it stays down." for _ in monitors]


@receiver(peak_asked)
def _peak_rps(target: Target, **_: Any) -> float | None:
    status = Status.objects.filter(monitor__target=target).first()
    return status.remembered.peak_rps(time.time()) if status else None


@receiver(freeze_checked)
def _freeze_without_budget(target: Target, **_: Any) -> str:
    from console.monitoring.history import frozen_because  # It needs SciPy, and every command loads this module.

    return frozen_because(target)
