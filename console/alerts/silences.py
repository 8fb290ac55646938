"""A silenced alert still fires and shows. Its message waits, and goes out if it outlasts the silence."""

from datetime import timedelta

from django.utils import timezone

from benchmarks.errors import BadInput
from benchmarks.units import DAY_S
from console.accounts.actors import current_actor
from console.alerts.models import Alert, Silence
from console.targets.models import Target

_LONGEST_DAYS = 90


def add_silence(
    *, duration_s: float, alert: Alert | None = None, target: Target | None = None, kind: str = "", reason: str = ""
) -> Silence:
    """With no alert, target or kind, it covers everything."""
    if not 0 < duration_s <= _LONGEST_DAYS * DAY_S:
        raise BadInput(f"A silence lasts up to {_LONGEST_DAYS} days. Give a time such as 2h.", field="duration_s")
    now = timezone.now()
    return Silence.objects.create(
        key=alert.key if alert else "",
        target=target or (alert.target if alert else None),
        kind=kind.strip() or (alert.kind if alert else ""),
        reason=reason,
        created_by=current_actor().name,
        starts_at=now,
        ends_at=now + timedelta(seconds=duration_s),
    )


def end_silence(number: int) -> None:
    if not Silence.objects.filter(pk=number, ends_at__gt=timezone.now()).update(ends_at=timezone.now()):
        raise BadInput(f"Silence {number} is not in force. List those that are with: tailtuner alert list")


def silences_in_force() -> list[Silence]:
    return list(Silence.objects.filter(ends_at__gt=timezone.now()).select_related("target").order_by("-ends_at"))


def silence_over(alert: Alert, silences: list[Silence]) -> Silence | None:
    return next((each for each in silences if each.covers(alert, timezone.now())), None)
