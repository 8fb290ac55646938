"""One attempt to reach a receiver. Its errors are shown to viewers, so none repeats the URL or an answer's body."""

import contextlib
import smtplib
import socket
import ssl
from datetime import datetime
from email.message import EmailMessage
from typing import Any
from urllib.parse import unquote, urlsplit

import httpx

from benchmarks.addresses import allowed_addresses
from benchmarks.errors import TailtunerError
from benchmarks.http_client import guarded_client
from console.alerts import messages
from console.alerts.models import Alert, Format, Receiver

MAIL_PORTS = {"smtp": 25, "smtp+starttls": 587, "smtps": 465}
TIMEOUT_S = 10.0

_ALERTS_PATH = "/api/v2/alerts"


class Undelivered(TailtunerError):
    def __init__(self, message: str, *, retry_after_s: float = 0.0) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


class PartlyDelivered(Undelivered):
    """Not tried again, or those who have it would get it each time."""


def send(receiver: Receiver, alert: Alert, news: str, now: datetime) -> None:
    if receiver.format == Format.EMAIL:
        _mail(receiver.url, messages.email_message(alert, news, receiver, now))
    elif receiver.format == Format.ALERTMANAGER:
        post_to_alertmanager(receiver, [messages.postable_alert(alert, news, now)])
    elif receiver.format == Format.SLACK:
        _post(receiver.url, messages.slack_payload(alert, news))
    else:
        _post(receiver.url, messages.webhook_payload(alert, news, receiver))


def post_to_alertmanager(receiver: Receiver, alerts: list[dict[str, Any]]) -> None:
    parts = urlsplit(receiver.url)
    _post(parts._replace(path=parts.path.rstrip("/").removesuffix(_ALERTS_PATH) + _ALERTS_PATH).geturl(), alerts)


def _trusting() -> ssl.SSLContext:
    """The public authorities, and this machine's own."""
    context = httpx.create_ssl_context(trust_env=False)
    context.load_default_certs()
    return context


def _post(url: str, payload: Any) -> None:
    try:
        with (
            guarded_client(timeout=TIMEOUT_S, verify=_trusting()) as client,
            client.stream("POST", url, json=payload) as answer,
        ):
            status, wait = answer.status_code, answer.headers.get("retry-after", "")
    except httpx.TimeoutException:
        raise Undelivered(f"No answer came within {TIMEOUT_S:g} s.") from None
    except httpx.ConnectError as error:
        raise Undelivered(f"Could not connect: {error}") from None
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
    parts, tls = urlsplit(url), _trusting()
    server = (parts.hostname or "", parts.port or MAIL_PORTS[parts.scheme], socket.gethostname())
    try:
        smtp = (
            _CheckedSmtps(*server, timeout=TIMEOUT_S, context=tls)
            if parts.scheme == "smtps"
            else _CheckedSmtp(*server, timeout=TIMEOUT_S)
        )
        with contextlib.closing(smtp):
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
        raise PartlyDelivered(f"The mail server refused {', '.join(refused)}. The others have it.")
