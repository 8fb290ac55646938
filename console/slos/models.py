from collections.abc import Sequence

from django.db import models
from django.urls import reverse

from benchmarks.errors import BadInput, blaming
from benchmarks.slo import Slo, parse_slo
from console.audit.tracking import Named


class StoredSlo(Named):
    objectives = models.TextField()  # One spec a line.

    class Meta(Named.Meta):
        verbose_name = "SLO"

    def get_absolute_url(self) -> str:
        return reverse("slos")

    @property
    def slo(self) -> Slo:
        return parse_slo([self.objectives])


def stored_slo_alone(specs: Sequence[str] | None) -> StoredSlo | None:
    """The stored SLO that they name, if they hold nothing else."""
    return StoredSlo.objects.filter(name=specs[0]).first() if specs and len(specs) == 1 else None


@blaming("slo")
def slo_named(specs: Sequence[str]) -> Slo:
    """Each is an objective, or the name of a stored SLO."""
    if not all(map(str.strip, specs)):  # An unset variable in a pipeline must not switch the gate off.
        raise BadInput("--slo is empty. Give an objective such as e2e:p99<=2s, or leave the flag out.")
    stored = dict(StoredSlo.objects.filter(name__in=specs).values_list("name", "objectives"))
    return parse_slo(stored.get(spec, spec) for spec in specs)
