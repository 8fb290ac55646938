"""Each job's own form, with when to run them and what to do with the result."""

from typing import Any, ClassVar

from django import forms

from console.choices.forms import ChoiceForm
from console.core.flags import Named
from console.core.forms import DurationField
from console.core.start_forms import StartForm
from console.rollouts.models import WATCH_WORDS
from console.runs.forms import BenchmarkForm, LoadJobForm
from console.runs.prefills import Values, like_job, like_load
from console.schedules.job import ScheduledJob
from console.schedules.models import Notify, Schedule, Winner
from console.schedules.services import Policy, save_schedule
from console.schedules.timing import zone_names
from console.studies.forms import StudyForm
from console.targets.forms import settings_as_typed
from console.targets.models import Target
from console.targets.selectors import CHANGEABLE

_TIMING = ["name", "cron", "time_zone", "window"]
_WHEN = ("", [*_TIMING, "schedules/_next_times.html"])
_ROLLOUT = ["rollout_target", "watch", "watch_s"]
_RESULT = ("With each result", ["notify", "publishes", "winner", *_ROLLOUT])
_IF_ROLLED_OUT = {"winner=propose|apply": _ROLLOUT}


class ScheduleForm(StartForm):
    """By itself, it edits a schedule and leaves its job alone."""

    sections: ClassVar[Any] = (_WHEN, _RESULT)
    shown_when = _IF_ROLLED_OUT
    job_kind = ""

    name = forms.CharField(max_length=100)
    cron = forms.CharField(max_length=200, initial="0 3 * * *", help_text="Minute, hour, day, month and weekday.")
    time_zone = forms.ChoiceField(choices=lambda: [(name, name) for name in zone_names()], initial="UTC")
    window = forms.CharField(
        label="Maintenance window",
        max_length=100,
        required=False,
        help_text="It starts and ends inside it: 02:00-05:00, sat,sun 22:00-06:00, or 2h from each time.",
    )
    notify = forms.ChoiceField(label="Tell the team", choices=Notify, initial=Notify.CHANGES)
    publishes = forms.BooleanField(label="Publish a factsheet", required=False)
    winner = forms.ChoiceField(label="The winner", choices=Winner, initial=Winner.KEEP, widget=forms.RadioSelect)
    rollout_target = forms.ModelChoiceField(
        Target.objects.filter(CHANGEABLE),
        label="Roll it out to",
        required=False,
        empty_label="The target that is tuned",
    )
    watch = forms.ChoiceField(
        label="Watch it under",
        choices=WATCH_WORDS,
        required=False,
    )
    watch_s = DurationField(label="Watch it for", required=False, help_text="Blank: as its trial, or 10m of traffic.")

    def __init__(self, *args: Any, schedule: Schedule | None = None, **kwargs: Any) -> None:
        self._schedule, self._opens_on_its_job = schedule, False
        if schedule and isinstance(self, LoadJobForm):
            self._opens_on_its_job = schedule.job.kind == self.job_kind and not kwargs["initial"]
            kwargs["initial"] = self._like(schedule) | kwargs["initial"]
        super().__init__(*args, **kwargs)
        if schedule:
            self.is_edit = self.fields["name"].disabled = True
            self.initial.update({name: getattr(schedule, name) for name in [*_TIMING, *_RESULT[1]]})
            self.initial["watch_s"] = schedule.watch_s and f"{schedule.watch_s:g}s"
            if schedule.rollout_target == schedule.target:
                self.initial["rollout_target"] = None
        keeps_benchmark = not isinstance(self, LoadJobForm) and schedule and not schedule.job.budget_s
        if isinstance(self, BenchmarkForm) or keeps_benchmark:
            for name in ("winner", *_ROLLOUT):
                del self.fields[name]

    def named_by_flag(self) -> dict[str, Named]:
        return super().named_by_flag() | {"--to": Named("Roll it out to")}

    def _like(self, schedule: Schedule) -> Values:
        """Its present job. A form for another kind of job takes only the target, the traffic and the SLO."""
        job, own = schedule.job, dict(schedule.job.target_fields)
        values = like_job(schedule.target, own.pop("url", ""), job.workload, job.slo)
        values["may_restart"] = own.pop("may_restart", False)
        if isinstance(self, BenchmarkForm) and not job.budget_s:
            values |= like_load(job.load) | {"settings": settings_as_typed(own.pop("knobs", {}))}
        elif isinstance(self, StudyForm) and job.request:
            values |= self.like(job.request, job.load, job.workload, schedule.target_to_load().spec)
        elif isinstance(self, ChoiceForm) and job.terms:
            values |= self.like(job.terms, job.load)
        self.notice = "A changed job starts a new baseline. " * bool(schedule.baseline_id)
        if names := ", ".join(name.replace("_", " ") for name in own if own[name] and name != "stated_ranks"):
            unless = "you choose another target" if schedule.target else "you change the job"
            self.notice += f"Its job has server settings of its own ({names}). They stay unless {unless}."
        return values

    def _keeps_job(self) -> bool:
        """Read back from the form, even an untouched job could differ, and that would end its baseline."""
        edited = self.edited() - {*_TIMING, *_RESULT[1]}
        return self._opens_on_its_job and not edited and not any(form.edited() for form in self._new_forms())

    def full_clean(self) -> None:
        super().full_clean()
        if self.is_bound and self._keeps_job():  # A server that only the job launches leaves the URL blank.
            self.errors.pop("target", None)

    def start(self, created_by: str) -> Any:
        return self._save({}) if self._keeps_job() else super().start(created_by)

    def _with_own_settings(self, chosen: Target) -> Target:
        """Those of the present job that this form has no field for."""
        if not self._schedule or chosen != self._schedule.target:
            return chosen
        target = self._schedule.target_to_load()
        target.may_restart = chosen.may_restart
        if "settings" in self.fields:
            target.knobs = chosen.knobs
        return target

    def submit(self, created_by: str) -> Any:
        """It gives the schedule, where a job's own form gives a job."""
        if not isinstance(self, LoadJobForm):
            return self._save({})
        self.cleaned_data["target"] = self._with_own_settings(self.cleaned_data["target"])
        return self._save(self.job_values())

    def _save(self, values: dict[str, Any]) -> Schedule:
        data = self.cleaned_data
        rollout = self.given("winner", *_ROLLOUT) if data.get("winner", Winner.KEEP) != Winner.KEEP else {}
        policy = Policy(notify=data["notify"], publishes=data["publishes"], **rollout)
        when, job = {name: data[name] for name in _TIMING}, ScheduledJob.of(**values) if values else None
        return save_schedule(**when, policy=policy, job=job, target=values.get("target"), replace=self.is_edit)


class ScheduledBenchmarkForm(ScheduleForm, BenchmarkForm):
    job_kind = "bench"
    sections: ClassVar[Any] = (_WHEN, _RESULT, ("Benchmark", BenchmarkForm.sections[0][1]), *BenchmarkForm.sections[1:])
    shown_when = BenchmarkForm.shown_when


class ScheduledStudyForm(ScheduleForm, StudyForm):
    job_kind = "tune"
    sections: ClassVar[Any] = (_WHEN, _RESULT, ("Study", StudyForm.sections[0][1]), *StudyForm.sections[1:])
    shown_when = StudyForm.shown_when | _IF_ROLLED_OUT


class ScheduledChoiceForm(ScheduleForm, ChoiceForm):
    job_kind = "choose"
    sections: ClassVar[Any] = (_WHEN, _RESULT, ("Choice", ChoiceForm.sections[0][1]), *ChoiceForm.sections[1:])
