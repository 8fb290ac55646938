from django.db import models

from console.core.database import fields


class KeyFingerprint(models.Model):
    """The one row that tells which secret key the processes on this database share."""

    value = fields.CharField(max_length=64)

    def __str__(self) -> str:
        return self.value
