"""Notices a process whose secret key is not the one that the others on its database have."""

import os

from django.conf import settings
from django.utils.crypto import salted_hmac

from console.core.database.models import KeyFingerprint


def own_fingerprint() -> str:
    return salted_hmac("tailtuner.fingerprint", "", algorithm="sha256").hexdigest()


def adopt_key() -> None:
    KeyFingerprint.objects.update_or_create(pk=1, defaults={"value": own_fingerprint()})


def key_source() -> str:
    return "TAILTUNER_SECRET_KEY" if os.environ.get("TAILTUNER_SECRET_KEY") else str(settings.HOME / "secret-key")


def key_problem() -> str | None:
    """The first key to be used with a database becomes its key."""
    stored, _ = KeyFingerprint.objects.get_or_create(pk=1, defaults={"value": own_fingerprint()})
    if stored.value == own_fingerprint():
        return None
    return (
        f"The secret key in {key_source()} is not the one that this database is used with, so stored credentials and "
        "sessions would not work. Set TAILTUNER_SECRET_KEY to the same key everywhere; a generated one is in the file "
        "secret-key of the home that used the database first. If that key is lost or retired, run: tailtuner adopt-key"
    )
