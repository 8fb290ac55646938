"""Version 1 stored a meter's URL whole, though its query can hold a token. That moves in with the credentials.

It covers targets and jobs too, since no lower app may import what a schedule's fingerprint needs.
"""

from typing import Any

import msgspec
from django.db import migrations

from benchmarks.urls import shown_url
from console.core.secrets import Secrets


def _sealed_with(sealed: str, url: str) -> str:
    """Credentials under a key that was given up must be entered again, and the query with them."""
    secrets = Secrets.unseal_or_empty(sealed)
    return sealed if sealed and secrets == Secrets() else secrets.with_urls(url).seal()


def _encrypt(apps: Any, schema_editor: Any) -> None:
    if schema_editor.connection.vendor == "sqlite":
        schema_editor.execute("PRAGMA secure_delete=ON")  # Or the old text stays in the file's free space.
    for target in apps.get_model("targets", "Target").objects.all():
        if shown_url(url := target.power_url) != url:
            target.power_url, target.sealed_secrets = shown_url(url), _sealed_with(target.sealed_secrets, url)
            target.save()
    for model in apps.get_models():
        if hasattr(model, "target_snapshot"):
            _encrypt_jobs(model)
    for schedule in apps.get_model("schedules", "Schedule").objects.all():
        _encrypt_schedule(schedule)


def _encrypt_jobs(model: Any) -> None:
    for job in list(model.objects.values("pk", "state", "target_snapshot", "sealed_secrets")):
        snapshot, sealed = job["target_snapshot"], job["sealed_secrets"]
        if shown_url(url := snapshot.get("power_url", "")) != url:
            can_resume = model._meta.model_name == "study" and job["state"] != "completed"
            may_run = can_resume or job["state"] in ("queued", "running", "paused")
            model.objects.filter(pk=job["pk"]).update(
                target_snapshot=snapshot | {"power_url": shown_url(url)},
                sealed_secrets=_sealed_with(sealed, url) if may_run else sealed,
            )


def _encrypt_schedule(schedule: Any) -> None:
    own = schedule.job_snapshot.get("target_fields", {})
    if shown_url(url := own.get("power_url", "")) != url:
        from console.schedules.job import ScheduledJob  # It brings SciPy in.

        before = msgspec.convert(schedule.job_snapshot, ScheduledJob).fingerprint
        own["power_url"], schedule.sealed_secrets = shown_url(url), _sealed_with(schedule.sealed_secrets, url)
        schedule.save()
        after = msgspec.convert(schedule.job_snapshot, ScheduledJob).fingerprint
        schedule.turns.filter(fingerprint=before).update(fingerprint=after)  # It is still the same job.


class Migration(migrations.Migration):
    dependencies = [
        ("targets", "0003_unwatched_standing"),
        *((app, "0001_squashed") for app in ("gateways", "rollouts", "schedules", "studies", "whatif")),
        ("runs", "0002_squashed_study"),
    ]

    operations = [migrations.RunPython(_encrypt, migrations.RunPython.noop, elidable=True)]
