"""Sends the stored deliveries to their receivers. Any number of processes may do so at once.

The error of an attempt is shown to viewers, so none repeats the URL or an answer's body.
"""

import contextlib
import logging
import smtplib
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta
from email.message import EmailMessage
from functools import partial
from typing import Any
from urllib.parse import unquote, urlsplit

import httpx
from django.db import connection
from django.utils import timezone

from benchmarks.addresses import allowed_addresses
from benchmarks.errors import TailtunerError
from benchmarks.http_client import guarded_client, ignored_proxy_note
from console.alerts import messages
from console.alerts.models import Alert, Delivery, Format, News, Progress, Receiver
from console.alerts.services import silence_over, silences_in_force
from console.jobs.services import bug_report

logger = logging.getLogger(__name__)

MAIL_PORTS = {"smtp": 25, "smtp+starttls": 587, "smtps": 465}
TIMEOUT_S = 10.0

_GIVEN_UP_AFTER = timedelta(hours=24)
_FIRST_PAUSE_S = 5.0  # It doubles with each attempt.
_LONGEST_PAUSE_S = 600.0
_CLAIMED_FOR = timedelta(minutes=2)  # After that, whoever was sending it is taken for dead.
_REFRESHED_EVERY = timedelta(minutes=1)
_MOST_A_ROUND = 20  # For one receiver, so that a storm of alerts holds up no other.
_THREADS = 8
_ALERTS_PATH = "/api/v2/alerts"


class Undelivered(TailtunerError):
    def __init__(self, message: str, *, retry_after_s: float = 0.0) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


class _PartlyDelivered(Undelivered):
    """Not tried again, or those who have it would get it each time."""


def deliver_due() -> None:
    busy = set(Delivery.objects.filter(progress=Progress.WAITING).values_list("receiver", flat=True))
    receivers = [each for each in Receiver.objects.all() if each.pk in busy or _needs_refresh(each, timezone.now())]
    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(_serve_receiver, receivers))


def _serve_receiver(receiver: Receiver) -> None:
    try:
        _deliver_to(receiver)
        if _needs_refresh(receiver, now := timezone.now()):
            _refresh(receiver, now)
    finally:
        connection.close()


def _deliver_to(receiver: Receiver) -> None:
    """The messages of one key keep their order, or an old "resolved" could close a new alert."""
    held_keys, sent, silences = set(), 0, silences_in_force()
    for delivery in receiver.deliveries.filter(progress=Progress.WAITING).select_related("alert"):
        alert, now = delivery.alert, timezone.now()
        if alert.key in held_keys:
            continue
        silence = silence_over(alert, silences) if delivery.news == News.FIRING else None
        if why := _why_needless(delivery, receiver, is_silenced=bool(silence), now=now):
            _change(delivery, progress=Progress.DROPPED, note=why, ended_at=now)
        elif silence or not _is_due(delivery, now) or not _claim(delivery, now):
            held_keys.add(alert.key)
        elif not _attempt(delivery, receiver, now) or (sent := sent + 1) >= _MOST_A_ROUND:
            return


def _why_needless(delivery: Delivery, receiver: Receiver, *, is_silenced: bool, now: datetime) -> str:
    alert = delivery.alert
    if delivery.news == News.RESOLVED:
        was_tried = alert.deliveries.filter(receiver=receiver, news=News.FIRING, attempts__gt=0).exists()
        if not was_tried:
            return "It never heard that the alert fired."
    if not receiver.is_enabled:
        return "The receiver is switched off."
    if is_silenced and not alert.is_firing:
        return "It was silenced until it was over."
    is_old = alert.resolved_at and now - alert.resolved_at > _GIVEN_UP_AFTER
    if is_old and delivery.news == News.FIRING and not delivery.attempts:
        return "It had been over for a day before the console ran."
    return ""


def _is_due(delivery: Delivery, now: datetime) -> bool:
    """A longer wait than we ever ask for means that the clock was set back."""
    return not timedelta() < delivery.due_at - now <= timedelta(seconds=2 * _LONGEST_PAUSE_S)


def _claim(delivery: Delivery, now: datetime) -> bool:
    first = delivery.first_tried_at or now
    return _change(delivery, attempts=delivery.attempts + 1, due_at=now + _CLAIMED_FOR, first_tried_at=first)


def _attempt(delivery: Delivery, receiver: Receiver, now: datetime) -> bool:
    try:
        send(receiver, delivery.alert, delivery.news, now)
    except _PartlyDelivered as error:
        return _change(delivery, progress=Progress.DELIVERED, note=str(error), ended_at=timezone.now())
    except Exception as error:
        if not isinstance(error, TailtunerError):
            logger.exception("%s crashed", delivery)
        _retry_later(delivery, error)
        return False
    return _change(delivery, progress=Progress.DELIVERED, note="", ended_at=timezone.now())


def _retry_later(delivery: Delivery, error: Exception) -> None:
    now, note = timezone.now(), str(error) if isinstance(error, TailtunerError) else bug_report(error)
    if now - (delivery.first_tried_at or now) > _GIVEN_UP_AFTER and not delivery.alert.is_firing:
        _change(delivery, progress=Progress.FAILED, note=note, ended_at=now)
        return
    pause_s = max(_FIRST_PAUSE_S * 2 ** min(delivery.attempts - 1, 20), getattr(error, "retry_after_s", 0.0))
    _change(delivery, note=note, due_at=now + timedelta(seconds=min(pause_s, _LONGEST_PAUSE_S)))


