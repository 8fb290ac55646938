from typing import Any

from django.db import models

from console.core.database import fields
from console.core.database.models import snapshot
from console.jobs.models import Event, State
from console.runs.models import LoadJob, Run
from tuner.plan import StudyPlan
from tuner.searches import SWEEP

_LASTING_POINTS = 1000


class StudyQuerySet(models.QuerySet["Study"]):
    def for_listing(self) -> "StudyQuerySet":
        return self.select_related("baseline", "best").defer(
            "answers", "baseline__charts", "best__charts", "baseline__conditions", "best__conditions"
        )


class Study(LoadJob):
    kind = "study"
    can_resume = can_pause = True

    plan_snapshot = fields.JSONField()
    baseline = models.ForeignKey(Run, null=True, blank=True, on_delete=models.SET_NULL, related_name="+")
    best = models.ForeignKey(Run, null=True, blank=True, on_delete=models.SET_NULL, related_name="+")
    verdict = fields.CharField(max_length=16, blank=True)
    findings = fields.JSONField(null=True, blank=True)  # From tuner.findings.
    ending = models.TextField(blank=True)  # Why the search proposed nothing more.
    # Of the stored target when it began. Its snapshot cannot show an edit, since flags may have overridden the target.
    target_digests = fields.JSONField(null=True, blank=True)
    answers = fields.JSONField(null=True, blank=True)  # The reference's, from benchmarks.quality.answers.
    quality = fields.JSONField(null=True, blank=True)  # Of a choice's candidate: the verdict on its own settings.
    load_to_beat = models.FloatField(default=0)  # Likewise: with less capacity, it costs more than a rival.

    objects = StudyQuerySet.as_manager()
    plan = snapshot("plan_snapshot", StudyPlan)

    class Meta(LoadJob.Meta):
        verbose_name_plural = "studies"

    def __str__(self) -> str:
        return f"Sweep {self.pk}" if self.is_sweep else super().__str__()

    @property
    def is_sweep(self) -> bool:
        return bool(self.plan_snapshot["strategy"] == SWEEP)

    @property
    def knob_names(self) -> list[str]:
        return list(dict.fromkeys([*self.plan.start, *(dimension.name for dimension in self.plan.space)]))

    @property
    def output_changing(self) -> set[str]:
        return {knob.name for knob in self.spec.engine.knobs if knob.changes_output}

    @property
    def quality_verdict(self) -> str | None:
        return self.quality["verdict"] if self.quality else None

    @property
    def winners_quality(self) -> dict[str, Any] | None:
        return self.best.quality if self.best else self.quality

    @property
    def ran_out_of_time(self) -> bool:
        return self.state == State.COMPLETED and bool((self.findings or {}).get("ran_out_of_time"))

    @property
    def is_proved_lower(self) -> bool:
        """Its verdict is that of its best load, so it is inconclusive though there is a load to plan on."""
        findings = self.findings or {}
        return self.state == State.COMPLETED and findings.get("proved") not in (None, findings.get("best"))

    def trial_named(self, finding: str) -> Run | None:
        number = (self.findings or {}).get(finding)
        return self.trials.filter(number=number).for_listing().first() if number else None

    def failed_trials(self) -> models.QuerySet[Run]:
        """Those whose failure was put down to their setting or load."""
        return self.trials.filter(state=State.FAILED, counts=True).order_by("number").for_listing()

    def lasting_events(self, events: models.QuerySet[Event], count: int) -> models.QuerySet[Event]:
        """Its chart is drawn from them."""
        stride = 2 ** (count // _LASTING_POINTS).bit_length()  # A power of two, so that thinning twice does no harm.
        spaced = events.alias(skipped=models.F("sequence") % stride)
        return spaced.filter(models.Q(kind__in=("trial", "standing")) | models.Q(kind="tick", skipped=0))

    def parts(self) -> models.QuerySet[Run]:
        return self.trials.for_listing()
