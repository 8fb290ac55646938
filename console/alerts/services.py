"""Firing and resolving. Each may be called again, from any process, and inside the caller's transaction."""

from django.db import IntegrityError, transaction
from django.db.models import QuerySet
from django.utils import timezone

from benchmarks.errors import BadInput
from console.alerts.models import Alert, Delivery, News, Receiver, Severity, is_at_least
from console.targets.models import Target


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


def alert_numbered(number: int) -> Alert:
    if alert := Alert.objects.filter(pk=number).first():
        return alert
    raise BadInput(f"There is no alert {number}. List them with: tailtuner alert list")


def resolve_all(alerts: QuerySet[Alert]) -> None:
    for alert in alerts.filter(resolved_at=None):
        _resolve(alert)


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