def _change(delivery: Delivery, **values: Any) -> bool:
    """Only if nobody has touched it since we read it."""
    row = Delivery.objects.filter(pk=delivery.pk, progress=Progress.WAITING, attempts=delivery.attempts)
    if changed := bool(row.update(**values)):
        for name, value in values.items():
            setattr(delivery, name, value)
    return changed


def _needs_refresh(receiver: Receiver, now: datetime) -> bool:
    is_stale = not receiver.refreshed_at or abs(now - receiver.refreshed_at) > _REFRESHED_EVERY
    return receiver.format == Format.ALERTMANAGER and receiver.is_enabled and is_stale


def _refresh(receiver: Receiver, now: datetime) -> None:
    """Alertmanager forgets its alerts when it restarts, and expects to be told again. It notifies nobody twice."""
    if not Receiver.objects.filter(pk=receiver.pk, refreshed_at=receiver.refreshed_at).update(refreshed_at=now):
        return
    told = receiver.deliveries.filter(progress=Progress.DELIVERED, alert__resolved_at=None).select_related("alert")
    try:
        if alerts := [messages.postable_alert(each.alert, News.FIRING, now) for each in told]:
            _post_to_alertmanager(receiver, alerts)
    except TailtunerError as error:
        logger.warning("Could not remind %s of what is firing: %s", receiver, error)


def send(receiver: Receiver, alert: Alert, news: str, now: datetime) -> None:
    if receiver.format == Format.EMAIL:
        _mail(receiver.url, messages.email_message(alert, news, receiver, now))
    elif receiver.format == Format.ALERTMANAGER:
        _post_to_alertmanager(receiver, [messages.postable_alert(alert, news, now)])
    elif receiver.format == Format.SLACK:
        _post(receiver.url, messages.slack_payload(alert, news))
    else:
        _post(receiver.url, messages.webhook_payload(alert, news, receiver))


def _post_to_alertmanager(receiver: Receiver, alerts: list[dict[str, Any]]) -> None:
    parts = urlsplit(receiver.url)
    _post(parts._replace(path=parts.path.rstrip("/").removesuffix(_ALERTS_PATH) + _ALERTS_PATH).geturl(), alerts)


def _tls_context() -> ssl.SSLContext:
    """The public authorities, and this machine's own."""
    context = httpx.create_ssl_context(trust_env=False)
    context.load_default_certs()
    return context


def _post(url: str, payload: Any) -> None:
    try:
        with (
            guarded_client(timeout=TIMEOUT_S, verify=_tls_context()) as client,
            client.stream("POST", url, json=payload) as answer,
        ):
            status, wait = answer.status_code, answer.headers.get("retry-after", "")
    except httpx.TimeoutException:
        raise Undelivered(f"No answer came within {TIMEOUT_S:g} s.") from None
    except httpx.ConnectError as error:
        raise Undelivered(f"Could not connect: {error}.{ignored_proxy_note(url)}") from None
    except httpx.HTTPError as error:
        raise Undelivered(f"The connection broke ({type(error).__name__}).") from None
    if not 200 <= status < 300:
        advice = {3: " Redirects are not followed: give the final URL.", 4: " Check the URL and the format."}
        raise Undelivered(
            f"It answered HTTP {status}.{advice.get(status // 100, '') * (status != 429)}",
            retry_after_s=float(wait) if wait.isdecimal() else 0.0,
        )


class _CheckedSmtp(smtplib.SMTP):
    def _get_socket(self, host: str, port: int, timeout: float) -> socket.socket:
        *others, last = (each[4][:2] for each in allowed_addresses(host, port))
        for address in others:
            with contextlib.suppress(OSError):
                return socket.create_connection(address, timeout)
        return socket.create_connection(last, timeout)


class _CheckedSmtps(smtplib.SMTP_SSL, _CheckedSmtp):
    """SMTP_SSL wraps the socket that the next class in line makes."""


def _mail(url: str, message: EmailMessage) -> None:
    parts, tls = urlsplit(url), _tls_context()
    server = (parts.hostname or "", parts.port or MAIL_PORTS[parts.scheme], socket.gethostname())
    connect: Any = partial(_CheckedSmtps, context=tls) if parts.scheme == "smtps" else _CheckedSmtp
    try:
        with contextlib.closing(connect(*server, timeout=TIMEOUT_S)) as smtp:
            if parts.scheme == "smtp+starttls":
                smtp.starttls(context=tls)
            if parts.username:
                smtp.login(unquote(parts.username), unquote(parts.password or ""))
            refused = smtp.send_message(message)
            with contextlib.suppress(OSError):  # The message is accepted by now.
                smtp.quit()
    except smtplib.SMTPRecipientsRefused:
        raise Undelivered("The mail server refused every recipient. Check the addresses.") from None
    except smtplib.SMTPAuthenticationError:
        raise Undelivered("The mail server refused the user name and password.") from None
    except smtplib.SMTPResponseException as error:
        raise Undelivered(f"The mail server answered {error.smtp_code}.") from None
    except OSError as error:
        raise Undelivered(f"Could not send mail: {error}") from None
    if refused:
        raise _PartlyDelivered(f"The mail server refused {', '.join(refused)}. The others have it.")
