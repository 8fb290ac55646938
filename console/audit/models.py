from django.db import models
from django.utils import timezone

from console.core.database import fields


class Entry(models.Model):
    """It refers to no other row, so it outlasts its user and its subject."""

    at = models.DateTimeField(default=timezone.now, db_index=True)
    actor = fields.CharField(max_length=200, db_index=True)
    via = fields.CharField(max_length=100)
    address = fields.CharField(max_length=45, blank=True)
    action = fields.CharField(max_length=40, db_index=True)
    kind = fields.CharField(max_length=60, db_index=True)
    subject_id = fields.CharField(max_length=40, blank=True)
    subject = fields.CharField(max_length=300)
    changes = fields.JSONField(default=dict)  # From a field's name to [before, after].
    format = models.PositiveBigIntegerField(default=1)

    class Meta:
        ordering = ["-pk"]
        verbose_name_plural = "entries"
