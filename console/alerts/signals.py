"""Alerts on what happens to a target's settings: rollouts, proposals that wait, and a server that stays down."""

from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from django.db.models import Q
from django.db.models.signals import pre_delete, pre_save
from django.dispatch import receiver
from django.urls import reverse
from django.utils import timezone

from console.alerts.models import Alert, Receiver, Severity
from console.alerts.services import announce, fire, firing, resolve, resolve_all
from console.core.removal import removal_checked
from console.jobs.models import ACTIVE_STATES, State
from console.rollouts.models import UNDECIDED, Decision, Outcome, Proposal, Rollout, Watch, concluded
from console.rollouts.selectors import is_undecided
from console.targets.models import Server, Target, restored
from console.targets.selectors import is_serving

_DOWN, _PAUSED, _PROPOSED = "target_down", "rollout_paused", "proposal_waiting"
_OWN_REVIEW = timedelta(minutes=2)  # Whoever proposes in the console mostly approves on the next page.
_NOTICES = {
    Outcome.PROMOTED.value: (Severity.INFO, "promoted new settings on"),
    Outcome.ROLLED_BACK.value: (Severity.TICKET, "was rolled back on"),
}


@receiver(concluded)
def _alert_on_rollout(rollout: Rollout, **_: Any) -> None:
    if not (target := rollout.target):
        return
    simulated = " (simulated)" * rollout.simulated
    tried = rollout.settings_text
    about: dict[str, Any] = {"detail": f"Settings: {tried}. {rollout.reason}", "link": rollout.get_absolute_url()}
    resolve(f"{_PROPOSED}:{rollout.stream}")
    if not rollout.outcome and rollout.handover:
        title, key = f"{rollout} no longer guards a change to {target}{simulated}", f"{_PAUSED}:{rollout.stream}"
        announce(key, target=target, kind=_PAUSED, severity=Severity.TICKET, title=title, **about)
        return
    if not rollout.outcome:
        title = f"{target} is down: {rollout} could not be rolled back{simulated}"
        if is_serving(target):
            fire(_key(_DOWN, target.pk), target=target, kind=_DOWN, severity=Severity.PAGE, title=title, **about)
        else:  # It was stopped before, so nobody is without service.
            key = f"{_DOWN}:{rollout.stream}"
            announce(key, target=target, kind=_DOWN, severity=Severity.TICKET, title=title, **about)
        return
    resolve(_key(_DOWN, target.pk))
    if rollout.outcome in UNDECIDED:
        severity, title = Severity.TICKET, f"{rollout} on {target} waits for a decision{simulated}"
        if rollout.outcome == Outcome.REVERT_NEEDED:
            severity, title = Severity.PAGE, f"Revert the change to {target}: it failed {rollout}{simulated}"
        fire(_key(_PAUSED, rollout.pk), target=target, kind=_PAUSED, severity=severity, title=title, **about)
        return
    resolve(_key(_PAUSED, rollout.pk))
    (severity, verb), kind = _NOTICES[rollout.outcome], f"rollout_{rollout.outcome}"
    if rollout.outcome == Outcome.PROMOTED and rollout.watch == Watch.NONE:
        verb = "brought earlier settings back to"
    title = f"{rollout} {verb} {target}{simulated}"
    announce(_key(kind, rollout.pk), target=target, kind=kind, severity=severity, title=title, **about)


@receiver(restored)
def _serves_again(target: Target, **_: Any) -> None:
    resolve(_key(_DOWN, target.pk))


@receiver(pre_delete, sender=Target)
def _forget_target(instance: Target, **_: Any) -> None:
    resolve_all(instance.alerts.all())


@receiver(removal_checked, sender=Target)
def _warn_of_idle_receivers(row: Target, **_: Any) -> list[str]:
    alone = (each for each in Receiver.objects.all() if each.target_names == [row.name])
    return [f"The receiver {each} hears only of this target, so it will hear nothing." for each in alone]


@receiver(pre_save, sender=Target)
def _follow_rename(instance: Target, update_fields: frozenset[str] | None, **_: Any) -> None:
    renamed = Target.objects.filter(pk=instance.pk).exclude(name=instance.name)
    if "name" in (update_fields or ["name"]) and (old := renamed.values_list("name", flat=True).first()):
        for each in Receiver.objects.select_for_update():
            if old in each.target_names:
                each.target_names = sorted({*each.target_names, instance.name} - {old})
                each.save(update_fields=["target_names"])


def look_for_changes() -> None:
    """What no signal announces."""
    for kind, keys in ((_PROPOSED, _waiting_proposals()), (_DOWN, _serving_targets())):
        began = timezone.now()
        resolve_all(firing().filter(kind=kind, fired_at__lt=began).exclude(key__in=list(keys)))
    for alert in firing().filter(kind=_PAUSED):
        rollout = Rollout.objects.filter(pk=alert.key.rpartition(":")[2]).first()
        if not rollout or not (rollout.is_active or is_undecided(rollout)):
            resolve(alert.key)


def _waiting_proposals() -> Iterator[str]:
    has_waited = ~Q(held_because="") | Q(created_at__lt=timezone.now() - _OWN_REVIEW)
    for proposal in Proposal.objects.filter(has_waited, decision=Decision.OPEN).select_related("target"):
        target, link = proposal.target, proposal.get_absolute_url()
        title = f"{proposal} for {target} waits for approval"
        detail = f"{proposal.settings_text}, from {proposal.created_by}. {proposal.held_because}".strip()
        key = _key(_PROPOSED, proposal.pk)
        fire(key, target=target, kind=_PROPOSED, severity=Severity.TICKET, title=title, detail=detail, link=link)
        yield key
    active = Rollout.objects.filter(state__in=ACTIVE_STATES).defer("traffic")
    for rollout in (each for each in active if each.is_waiting):
        title, key = f"{rollout} waits for its change to {rollout.target}", f"{_PROPOSED}:{rollout.stream}"
        about = {"detail": f"Apply it now: {rollout.settings_text}.", "link": rollout.get_absolute_url()}
        fire(key, target=rollout.target, kind=_PROPOSED, severity=Severity.TICKET, title=title, **about)
        yield key


def _serving_targets() -> Iterator[str]:
    for server in Server.objects.select_related("target"):
        target = server.target
        yield (key := _key(_DOWN, target.pk))
        upkeep = target.upkeep_set.filter(stops=False, created_at__gte=server.since)
        last = upkeep.exclude(state__in=ACTIVE_STATES).first()
        if not last or last.state not in (State.FAILED, State.ERRORED):
            continue
        was_mended = target.rollout_set.filter(ended_at__gt=last.ended_at).exclude(outcome="").exists()
        if not was_mended and not Alert.objects.filter(key=key, resolved_at__gt=last.ended_at).exists():
            title, link = f"{target} is down, and could not be started again", reverse("serving", args=[target.pk])
            fire(key, target=target, kind=_DOWN, severity=Severity.PAGE, title=title, detail=last.error, link=link)


def _key(kind: str, number: int) -> str:
    return f"{kind}:{number}"
