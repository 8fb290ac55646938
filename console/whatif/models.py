from typing import TYPE_CHECKING

import msgspec
from django.db import models

from console.core.database import fields
from console.runs.models import LoadJob, Run

if TYPE_CHECKING:  # Every command loads the models, and few need the simulator that this brings in.
    from console.whatif.question import Basis, Question


class WhatIfQuerySet(models.QuerySet["WhatIf"]):
    def for_listing(self) -> "WhatIfQuerySet":
        return self.select_related("run").defer("fit_file", "twin", "run__charts", "run__conditions")


class WhatIf(LoadJob):
    """One question to the simulator. Its answer is a run, a capacity plan with a run, or an experiment's findings."""

    kind = "whatif"
    takes_lease = False

    title = fields.CharField(max_length=300)
    question_snapshot = fields.JSONField()
    basis_snapshot = fields.JSONField(null=True, blank=True)  # An experiment may bring its own engine.
    knobs = fields.JSONField(default=dict, blank=True)  # Those that the question changes.
    fit_file = models.BinaryField(blank=True)  # Kept only until the twin is fitted.
    twin = fields.JSONField(null=True, blank=True)
    run = models.OneToOneField(Run, null=True, blank=True, on_delete=models.SET_NULL, related_name="what_if")
    plan = fields.JSONField(null=True, blank=True)  # A CapacityPlan.
    findings = fields.JSONField(null=True, blank=True)  # From tuner.experiments.

    objects = WhatIfQuerySet.as_manager()

    def __str__(self) -> str:
        return f"What-if {self.pk}"

    @property
    def question(self) -> "Question":
        from console.whatif.question import Question

        return msgspec.convert(self.question_snapshot, Question)

    @property
    def basis(self) -> "Basis | None":
        from console.whatif.question import Basis

        return msgspec.convert(self.basis_snapshot, Basis | None)
