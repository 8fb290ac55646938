"""Firing, resolving and silencing alerts.

To fire, resolve or announce is safe to repeat, from any process, and inside the caller's transaction.
"""

from datetime import timedelta

from django.db import IntegrityError, transaction
from django.db.models import QuerySet
from django.utils import timezone

from benchmarks.errors import BadInput
from benchmarks.units import DAY_S
from console.accounts.roles import current_actor
from console.alerts.models import KINDS, Alert, Delivery, News, Receiver, Severity, Silence, is_at_least
from console.core.database.models import finder
from console.core.names import check_choice
from console.targets.models import Target

_LONGEST_SILENCE_DAYS = 90

alert_numbered = finder(Alert, "pk", "There is no alert {}. List them with: tailtuner alert list")


def fire(
    key: str, *, target: Target | None, kind: str, severity: str, title: str, detail: str = "", link: str = ""
) -> Alert:
    """While its key is firing, this only refreshes the words. Only a higher severity is news again."""
    words = {"title": title, "detail": detail, "link": link}
    severity = Severity(severity).value
    while True:
        alert = firing().filter(key=key).first()
        if alert and is_at_least(alert.severity, severity):
            if any(getattr(alert, name) != text for name, text in words.items()):
                firing().filter(pk=alert.pk).update(**words)
                alert.refresh_from_db()
            return alert
        if alert:
            _resolve(alert)
        if opened := _opened(Alert(key=key, kind=kind, severity=severity, **words), target):
            return opened


def resolve(key: str) -> bool:
    """False if it was not firing."""
    alert = firing().filter(key=key).first()
    return _resolve(alert) if alert else False


def announce(
    key: str, *, target: Target | None, kind: str, severity: str, title: str, detail: str = "", link: str = ""
) -> None:
    """Tells of something that happened, once for each key. Nothing is left to resolve."""
    now = timezone.now()
    words = {"title": title, "detail": detail, "link": link, "severity": Severity(severity).value}
    _opened(Alert(key=key, kind=kind, is_notice=True, fired_at=now, resolved_at=now, **words), target)


def firing() -> QuerySet[Alert]:
    return Alert.objects.filter(resolved_at=None)


def resolve_all(alerts: QuerySet[Alert]) -> None:
    for alert in alerts.filter(resolved_at=None):
        _resolve(alert)


def add_silence(
    *, duration_s: float, alert: Alert | None = None, target: Target | None = None, kind: str = "", reason: str = ""
) -> Silence:
    """A silenced alert still fires and shows. Its message waits, and goes out if it outlasts the silence.

    With no alert, target or kind, the silence covers everything.
    """
    if not 0 < duration_s <= _LONGEST_SILENCE_DAYS * DAY_S:
        raise BadInput(
            f"A silence lasts up to {_LONGEST_SILENCE_DAYS} days. Give a time such as 2h.", field="duration_s"
        )
    if kind := kind.strip():
        check_choice(kind, KINDS, field="kind")
    if alert and (kind not in ("", alert.kind) or target not in (None, alert.target)):
        raise BadInput(
            f"{alert} has another kind or target, so this would silence nothing. Give it alone.", field="alert"
        )
    key, target, kind = (alert.key, alert.target, alert.kind) if alert else ("", target, kind)
    now, by = timezone.now(), current_actor().name
    times = {"starts_at": now, "ends_at": now + timedelta(seconds=duration_s)}
    return Silence.objects.create(key=key, target=target, kind=kind, reason=reason, created_by=by, **times)


def end_silence(number: int) -> None:
    if not Silence.objects.filter(pk=number, ends_at__gt=timezone.now()).update(ends_at=timezone.now()):
        raise BadInput(f"Silence {number} is not in force. List those that are with: tailtuner alert list")


def silences_in_force() -> list[Silence]:
    return list(Silence.objects.filter(ends_at__gt=timezone.now()).select_related("target").order_by("-ends_at"))


def silence_over(alert: Alert, silences: list[Silence]) -> Silence | None:
    return next((each for each in silences if each.covers(alert, timezone.now())), None)


def _opened(alert: Alert, target: Target | None) -> Alert | None:
    """None if someone else was first."""
    alert.target, alert.target_name = (target if target and target.pk else None), target.name if target else ""
    try:
        with transaction.atomic():
            alert.save()
            receivers = (each for each in Receiver.objects.all() if each.wants(alert))
            Delivery.objects.bulk_create(Delivery(alert=alert, receiver=each, news=News.FIRING) for each in receivers)
    except IntegrityError:
        if not Alert.objects.filter(key=alert.key).exists():
            raise
        return None
    return alert


@transaction.atomic
def _resolve(alert: Alert) -> bool:
    if not firing().filter(pk=alert.pk).update(resolved_at=timezone.now()):
        return False
    told = alert.deliveries.values_list("receiver", flat=True)
    Delivery.objects.bulk_create(Delivery(alert=alert, receiver_id=each, news=News.RESOLVED) for each in told)
    return True
