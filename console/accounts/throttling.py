"""Limits guesses at passwords. The count is in the database, so every web process shares it."""

import ipaddress
import math
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from django.core.exceptions import ValidationError
from django.db.models import Q
from django.utils import timezone
from django.utils.crypto import salted_hmac

from console.accounts.models import LoginAttempt

WINDOW = timedelta(minutes=15)
MOST_FOR_NAME_AT_ADDRESS = 5
MOST_FOR_NAME = 25  # Higher, so that one address cannot lock a colleague out.
MOST_FOR_ADDRESS = 50


@contextmanager
def counting_failure(name: str, address: str) -> Iterator[None]:
    """A block that raises has failed. It is counted before it runs, so guesses sent at once cannot slip through."""
    now, digest, address = timezone.now(), _digest(name), _subscriber(address)
    LoginAttempt.objects.filter(at__lt=now - WINDOW).delete()
    attempt = LoginAttempt.objects.create(name_digest=digest, address=address, at=now)
    of_name, of_address = Q(name_digest=digest), Q(address=address)
    limits = {of_name & of_address: MOST_FOR_NAME_AT_ADDRESS, of_name: MOST_FOR_NAME, of_address: MOST_FOR_ADDRESS}
    others = LoginAttempt.objects.exclude(pk=attempt.pk).order_by("-at").values_list("at", flat=True)
    if blocking := [at for alike, most in limits.items() for at in others.filter(alike)[most - 1 : most]]:
        attempt.delete()  # Or each refused try would prolong the lockout.
        minutes = max(math.ceil((max(blocking) + WINDOW - now) / timedelta(minutes=1)), 1)
        message = f"Too many wrong passwords. Try again in {minutes} min, or ask an admin for a new one."
        raise ValidationError(message, code="throttled")  # The password was not looked at.
    yield
    LoginAttempt.objects.filter(of_name & of_address).delete()


def forgive(name: str) -> None:
    LoginAttempt.objects.filter(name_digest=_digest(name)).delete()


def _digest(name: str) -> str:
    return salted_hmac("tailtuner.login-attempt", name.casefold(), algorithm="sha256").hexdigest()


def _subscriber(address: str) -> str:
    """One IPv6 client has a whole /64 to choose from."""
    return str(ipaddress.ip_network(f"{address}/64", strict=False)) if ":" in address else address
