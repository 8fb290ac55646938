from django.db import models

from console.core.database import fields


class Numbered(models.Model):
    """A row that people know by its number, such as Alert 3. The newest comes first."""

    class Meta:
        abstract = True
        ordering = ["-pk"]

    def __str__(self) -> str:
        return f"{type(self).__name__} {self.pk}"


class KeyFingerprint(models.Model):
    """The one row that tells which secret key the processes on this database share."""

    value = fields.CharField(max_length=64)

    def __str__(self) -> str:
        return self.value
