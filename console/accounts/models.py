from django.db import models
from django.utils import timezone

from console.core.database import fields


class LoginAttempt(models.Model):
    """A password that was wrong, or is being checked."""

    name_digest = fields.CharField(max_length=64)  # People type their password into the name's field.
    address = fields.CharField(max_length=45)
    at = models.DateTimeField(default=timezone.now, db_index=True)
