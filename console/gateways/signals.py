"""Says what a change to a gateway, or to the rows around it, would break."""

from typing import Any

from django.db.models.signals import pre_delete
from django.dispatch import receiver

from console.core.removal import removal_checked
from console.gateways import upstreams  # noqa: F401  # It listens for restarts.
from console.gateways.models import CallerKey, Gateway
from console.monitoring.models import Monitor, Source
from console.slos.models import StoredSlo
from console.targets.models import Target


@receiver(removal_checked, sender=Gateway)
def token_warnings(row: Gateway, **_: Any) -> list[str]:
    """What breaks when the console stops accepting its token."""
    if not (hosts := ", ".join(dict.fromkeys(each.host for each in row.live_instances()))):
        return []
    monitors = Monitor.objects.filter(source=Source.GATEWAY, target__memberships__gateway=row)
    return [
        f"{row} is running on {hosts} with its present token. It will go on serving with its last settings and "
        "callers' keys, but follow no edit, shift or restart of a replica, and its records will be lost. If it is "
        "restarted with that token, it answers 503.",
        *(f"The monitor of {each.target} will get no requests to judge." for each in monitors),
    ]


@receiver(removal_checked, sender=CallerKey)
def _without_key(row: CallerKey, **_: Any) -> list[str]:
    if row.gateway.caller_keys.exclude(pk=row.pk).exists():
        return [f"{row.gateway} refuses the requests of {row} from now on."]
    return [
        f"No key is left, so {row.gateway} now takes requests from anyone, and no longer uses the targets' stored "
        "keys. Each caller's own key goes to the replicas."
    ]


@receiver(removal_checked, sender=Target)
def _without_staging(row: Target, **_: Any) -> list[str]:
    gateways = Gateway.objects.filter(staging=row)
    return [f"The gateway {each} tunes on {row}, and needs another staging target." for each in gateways]


@receiver(removal_checked, sender=StoredSlo)
def _without_slo(row: StoredSlo, **_: Any) -> list[str]:
    return [f"The gateway {each} keeps these objectives as its own." for each in Gateway.objects.filter(stored_slo=row)]


@receiver(pre_delete, sender=StoredSlo)
def _keep_objectives(instance: StoredSlo, **_: Any) -> None:
    Gateway.objects.filter(stored_slo=instance).update(objectives=instance.objectives)
