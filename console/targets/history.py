"""Every setting that a target has had, and what is noted when one is saved."""

from typing import Any

from django.db.models import QuerySet
from django.db.models.signals import post_save
from django.dispatch import receiver

from benchmarks.engines.knobs import Knobs, format_knobs
from console.targets.models import Server, Setting, Standing, Target

_UNPROVEN = (Standing.ON_TRIAL, Standing.UNWATCHED)


def note_setting(target: Target, knobs: Knobs, *, why: str, link: str = "", standing: str = Standing.GOOD) -> None:
    """Nothing is added while the target has just these knobs already."""
    command, latest = _command_with(target, knobs), target.history.first()
    if not latest or (latest.knobs, latest.command) != (knobs, command):
        Setting.objects.create(target=target, knobs=knobs, command=command, why=why, link=link, standing=standing)


def note_return(target: Target, knobs: Knobs, *, why: str, link: str = "") -> None:
    """Settings that were on trial, or not watched, are no better for having been restored."""
    if (latest := target.history.first()) and latest.knobs != knobs:
        settle_trial(target, Standing.ROLLED_BACK)
    standing = Standing.GOOD if knobs == last_good_knobs(target) else Standing.ON_TRIAL
    earlier = _with_knobs(target, knobs).first()
    if standing != Standing.GOOD and earlier and earlier.standing == Standing.UNWATCHED:
        standing = Standing.UNWATCHED
    note_setting(target, knobs, why=why, link=link, standing=standing)


def settle_trial(target: Target, standing: str) -> None:
    if (latest := target.history.first()) and latest.standing in _UNPROVEN:
        latest.standing = standing
        latest.save()


def last_judged(target: Target, knobs: Knobs) -> Setting | None:
    """When these knobs, on today's command, were last found good or rolled back."""
    return _with_knobs(target, knobs).exclude(standing__in=_UNPROVEN).first()


def last_good_knobs(target: Target) -> Knobs:
    good = target.history.filter(standing=Standing.GOOD).first()
    return dict(good.knobs if good else target.knobs)


def _with_knobs(target: Target, knobs: Knobs) -> QuerySet[Setting]:
    return target.history.filter(command=_command_with(target, knobs))


def _command_with(target: Target, knobs: Knobs) -> str:
    return str(target.spec.holding(knobs).command_with({})) if target.command else format_knobs(knobs)


@receiver(post_save, sender=Target)
def _note_edit(instance: Target, created: bool, raw: bool, update_fields: Any, **_: Any) -> None:
    if raw or update_fields:
        return
    if instance.url:
        Server.objects.filter(target=instance).exclude(url=instance.url, target__live_rollouts=True).delete()
    if (instance.command or instance.live_rollouts) and (created or not Server.objects.filter(target=instance)):
        note_setting(instance, instance.knobs, why="The target was added" if created else "The target was edited")
    if cluster := instance.spec.launcher.kubernetes:  # A Deployment is always serving.
        Server.objects.update_or_create(target=instance, defaults={"url": cluster.url})
    elif instance.url and instance.live_rollouts:
        Server.objects.get_or_create(target=instance, defaults={"url": instance.url, "started_knobs": {}})
