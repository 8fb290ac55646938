from datetime import datetime

from django.db import models
from django.urls import reverse
from django.utils import timezone

from benchmarks.errors import BadInput
from console.audit.tracking import Audited, Named
from console.core.database import fields
from console.core.database.models import Numbered
from console.core.secrets import Secrets
from console.targets.models import Target

KINDS = (
    *("burn_rate", "latency", "stalled", "composite", "drift", "no_data", "probe"),
    *("target_down", "rollout_paused", "rollout_rolled_back", "rollout_promoted", "proposal_waiting"),
    *("regression", "scheduled_slo_missed", "schedule_failed", "scheduled_result"),
)


class Severity(models.TextChoices):
    """From the most urgent to the least."""

    PAGE = "page", "page"
    TICKET = "ticket", "ticket"
    INFO = "info", "info"


def is_at_least(severity: str, floor: str) -> bool:
    return Severity.values.index(severity) <= Severity.values.index(floor)


class Alert(Numbered):
    """One spell of a condition. If the condition comes back, that is another row with the same key."""

    key = fields.CharField(max_length=300, db_index=True)
    target = models.ForeignKey(Target, null=True, blank=True, on_delete=models.SET_NULL, related_name="alerts")
    target_name = fields.CharField(max_length=100, blank=True)  # As it was: Alertmanager knows an alert by its labels.
    kind = fields.CharField(max_length=60)
    severity = fields.CharField(max_length=16, choices=Severity)
    title = models.TextField()
    detail = models.TextField(blank=True)
    link = fields.CharField(max_length=500, blank=True)  # A path in the console.
    is_notice = models.BooleanField(default=False)  # News, such as a promotion: it is over as soon as it is told.
    fired_at = models.DateTimeField(default=timezone.now)
    resolved_at = models.DateTimeField(null=True, blank=True, db_index=True)

    class Meta(Numbered.Meta):
        constraints = [
            models.UniqueConstraint(fields=["key"], condition=models.Q(resolved_at=None), name="one_firing_per_key"),
            models.UniqueConstraint(fields=["key"], condition=models.Q(is_notice=True), name="one_notice_per_key"),
        ]

    def get_absolute_url(self) -> str:
        return reverse("alert", args=[self.pk])

    @property
    def is_firing(self) -> bool:
        return self.resolved_at is None


class Format(models.TextChoices):
    SLACK = "slack", "Slack"
    WEBHOOK = "webhook", "Webhook, as Alertmanager sends"
    ALERTMANAGER = "alertmanager", "Alertmanager"
    EMAIL = "email", "Email"


class Receiver(Named):
    """Where alerts go."""

    audit_ignores = ("refreshed_at",)

    format = fields.CharField(max_length=16, choices=Format)
    sealed_url = models.TextField(blank=True)  # Of the webhook or the mail server. It holds their credentials.
    shown_address = models.TextField()  # The URL's host alone, or the email addresses.
    sender = fields.CharField(max_length=254, blank=True)  # Of email.
    least_severity = fields.CharField(max_length=16, choices=Severity, default=Severity.INFO)
    target_names = fields.JSONField(default=list, blank=True)  # Empty: every target. A deleted one's name stays.
    is_enabled = models.BooleanField(default=True)
    refreshed_at = models.DateTimeField(null=True, blank=True)  # When an Alertmanager last heard what still fires.

    def get_absolute_url(self) -> str:
        return reverse("receivers")

    @property
    def url(self) -> str:
        try:
            return Secrets.unseal(self.sealed_url).api_key
        except BadInput:
            raise BadInput(
                f"The URL of {self} was stored under another secret key. Edit it, and enter the URL again.", field="url"
            ) from None

    def wants(self, alert: Alert) -> bool:
        is_its_target = not self.target_names or (alert.target and alert.target.name in self.target_names)
        return bool(self.is_enabled and is_its_target and is_at_least(alert.severity, self.least_severity))


class Silence(Numbered, Audited):
    """Holds back the alerts that match every field that it gives."""

    target = models.ForeignKey(Target, null=True, blank=True, on_delete=models.CASCADE, related_name="silences")
    kind = fields.CharField(max_length=60, blank=True)
    key = fields.CharField(max_length=300, blank=True)
    reason = fields.CharField(max_length=300, blank=True)
    created_by = fields.CharField(max_length=150, blank=True)
    starts_at = models.DateTimeField(default=timezone.now)
    ends_at = models.DateTimeField()

    def get_absolute_url(self) -> str:
        return reverse("alerts")

    def covers(self, alert: Alert, now: datetime) -> bool:
        matches = self.target_id in (None, alert.target_id) and self.kind in ("", alert.kind)
        return matches and self.key in ("", alert.key) and self.starts_at <= now < self.ends_at


class News(models.TextChoices):
    FIRING = "firing", "firing"
    RESOLVED = "resolved", "resolved"


class Progress(models.TextChoices):
    WAITING = "waiting", "waiting"
    DELIVERED = "delivered", "delivered"
    FAILED = "failed", "failed"
    DROPPED = "dropped", "not sent"


class Delivery(Numbered):
    """One message to one receiver. It is stored with its alert, so no restart loses it."""

    alert = models.ForeignKey(Alert, on_delete=models.CASCADE, related_name="deliveries")
    receiver = models.ForeignKey(Receiver, on_delete=models.CASCADE, related_name="deliveries")
    news = fields.CharField(max_length=16, choices=News)
    progress = fields.CharField(max_length=16, choices=Progress, default=Progress.WAITING, db_index=True)
    attempts = models.PositiveBigIntegerField(default=0)
    note = models.TextField(blank=True)  # Why it has not arrived.
    created_at = models.DateTimeField(default=timezone.now)
    due_at = models.DateTimeField(default=timezone.now)
    first_tried_at = models.DateTimeField(null=True, blank=True)
    ended_at = models.DateTimeField(null=True, blank=True)

    class Meta:
        ordering = ["pk"]
        verbose_name_plural = "deliveries"
        constraints = [models.UniqueConstraint(fields=["alert", "receiver", "news"], name="one_delivery_of_each")]
