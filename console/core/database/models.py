from django.db import models


class KeyFingerprint(models.Model):
    """The one row that tells which secret key the processes on this database share."""

    value = models.CharField(max_length=64)

    def __str__(self) -> str:
        return self.value
