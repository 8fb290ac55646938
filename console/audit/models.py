from django.db import models
from django.utils import timezone


class Entry(models.Model):
    """It refers to no other row, so it outlasts its user and its subject."""

    at = models.DateTimeField(default=timezone.now, db_index=True)
    actor = models.CharField(max_length=200, db_index=True)
    via = models.CharField(max_length=100)
    address = models.CharField(max_length=45, blank=True)
    action = models.CharField(max_length=40, db_index=True)
    kind = models.CharField(max_length=60, db_index=True)
    subject_id = models.CharField(max_length=40, blank=True)
    subject = models.CharField(max_length=300)
    changes = models.JSONField(default=dict)  # From a field's name to [before, after].
    format = models.PositiveSmallIntegerField(default=1)

    class Meta:
        ordering = ["-pk"]
        verbose_name_plural = "entries"

    def __str__(self) -> str:
        return f"{self.actor} {self.action} {self.kind} {self.subject}"
