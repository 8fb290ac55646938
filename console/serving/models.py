from typing import TYPE_CHECKING, Any

from django.db import models
from django.dispatch import Signal
from django.urls import reverse
from django.utils import timezone

from console.jobs.models import Job
from console.targets.models import Target

if TYPE_CHECKING:
    from console.jobs.claims import Claim

restored = Signal()  # With `target`, which serves its settings in force again. Sent inside a transaction.


def protect_unless_deployment(collector: Any, field: Any, servers: Any, using: str) -> None:
    """A Deployment has its owners to end it."""
    are_deployments = all(each.target.spec.launcher.kubernetes for each in servers)
    (models.CASCADE if are_deployments else models.PROTECT)(collector, field, servers, using)


class Server(models.Model):
    """While this exists, its managed target is meant to be serving the settings in force."""

    target = models.OneToOneField(Target, on_delete=protect_unless_deployment, related_name="server")
    url = models.CharField(max_length=500, blank=True)  # Blank until it has first been ready.
    machine = models.CharField(max_length=255, blank=True)  # Where it or its tunnel runs; blank if all reach it.
    sealed_secrets = models.TextField(blank=True)  # What lets us in.
    since = models.DateTimeField(default=timezone.now)

    def __str__(self) -> str:
        return f"The server of {self.target}"


class Standing(models.TextChoices):
    GOOD = "good", "good"
    ON_TRIAL = "on_trial", "on trial"
    ROLLED_BACK = "rolled_back", "rolled back"


class Setting(models.Model):
    """Knobs that a target had, from `since` until the next row."""

    target = models.ForeignKey(Target, on_delete=models.CASCADE, related_name="history")
    knobs = models.JSONField()
    command = models.TextField()
    standing = models.CharField(max_length=16, choices=Standing, default=Standing.GOOD)
    why = models.CharField(max_length=200)
    link = models.CharField(max_length=100, blank=True)  # The page of the job that made the change.
    since = models.DateTimeField(default=timezone.now)

    class Meta:
        ordering = ["-pk"]

    def __str__(self) -> str:
        return f"Setting {self.pk}"


class Upkeep(Job):
    """Brings a target's server to its settings in force, or stops it."""

    kind = "upkeep"

    stops = models.BooleanField(default=False)

    def get_absolute_url(self) -> str:
        return reverse("serving", args=[self.target_id]) if self.target_id else reverse("targets")

    def perform(self, claim: "Claim") -> None:
        from console.serving.keeping import keep_up

        keep_up(self, claim)
