"""Alerts, silences and receivers as JSON."""

from typing import Any

from console.alerts.models import Alert, Delivery, Receiver, Silence
from console.alerts.services import silence_over


def alert_json(alert: Alert, silences: list[Silence]) -> dict[str, Any]:
    silence = silence_over(alert, silences) if alert.is_firing else None
    return {
        "alert": alert.pk,
        "state": "notice" if alert.is_notice else "firing" if alert.is_firing else "resolved",
        "target": alert.target_name or None,
        **{name: getattr(alert, name) for name in ("key", "kind", "severity", "title", "detail", "link")},
        "fired_at": alert.fired_at.isoformat(),
        "resolved_at": alert.resolved_at and alert.resolved_at.isoformat(),
        "silenced_until": silence and silence.ends_at.isoformat(),
        "deliveries": [_delivery_json(each) for each in alert.deliveries.all()],
    }


def silence_json(silence: Silence) -> dict[str, Any]:
    return {
        "silence": silence.pk,
        "target": silence.target and silence.target.name,
        **{name: getattr(silence, name) or None for name in ("kind", "key", "reason", "created_by")},
        "ends_at": silence.ends_at.isoformat(),
    }


def receiver_json(receiver: Receiver) -> dict[str, Any]:
    return {
        "name": receiver.name,
        "format": receiver.format,
        "address": receiver.shown_address,
        "severity": receiver.least_severity,
        "targets": receiver.target_names,
        "enabled": receiver.is_enabled,
    }


def _delivery_json(delivery: Delivery) -> dict[str, Any]:
    return {
        "receiver": delivery.receiver.name,
        "news": delivery.news,
        "state": delivery.progress,
        "attempts": delivery.attempts,
        "note": delivery.note or None,
    }
