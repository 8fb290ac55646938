"""Making, changing and trying receivers. Only an admin may."""

import uuid
from collections.abc import Sequence
from urllib.parse import SplitResult, unquote, urlsplit

import httpx
from django.core.exceptions import ValidationError
from django.core.validators import validate_email
from django.db import transaction
from django.urls import reverse
from django.utils import timezone

from benchmarks.addresses import check_host
from benchmarks.errors import BadInput
from console.accounts.roles import current_actor
from console.alerts.delivery import MAIL_PORTS, send
from console.alerts.models import Alert, Delivery, Format, News, Progress, Receiver, Severity
from console.alerts.services import firing
from console.audit.services import record
from console.core.database.models import finder
from console.core.names import check_choice, checked_name
from console.core.secrets import Secrets
from console.targets.selectors import target_named

_LOOPBACK = ("localhost", "127.0.0.1", "::1")

receiver_named = finder(Receiver, "name", "There is no receiver {!r}. List them with: tailtuner receiver list")


def save_receiver(
    name: str,
    *,
    format: str,
    url: str | None,
    to: Sequence[str] = (),
    sender: str = "",
    least_severity: str = Severity.INFO,
    target_names: Sequence[str] = (),
    is_enabled: bool = True,
) -> Receiver:
    """Creates it, or changes the one of that name. A `url` of None keeps the stored one."""
    _require_admin()
    name = checked_name(name)
    check_choice(format, Format.values, field="format")
    check_choice(least_severity, Severity.values, field="least_severity")
    receiver = Receiver.objects.filter(name=name).first() or Receiver(name=name)
    address = receiver.url if url is None else url.strip()
    host = _checked_url(address, is_mail=format == Format.EMAIL).hostname or ""
    # Sealing the same URL again would give other bytes, which the audit log would take for a change.
    if address != Secrets.unseal_or_empty(receiver.sealed_url).api_key:
        receiver.sealed_url = Secrets(api_key=address).seal()
    if format == Format.EMAIL:
        receiver.shown_address, receiver.sender = _mailboxes(to, field="to"), _mailboxes([sender], field="sender")
    else:
        receiver.shown_address, receiver.sender = host, ""
    receiver.format, receiver.least_severity, receiver.is_enabled = format, least_severity, is_enabled
    kept = receiver.target_names  # To drop a deleted target's name could leave none, which means all.
    receiver.target_names = sorted({each if each in kept else target_named(each).name for each in target_names})
    with transaction.atomic():
        receiver.save()
        _catch_up(receiver)
    return receiver


def remove_receiver(receiver: Receiver) -> None:
    _require_admin()
    receiver.delete()


def send_test(receiver: Receiver) -> None:
    """At once, and only once. It raises Undelivered with the reason."""
    _require_admin()
    record("tested", receiver)
    alert = Alert(key=f"test:{uuid.uuid4().hex}", kind="test", severity=Severity.INFO, link=reverse("alerts"))
    alert.title = "A test from tailtuner"
    alert.detail = f"{current_actor().name} sent it to {receiver}. Nothing is wrong."
    send(receiver, alert, News.FIRING, timezone.now())


def _require_admin() -> None:
    if not current_actor().is_admin:
        raise BadInput("Only an admin may set where alerts go. Ask one.")


def _checked_url(url: str, *, is_mail: bool) -> SplitResult:
    schemes = MAIL_PORTS if is_mail else ("https", "http")
    try:
        parts = urlsplit(url)
        is_usable = parts.scheme in schemes and parts.hostname and parts.port != 0 and httpx.URL(url).host
    except (ValueError, httpx.InvalidURL):
        is_usable = False
    if not is_usable or len(url.split()) != 1:
        raise BadInput(
            f"Give a URL that starts with {' or '.join(f'{each}://' for each in schemes)} and names a host. "
            "Percent-encode any space, /, ?, # or @ in a password.",
            field="url",
        )
    if is_mail and not unquote(parts.netloc.rpartition("@")[0]).isascii():
        raise BadInput("A mail server's user name and password must be ASCII.", field="url")
    if parts.scheme == "smtp" and parts.username and parts.hostname not in _LOOPBACK:
        raise BadInput("smtp:// would send the password unencrypted. Use smtp+starttls:// or smtps://.", field="url")
    check_host(url, field="url")
    return parts


def _mailboxes(addresses: Sequence[str], *, field: str) -> str:
    found = [word for each in addresses for word in each.replace(",", " ").split()]
    if not found or (field == "sender" and len(found) > 1):
        raise BadInput("Email needs one sender (--from) and at least one recipient (--to).", field=field)
    for address in found:
        try:
            validate_email(address.replace("=?", " "))  # Mail would decode what follows that.
        except ValidationError:
            raise BadInput(f"{address!r} is not an email address. Write name@example.com.", field=field) from None
    return ", ".join(found)


def _catch_up(receiver: Receiver) -> None:
    """It hears of what is firing already, and what failed at its old URL is tried at the new one."""
    for alert in filter(receiver.wants, firing().select_for_update()):
        Delivery.objects.get_or_create(alert=alert, receiver=receiver, news=News.FIRING)
        receiver.deliveries.filter(alert=alert, progress=Progress.DROPPED).update(progress=Progress.WAITING, note="")
    receiver.deliveries.filter(progress=Progress.WAITING).exclude(note="").update(due_at=timezone.now())
