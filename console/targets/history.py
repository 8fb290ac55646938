"""Every setting that a target has had, and what is noted when one is saved."""

from typing import Any

from django.db.models.signals import post_save
from django.dispatch import receiver

from benchmarks.engines.knobs import Knobs
from console.targets.models import Server, Setting, Standing, Target


def note_setting(target: Target, knobs: Knobs, *, why: str, link: str = "", standing: str = Standing.GOOD) -> None:
    """Nothing is added while the target has just these knobs already."""
    command, latest = str(target.spec.holding(knobs).command_with({})), target.history.first()
    if not latest or (latest.knobs, latest.command) != (knobs, command):
        Setting.objects.create(target=target, knobs=knobs, command=command, why=why, link=link, standing=standing)


def note_return(target: Target, knobs: Knobs, *, why: str, link: str = "") -> None:
    """Settings that were only on trial are no better for having been restored."""
    if (latest := target.history.first()) and latest.knobs != knobs:
        settle_trial(target, Standing.ROLLED_BACK)
    standing = Standing.GOOD if knobs == last_good_knobs(target) else Standing.ON_TRIAL
    note_setting(target, knobs, why=why, link=link, standing=standing)


def settle_trial(target: Target, standing: str) -> None:
    if (latest := target.history.first()) and latest.standing == Standing.ON_TRIAL:
        latest.standing = standing
        latest.save()


def last_good_knobs(target: Target) -> Knobs:
    good = target.history.filter(standing=Standing.GOOD).first()
    return dict(good.knobs if good else target.knobs)


@receiver(post_save, sender=Target)
def _note_edit(instance: Target, created: bool, raw: bool, update_fields: Any, **_: Any) -> None:
    if instance.command and not (raw or update_fields) and (created or not Server.objects.filter(target=instance)):
        note_setting(instance, instance.knobs, why="The target was added" if created else "The target was edited")


@receiver(post_save, sender=Target)
def _note_its_server(instance: Target, raw: bool, update_fields: Any, **_: Any) -> None:
    """A Deployment is always serving."""
    if not (raw or update_fields) and (cluster := instance.spec.launcher.kubernetes):
        Server.objects.update_or_create(target=instance, defaults={"url": cluster.url})
