"""Keeps monitors in step with the rows around them."""

from typing import Any

from django.db.models.signals import post_save, pre_delete
from django.dispatch import receiver

from console.alerts import services as alerts
from console.monitoring.models import Monitor
from console.rollouts.models import freeze_checked
from console.slos.models import StoredSlo
from console.targets.models import Target


@receiver(post_save, sender=StoredSlo)
def _follow_edit(instance: StoredSlo, created: bool, raw: bool, **_: Any) -> None:
    if not (created or raw):
        Monitor.objects.filter(stored_slo=instance).update(objectives=instance.objectives)


@receiver(pre_delete, sender=Monitor)
def _resolve_alerts(instance: Monitor, **_: Any) -> None:
    alerts.resolve_all(alerts.firing().filter(key__startswith=instance.alert_key("")))


@receiver(freeze_checked)
def _freeze_without_budget(target: Target, **_: Any) -> str:
    from console.monitoring.history import frozen_because  # It needs SciPy, and every command loads this module.

    return frozen_because(target)
