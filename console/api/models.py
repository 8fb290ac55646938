from django.conf import settings
from django.db import models
from django.utils import timezone

from console.core.database import fields


class KeyedCall(models.Model):
    """A call that came with an idempotency key."""

    user = models.ForeignKey(settings.AUTH_USER_MODEL, on_delete=models.CASCADE, related_name="+")
    key = fields.CharField(max_length=200)
    fingerprint = fields.CharField(max_length=64)
    job = fields.CharField(max_length=40, blank=True)  # The stream of the job that it started.
    # For one that starts no job, once it is done. It is only sent again, never read, so the API's version is its own.
    answer = fields.JSONField(null=True, blank=True)
    created_at = models.DateTimeField(default=timezone.now, db_index=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["user", "key"], name="one_call_per_key")]
