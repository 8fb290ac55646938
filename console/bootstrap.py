"""Readies Django for a command, creating and migrating the database on first use."""

import os
import pkgutil
from pathlib import Path

import django
from django.apps import apps
from django.conf import settings
from django.core.management import call_command
from django.db import OperationalError, connection
from django.db.migrations.recorder import MigrationRecorder

from benchmarks.errors import CannotMeasure
from console.home import locked


def use_settings() -> None:
    if not settings.configured:
        os.environ["DJANGO_SETTINGS_MODULE"] = "console.settings"  # Whatever another project left in the shell.


def ready(*, with_scheduler: bool = True) -> None:
    """Beat's app imports Celery and has twenty migrations, which a command that only measures need not wait for."""
    use_settings()
    if not with_scheduler:
        settings.INSTALLED_APPS = [app for app in settings.INSTALLED_APPS if app != "django_celery_beat"]
    django.setup()
    try:
        if _has_pending_migrations():
            with locked(settings.HOME):
                call_command("migrate", verbosity=0, interactive=False, skip_checks=True)
    except OperationalError as error:
        raise CannotMeasure(f"Cannot open the database: {error}. Check DATABASE_URL and TAILTUNER_HOME.") from None


def _has_pending_migrations() -> bool:
    """Compares names only: loading the migrations would delay every command."""
    on_disk = {
        (app.label, module.name)
        for app in apps.get_app_configs()
        for module in pkgutil.iter_modules([str(Path(app.path) / "migrations")])
    }
    return bool(on_disk - set(MigrationRecorder(connection).applied_migrations()))
