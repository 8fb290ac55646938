"""A Deployment is always serving, and has the last word on its own command."""

from collections.abc import Callable
from typing import Any

import msgspec
from django.db import transaction
from django.db.models.signals import post_save
from django.dispatch import receiver

from console.core.secrets import Secrets
from console.serving.history import note_setting
from console.serving.models import Server
from console.targets.launching import deployment_host
from console.targets.models import Target


def adopt_owners_changes(target: Target, write: Callable[[Callable[[], None]], None] = lambda work: work()) -> None:
    """Arguments that someone else gave it become its command, so that they are reported and never undone."""
    if not (target.pk and target.spec.launcher.kubernetes):
        return
    spec, secrets = target.spec, Secrets.unseal(target.sealed_secrets)
    launch = deployment_host(spec, secrets, target_id=target.pk).owners_launch()
    if not launch or (launch.command, launch.secrets, {}) == (spec.command, secrets.command, spec.knobs):
        return

    @transaction.atomic
    def adopt() -> None:
        target.command, target.knobs = launch.command.stored(), {}
        target.sealed_secrets = msgspec.structs.replace(secrets, command=launch.secrets).seal()
        target.save(update_fields=["command", "knobs", "sealed_secrets"])
        note_setting(target, {}, why="The Deployment was changed by its owners")

    write(adopt)


@receiver(post_save, sender=Target)
def _note_its_server(instance: Target, raw: bool, update_fields: Any, **_: Any) -> None:
    if not (raw or update_fields) and (cluster := instance.spec.launcher.kubernetes):
        Server.objects.update_or_create(target=instance, defaults={"url": cluster.url})
