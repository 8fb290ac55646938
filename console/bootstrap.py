"""Readies Django for a command, creating and migrating the database on first use."""

import os
import pkgutil
import sys
from pathlib import Path

import django
from django.apps import apps
from django.conf import settings
from django.db import OperationalError, connection
from django.db.migrations.recorder import MigrationRecorder

from benchmarks.errors import BadInput, CannotMeasure


def use_settings() -> None:
    if not settings.configured:
        os.environ["DJANGO_SETTINGS_MODULE"] = "console.settings"  # Whatever another project left in the shell.


def ready(*, with_scheduler: bool = True, upgrade: bool = True) -> None:
    """Beat's app imports Celery and has twenty migrations, which a command that only measures need not wait for.

    Without `upgrade`, a database that an earlier release made is left as it is.
    """
    use_settings()
    if not with_scheduler:
        settings.INSTALLED_APPS = [app for app in settings.INSTALLED_APPS if app != "django_celery_beat"]
    django.setup()
    try:
        applied = set(MigrationRecorder(connection).applied_migrations())
        if not applied or (upgrade and _migrations_on_disk() - applied):
            from console.core.database import schema  # Most commands need none of what it imports.

            schema.upgrade()
    except OperationalError as error:
        raise CannotMeasure(f"Cannot open the database: {error}. Check DATABASE_URL and TAILTUNER_HOME.") from None


def check_key(*, refuse: bool) -> None:
    """A home generates a key of its own: when its first is lost, or when it joins others on a DATABASE_URL."""
    from console.core.database.keys import key_problem

    if problem := key_problem():
        if refuse:
            raise BadInput(problem)
        print(f"tailtuner: {problem}", file=sys.stderr)


def check_release() -> None:
    """A service that was left out of an upgrade would fail later, in the middle of someone's job."""
    from console.core.database import schema

    own_apps = {app.label for app in apps.get_app_configs() if app.name.startswith("console.")}
    if newer := schema.newer_migrations([key for key in schema.applied_migrations() if key[0] in own_apps]):
        raise BadInput(
            f"A newer release has migrated this database ({newer[0]}). Upgrade tailtuner here too, or go back with: "
            "tailtuner restore --replace FILE"
        )


def check_upgradable() -> None:
    """For Django's own `migrate`, which would go ahead on part of a database that was never released."""
    django.setup()
    from console.core.database import schema

    schema.check_upgradable()


def _migrations_on_disk() -> set[tuple[str, str]]:
    """Names only: loading the migrations would delay every command."""
    folders = {app.label: str(Path(app.path) / "migrations") for app in apps.get_app_configs()}
    return {(label, module.name) for label, folder in folders.items() for module in pkgutil.iter_modules([folder])}
