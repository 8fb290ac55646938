from typing import Any, ClassVar

from django import forms

from benchmarks.errors import BadInput, blaming
from benchmarks.files.options import ReadOptions
from benchmarks.options import options_of
from benchmarks.workloads.spec import Workload
from console.core.forms import OptionsForm, StoredChoiceField
from console.runs import services
from console.runs.imports import import_runs
from console.runs.models import Run
from console.runs.requests import BenchmarkRequest
from console.slos.forms import SloField
from console.targets.models import Target
from console.targets.requests import ServerRequest
from console.workloads.forms import ReadingForm
from console.workloads.models import StoredWorkload

REPLAY_FIELDS = ["speed", "trace_from_s", "trace_to_s"]
LOAD_KINDS = [
    ("closed", "Closed loop: a fixed number of users, each waiting for a reply before the next request."),
    ("open", "Open arrivals: requests come at a rate, however slowly the server answers."),
    ("trace", "Trace replay: requests come at the times in the workload's trace."),
]
NO_SLO = "None: measure only"
_ON_OTHER_FORMS = options_of(ServerRequest) | options_of(Workload) | options_of(ReadOptions)


class LoadJobForm(OptionsForm):
    """What every job that sends load asks. Its target and its workload are stored ones, with forms of their own."""

    omits: ClassVar[tuple[str, ...]] = (*_ON_OTHER_FORMS, "preset", "prompts", "trace")
    advanced = ["timeout_s", "seed", "clip_to_context"]

    target: forms.ModelChoiceField = StoredChoiceField(Target, add_route="target-new")
    workload: forms.ModelChoiceField = StoredChoiceField(StoredWorkload, add_route="workload-new")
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
    sections = (("", ["target", "workload", "slo"]), ("Load", ["mode", *AnyLoadForm.load_fields]))
    advanced = [*AnyLoadForm.advanced, "workers"]

    def start(self, created_by: str) -> Run:
        return services.start_run(**self.job_values(), created_by=created_by)


class ImportForm(ReadingForm):
    sections = (("", ["upload", "slo"]),)

    upload = forms.FileField(
        label="File",
        help_text="The result of vllm bench serve --save-result --save-detailed, AIPerf's profile_export.jsonl, "
        "GuideLLM's benchmarks.json, or records as tailtuner exports them.",
    )
    slo = SloField(required=False, empty_label="None", initial=None)

    def start(self, created_by: str) -> Run:
        upload, slo = self.cleaned_data["upload"], self.cleaned_data["slo"]
        with blaming("upload"):
            reading, objectives = self.read_options(), slo.slo if slo else ()
            return import_runs(upload.file, name=upload.name, options=reading, slo=objectives, created_by=created_by)[0]
