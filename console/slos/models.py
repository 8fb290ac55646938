from django.db import models
from django.urls import reverse

from benchmarks.slo import Slo, parse_slo
from console.audit.tracking import Audited
from console.core.database import fields


class StoredSlo(Audited):
    name = fields.CharField(max_length=100, unique=True)
    objectives = models.TextField()  # One spec a line.

    class Meta:
        ordering = ["name"]
        verbose_name = "SLO"

    def __str__(self) -> str:
        return self.name

    def get_absolute_url(self) -> str:
        return reverse("slos")

    @property
    def slo(self) -> Slo:
        return parse_slo([self.objectives])
