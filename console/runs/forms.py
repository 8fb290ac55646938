from typing import Any, ClassVar

from django import forms

from benchmarks.errors import BadInput, blaming
from benchmarks.files.options import ReadOptions
from benchmarks.options import options_of
from benchmarks.workloads.spec import Workload
from console.core.forms import OptionsForm, text_area
from console.core.start_forms import StartForm, StoredChoiceField
from console.runs import services
from console.runs.imports import import_runs
from console.runs.models import Run
from console.runs.prefills import like_winner
from console.runs.requests import BenchmarkRequest
from console.slos.forms import SloField
from console.targets.forms import NewTargetForm, parse_settings
from console.targets.models import Target
from console.targets.requests import ServerRequest
from console.workloads.forms import ReadingForm, WorkloadField

REPLAY_FIELDS = ["speed", "trace_from_s", "trace_to_s"]
LOAD_KINDS = [
    ("closed", "Closed loop: a fixed number of users, each waiting for a reply before the next request."),
    ("open", "Open arrivals: requests come at a rate, however slowly the server answers."),
    ("trace", "Trace replay: requests come at the times in the workload's trace."),
]
NO_SLO = "None: measure only"
MAY_RESTART = {"label": "Restart the target even if it is serving", "help_text": "Each restart is an outage."}
_ON_OTHER_FORMS = options_of(ServerRequest) | options_of(Workload) | options_of(ReadOptions)


class LoadJobForm(StartForm, OptionsForm):
    """What every job that sends load asks."""

    omits: ClassVar[tuple[str, ...]] = (*_ON_OTHER_FORMS, "preset", "prompts", "trace")
    advanced = ["timeout_s", "seed", "clip_to_context"]

    target: forms.ModelChoiceField = StoredChoiceField(Target.objects.all(), new=NewTargetForm)
    workload: forms.ModelChoiceField = WorkloadField()
    slo = SloField()

    def option_values(self) -> dict[str, Any]:
        values = super().option_values()
        if "requests" in values and self.fields["duration_s"].initial:  # It replaces the one that came filled in.
            values.pop("duration_s", None)
        return values | {"slo": (values["slo"],) if "slo" in values else ()}

    def job_values(self) -> dict[str, Any]:
        return services.resolve(self.request_class.of(self.option_values()), target=self.cleaned_data["target"])


class AnyLoadForm(LoadJobForm):
    """Asks for a load of any kind, and perhaps an SLO."""

    load_fields = ["concurrency", "rate_rps", "arrivals", *REPLAY_FIELDS, "duration_s", "warmup_s", "requests"]
    advanced = ["max_in_flight", "burstiness", *LoadJobForm.advanced]
    shown_when = {
        "mode=closed": ["concurrency"],
        "mode=open": ["rate_rps", "arrivals", "burstiness"],
        "mode=trace": REPLAY_FIELDS,
        "mode=closed|open": ["duration_s", "warmup_s"],
        "mode=open|trace": ["max_in_flight"],
    }

    slo = SloField(required=False, empty_label=NO_SLO)
    mode = forms.ChoiceField(label="Kind", widget=forms.RadioSelect, initial="closed", choices=LOAD_KINDS)

    def option_values(self) -> dict[str, Any]:
        mode, workload = self.cleaned_data["mode"], self.cleaned_data["workload"]
        if mode == "trace" and not (workload and workload.workload.is_trace):
            raise BadInput(
                "This workload has no trace. Choose one that has, or another kind of load.", field="workload"
            )
        needed = {"closed": {"concurrency": 0}, "open": {"rate_rps": 0}}.get(mode, {})  # So that a blank is refused.
        return needed | super().option_values()


class BenchmarkForm(AnyLoadForm):
    request_class = BenchmarkRequest
    omits = tuple(name for name in AnyLoadForm.omits if name not in ("knobs", "may_restart"))
    sections = (("", ["target", "workload", "slo"]), ("Load", ["mode", *AnyLoadForm.load_fields]))
    optional_sections: ClassVar[Any] = (("Other settings, for this benchmark only", ["settings", "may_restart"]),)
    advanced = [*AnyLoadForm.advanced, "workers"]
    field_names = {"knobs": "settings"}
    field_changes = {
        "knobs": {"label": "Settings", "widget": text_area(2), "help_text": "Of a managed target: max_num_seqs=64"},
        "may_restart": MAY_RESTART,
    }

    def __init__(self, *args: Any, initial: dict[str, Any], **kwargs: Any) -> None:
        """A link can name a study, whose winner it then starts with."""
        if (study := initial.get("study", "")[:18]).isdecimal():
            values, self.notice = like_winner(int(study))
            initial = values | initial
        super().__init__(*args, initial=initial, **kwargs)

    def option_values(self) -> dict[str, Any]:
        values = super().option_values()
        with blaming("knobs"):
            return values | ({"knobs": parse_settings(values["knobs"])} if "knobs" in values else {})

    def submit(self, created_by: str) -> Run:
        return services.start_run(**self.job_values(), created_by=created_by)


BenchmarkForm.lend_names()


class ImportForm(StartForm, ReadingForm):
    sections = (("", ["upload", "slo"]),)

    upload = forms.FileField(
        label="File",
        help_text="The result of vllm bench serve --save-result --save-detailed, AIPerf's profile_export.jsonl, "
        "GuideLLM's benchmarks.json, or records as tailtuner exports them.",
    )
    slo = SloField(required=False, empty_label="None", initial=None)

    def submit(self, created_by: str) -> Run:
        upload, slo = self.cleaned_data["upload"], self.cleaned_data["slo"]
        with blaming("upload"):
            reading, objectives = self.read_options(), slo.slo if slo else ()
            return import_runs(upload.file, name=upload.name, options=reading, slo=objectives, created_by=created_by)[0]
