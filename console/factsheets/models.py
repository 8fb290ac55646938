import hashlib
import secrets
from typing import Any

from django.db import models
from django.urls import reverse
from django.utils import timezone

from console.audit.tracking import Audited
from console.core.database import fields
from console.factsheets.document import Factsheet, read_factsheet


class Version(Audited):
    """A published factsheet. It refers to no other row, so no edit or deletion can change it."""

    audit_ignores = ("document", "shared_document", "series", "published_by", "published_at")
    audit_kind = "factsheet"
    audit_verbs = {"created": "published"}

    series = fields.CharField(max_length=600)  # Versions are numbered within a target.
    number = models.PositiveBigIntegerField()
    title = fields.CharField(max_length=600)
    about = fields.CharField(max_length=100)
    verdict = fields.CharField(max_length=16, blank=True)
    simulated = models.BooleanField()
    document = models.TextField()  # The JSON export, byte for byte.
    shared_document = models.TextField()
    published_by = fields.CharField(max_length=150)
    published_at = models.DateTimeField(default=timezone.now)

    class Meta:
        ordering = ["-pk"]
        constraints = [models.UniqueConstraint(fields=["series", "number"], name="one_version_per_number")]

    def __str__(self) -> str:
        return f"{self.title}, version {self.number}"

    def save(self, **options: Any) -> None:
        if not self._state.adding:
            raise TypeError("A published factsheet never changes.")
        super().save(**options)

    def get_absolute_url(self) -> str:
        return reverse("factsheet", args=[self.pk])

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.document.encode()).hexdigest()

    def sheet(self, *, shared: bool = False) -> Factsheet:
        return read_factsheet(self.shared_document if shared else self.document)


class FormerSecret(models.Model):
    """Enough to recognise a key that a target once had, and not to recover it."""

    digest = fields.CharField(max_length=64, unique=True)
    length = models.PositiveBigIntegerField()


def new_token() -> str:
    return secrets.token_urlsafe(24)


class Link(Audited):
    """Whoever has its token can read the version, redacted, until it is revoked."""

    audit_ignores = ("version", "token", "created_by", "created_at")
    audit_kind = "factsheet link"
    audit_verbs = {"created": "shared", "changed": "revoked"}

    version = models.ForeignKey(Version, on_delete=models.CASCADE, related_name="links")
    token = fields.CharField(max_length=64, unique=True, default=new_token)
    created_by = fields.CharField(max_length=150)
    created_at = models.DateTimeField(default=timezone.now)
    revoked_at = models.DateTimeField(null=True, blank=True)

    class Meta:
        ordering = ["pk"]

    def __str__(self) -> str:
        return f"Link {self.pk} to {self.version}"

    def get_absolute_url(self) -> str:
        return reverse("shared-factsheet", args=[self.token])
