"""Notices a process whose secret key is not the one that its database has been used with."""

import os
from collections.abc import Iterator

from django.apps import apps
from django.conf import settings
from django.db import connection
from django.db.models import Model
from django.utils.crypto import salted_hmac

from console.core.database.models import KeyFingerprint
from console.core.secrets import Secrets


def own_fingerprint() -> str:
    return salted_hmac("tailtuner.fingerprint", "", algorithm="sha256").hexdigest()


def adopt_key() -> None:
    KeyFingerprint.objects.update_or_create(pk=1, defaults={"value": own_fingerprint()})


def key_source() -> str:
    return "TAILTUNER_SECRET_KEY" if os.environ.get("TAILTUNER_SECRET_KEY") else str(settings.HOME / "secret-key")


def key_problem(*, may_write: bool = True) -> str | None:
    """The first key to be used with a database becomes its key."""
    stored = KeyFingerprint.objects.filter(pk=1).first()
    # Version 1 took no fingerprint on SQLite, so there only its credentials, if it has any, can tell.
    if not stored and {opens for *_, opens in stored_credentials()} != {False}:
        if not may_write:
            return None
        stored, _ = KeyFingerprint.objects.get_or_create(pk=1, defaults={"value": own_fingerprint()})
    if stored and stored.value == own_fingerprint():
        return None
    return (
        f"The secret key in {key_source()} is not the one that this database is used with, so stored credentials and "
        "sessions would not work. Set TAILTUNER_SECRET_KEY to the same key everywhere, or put back the file secret-key "
        "of the home that used the database first. If that key is lost or retired, run: tailtuner adopt-key"
    )


def stored_credentials() -> Iterator[tuple[type[Model], int, bool]]:
    """Each row that has some, and whether our key opens them."""
    for model in apps.get_models():
        for name in (field.name for field in model._meta.fields if field.name.startswith("sealed_")):
            rows = model._base_manager.exclude(**{name: ""}).values_list("pk", name)
            for pk, sealed in rows if name in _columns_of(model._meta.db_table) else ():
                yield model, pk, Secrets.unseal_or_empty(sealed) != Secrets()


def _columns_of(table: str) -> list[str]:
    """Before an upgrade, a model's table or its column may not be there yet."""
    if table not in connection.introspection.table_names():
        return []
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT * FROM {connection.ops.quote_name(table)} LIMIT 0")  # Introspection parses SQL, slowly.
        return [column[0] for column in cursor.description]
