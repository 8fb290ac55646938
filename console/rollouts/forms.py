from typing import Any

from django import forms

from benchmarks.engines.base import split_assignment
from benchmarks.errors import BadInput, blaming
from benchmarks.units import format_span
from benchmarks.workloads.data import Trace
from benchmarks.workloads.peak import at_its_busiest, plays_longer_than
from benchmarks.workloads.spec import Load, Workload
from console.accounts.roles import current_actor
from console.choices.models import Choice
from console.core.forms import DurationField
from console.core.start_forms import StartForm
from console.jobs.models import State
from console.rollouts import proposals
from console.rollouts.models import Proposal, Watch
from console.rollouts.requests import RolloutRequest
from console.rollouts.services import DEFAULT_WATCH_S
from console.runs.forms import LOAD_KINDS, AnyLoadForm, LoadJobForm
from console.runs.prefills import like_slo
from console.slos.forms import SloField
from console.studies.models import Study
from console.targets.models import Target
from console.targets.selectors import CHANGEABLE
from console.workloads.forms import WorkloadField
from console.workloads.services import with_data

_CHANGEABLE = Target.objects.filter(CHANGEABLE)
_NEEDS = "A rollout needs one that tailtuner launches, or whose knobs it may change live."
_REAL_TRAFFIC = "Real traffic, through the server's own metrics. No load is added."
_WATCH_KINDS = [(Watch.TRAFFIC.value, _REAL_TRAFFIC), *LOAD_KINDS]


class ChangeForm(AnyLoadForm):
    request_class, needs = RolloutRequest, _NEEDS
    omits = (*(set(AnyLoadForm.omits) - {"knobs", "launch"}), "real_traffic", "study", "choice")
    sections = (
        ("", ["target", "changes", "launch", "image", "slo"]),
        ("Watch under", ["mode", "workload", *AnyLoadForm.load_fields]),
    )
    shown_when = {
        **AnyLoadForm.shown_when,
        "mode=closed|open": [],
        "mode=closed|open|traffic": ["duration_s", "warmup_s"],
        "mode=closed|open|trace": ["workload", "requests", "processes", *LoadJobForm.advanced],
    }
    field_names = {"knobs": "changes"}
    field_aliases = {"command": "launch", "docker": "image"}
    field_changes = {
        "duration_s": {"initial": "2m"},
        "trace_to_s": {"help_text": f"Blank plays its busiest {format_span(DEFAULT_WATCH_S)}."},
    }

    target = forms.ModelChoiceField(_CHANGEABLE, empty_label=None)
    workload = WorkloadField(required=False)
    slo = SloField()
    mode = forms.ChoiceField(label="Kind", widget=forms.RadioSelect, initial="open", choices=_WATCH_KINDS)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """It opens on the SLO that its target is watched by, since the newest may be another service's."""
        given = kwargs.get("initial") or {}
        targets = _CHANGEABLE.select_related("monitor")
        if "target" in given:
            targets = targets.filter(pk=number) if (number := str(given["target"])).isdecimal() else targets.none()
        monitor = getattr(targets.first(), "monitor", None)
        super().__init__(*args, **kwargs | {"initial": (like_slo(monitor.slo) if monitor else {}) | given})
        if not current_actor().is_admin:
            del self.fields["launch"], self.fields["image"]

    def option_values(self) -> dict[str, Any]:
        data = self.cleaned_data
        if not (data["workload"] or data["mode"] == Watch.TRAFFIC):
            raise BadInput("Synthetic load needs a workload. Choose one, or watch real traffic.", field="workload")
        if data["mode"] == Watch.TRAFFIC and data["duration_s"] == 0:
            raise BadInput("Real traffic is watched for a time. Give a duration, such as 10m.", field="duration_s")
        with blaming("knobs"):
            words = data["changes"].replace(",", " ").split()
            knobs = dict(split_assignment(each, example="max_num_seqs=64") for each in words)
        return super().option_values() | {"knobs": knobs, "real_traffic": data["mode"] == Watch.TRAFFIC}

    def submit(self, created_by: str) -> Proposal:
        values = proposals.resolve_rollout(RolloutRequest.of(self.option_values()))
        values["load"] = _short_enough(values["load"], values["workload"])
        return proposals.propose(**values, created_by=created_by)


def _short_enough(load: Load, workload: Workload) -> Load:
    """A week's trace would hold its target for weeks, since a rollout plays it before and after."""
    trace = with_data(workload).data
    if isinstance(trace, Trace) and plays_longer_than(load, trace, DEFAULT_WATCH_S):
        return at_its_busiest(load, trace, DEFAULT_WATCH_S)
    return load


class _GuardForm(StartForm):
    needs = _NEEDS

    target = forms.ModelChoiceField(
        _CHANGEABLE, empty_label=None, help_text="Production, if it was its staging copy that was measured."
    )
    watch = forms.ChoiceField(
        label="Watch under",
        widget=forms.RadioSelect,
        initial=Watch.PROBE.value,
        choices=[
            (Watch.PROBE.value, "The winner's proved load, on top of any real traffic. It is near the server's limit."),
            (Watch.TRAFFIC.value, _REAL_TRAFFIC),
        ],
    )
    duration_s = DurationField(
        label="Watch for", required=False, help_text="Blank: as long as the winner's trial, or 10m of real traffic."
    )


class WinnerForm(_GuardForm):
    sections = (("", ["study", "target", "duration_s", "watch", "admits"]),)

    study = forms.ModelChoiceField(Study.objects.filter(best__isnull=False).only("plan_snapshot"), empty_label=None)
    admits = forms.BooleanField(
        label="Also its admission limit, if it advises one. That turns callers away.", required=False
    )

    def submit(self, created_by: str) -> Proposal:
        study = Study.objects.get(pk=self.cleaned_data["study"].pk)
        how = self.given("target", "watch", "duration_s", "admits")
        return proposals.propose_winner(study, **how, created_by=created_by)


class ChoicesWinnerForm(_GuardForm):
    sections = (("", ["choice", "target", "duration_s", "watch"]),)

    choice = forms.ModelChoiceField(Choice.objects.filter(state=State.COMPLETED).defer("result"), empty_label=None)

    def submit(self, created_by: str) -> Proposal:
        return proposals.propose_choice(**self.given(*self.fields), created_by=created_by)
