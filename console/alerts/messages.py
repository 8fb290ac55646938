"""An alert in each receiver's format."""

import hashlib
import html
import os
from datetime import datetime, timedelta
from email.header import Header
from email.message import EmailMessage
from email.utils import format_datetime
from typing import Any

from django.conf import settings

from benchmarks.units import format_span
from console.alerts.models import Alert, News, Receiver

CONSOLE_URL_VARIABLE = "TAILTUNER_CONSOLE_URL"
_SLACK_SECTION_CHARS = 3000
_MOST_TITLE_CHARS = 250
_NO_END = "0001-01-01T00:00:00Z"  # How Alertmanager's webhooks say that an alert still fires.
_BELIEVED_FOR = timedelta(hours=1)  # By an Alertmanager that hears no more, so a restart of ours resolves nothing.


def console_url(otherwise: str = "") -> str:
    """For messages that are read outside the console. Unless it is told, that is where the console last started."""
    if not otherwise and settings.ADDRESS_FILE.is_file():
        otherwise = settings.ADDRESS_FILE.read_text(errors="replace").strip()
    behind_proxy = next((origin for origin in settings.CSRF_TRUSTED_ORIGINS if "*" not in origin), "")
    return (os.environ.get(CONSOLE_URL_VARIABLE) or behind_proxy or otherwise or "http://127.0.0.1:8000").rstrip("/")


def subject(alert: Alert, news: str) -> str:
    title = " ".join(alert.title.split())[:_MOST_TITLE_CHARS]
    named = f"{alert.target_name}: " if alert.target_name not in title else ""
    return " ".join(f"[{'resolved' if news == News.RESOLVED else alert.severity}] {named}{title}".split())


def slack_payload(alert: Alert, news: str) -> dict[str, Any]:
    """Plain-text blocks, so that a server's log cannot mention anyone or pass for a link."""
    texts = filter(None, [subject(alert, news), _body(alert, news)])
    blocks = [{"type": "plain_text", "text": _fitted(text), "emoji": False} for text in texts]
    blocks.append({"type": "mrkdwn", "text": f"<{html.escape(_link(alert), quote=False)}|Open in tailtuner>"})
    return {
        "text": html.escape(subject(alert, news), quote=False),
        "blocks": [{"type": "section", "text": text} for text in blocks],
    }


def webhook_payload(alert: Alert, news: str, receiver: Receiver) -> dict[str, Any]:
    """Version 4 of what Alertmanager posts to its webhooks. Each alert is a group of its own."""
    fingerprint = hashlib.sha256(f"{alert.key} {alert.severity}".encode()).hexdigest()[:16]
    ends_at = alert.resolved_at.isoformat() if news == News.RESOLVED and alert.resolved_at else _NO_END
    common = _common(alert)
    return {
        "version": "4",
        "groupKey": f"tailtuner:{fingerprint}",
        "truncatedAlerts": 0,
        "status": news,
        "receiver": receiver.name,
        "groupLabels": {"alertname": alert.kind},
        "commonLabels": common["labels"],
        "commonAnnotations": common["annotations"],
        "externalURL": console_url(),
        "alerts": [common | {"status": news, "endsAt": ends_at, "fingerprint": fingerprint}],
    }


def postable_alert(alert: Alert, news: str, now: datetime) -> dict[str, Any]:
    """For Alertmanager's /api/v2/alerts. It refuses an end before the start, which a clock step could give."""
    ends_at = alert.resolved_at if news == News.RESOLVED and alert.resolved_at else now + _BELIEVED_FOR
    return _common(alert) | {"endsAt": max(ends_at, alert.fired_at).isoformat()}


def email_message(alert: Alert, news: str, receiver: Receiver, now: datetime) -> EmailMessage:
    message = EmailMessage()
    message["From"], message["To"] = receiver.sender, receiver.shown_address
    # Raw, because a header that is assigned has anything like =?utf-8?q?=0D=0A?= in it decoded.
    text = subject(alert, news)
    message.set_raw("Subject", Header(text, "utf-8" if "=?" in text else None, header_name="Subject").encode())
    message["Date"] = format_datetime(now)
    message["Auto-Submitted"] = "auto-generated"
    thread = f"{alert.pk}.{alert.fired_at.timestamp():.6f}.{receiver.pk}@{receiver.sender.rpartition('@')[2]}"
    message["Message-ID"] = f"<{news}.{thread}>"  # The same in a retry, so that a mailbox can drop the second.
    if news == News.RESOLVED:
        message["In-Reply-To"] = message["References"] = f"<{News.FIRING}.{thread}>"
    parts = [alert.title, _body(alert, news), f"Since {alert.fired_at:%Y-%m-%d %H:%M} UTC.", _link(alert)]
    message.set_content("\n\n".join(filter(None, parts)), cte="quoted-printable")
    return message


def _common(alert: Alert) -> dict[str, Any]:
    labels = {"alertname": alert.kind, "severity": alert.severity, "target": alert.target_name, "key": alert.key}
    return {
        "labels": {name: value for name, value in labels.items() if value} | {"source": "tailtuner"},
        "annotations": {"summary": alert.title} | ({"description": alert.detail} if alert.detail else {}),
        "startsAt": alert.fired_at.isoformat(),
        "generatorURL": _link(alert),
    }


def _body(alert: Alert, news: str) -> str:
    if news == News.RESOLVED and alert.resolved_at:
        return f"It fired for {format_span(round(max((alert.resolved_at - alert.fired_at).total_seconds(), 0)))}."
    return alert.detail.strip()


def _link(alert: Alert) -> str:
    return console_url() + (alert.link or alert.get_absolute_url())


def _fitted(text: str) -> str:
    return text if len(text) <= _SLACK_SECTION_CHARS else text[: _SLACK_SECTION_CHARS - 1] + "…"
