from typing import Any

from django import forms
from msgspec.structs import replace

from benchmarks.errors import BadInput
from benchmarks.slo import Slo
from benchmarks.workloads.spec import DEFAULT_DURATION_S, DEFAULT_TIMEOUT_S, DEFAULT_WARMUP_S, Load, Workload
from console.core.forms import DurationField, SectionedForm, StoredChoiceField, blaming
from console.runs import services
from console.runs.imports import import_runs
from console.runs.models import Run
from console.slos.forms import SloField
from console.targets.models import Target
from console.workloads.forms import ReadingForm
from console.workloads.models import StoredWorkload


class LoadJobForm(SectionedForm):
    """What a benchmark and a study both ask."""

    advanced = ["timeout_s", "seed", "clip_to_context"]

    target: forms.ModelChoiceField = StoredChoiceField(Target, add_route="target-new")
    workload: forms.ModelChoiceField = StoredChoiceField(StoredWorkload, add_route="workload-new")
    slo = SloField()
    duration_s = DurationField(label="Duration", initial=f"{DEFAULT_DURATION_S:g}s")
    warmup_s = DurationField(label="Warm-up", initial=f"{DEFAULT_WARMUP_S:g}s", help_text="Left out of every figure.")
    timeout_s = DurationField(label="Request timeout", initial=f"{DEFAULT_TIMEOUT_S:g}s", required=False)
    seed = forms.IntegerField(required=False, help_text="Repeats arrivals and lengths. Prompt text is always fresh.")
    clip_to_context = forms.BooleanField(label="Shorten requests that do not fit the context", required=False)

    def make_slo_optional(self) -> None:
        slo = self.fields["slo"]
        assert isinstance(slo, forms.ModelChoiceField)
        slo.required, slo.empty_label = False, "None: measure only"

    def chosen_slo(self) -> Slo:
        return self.cleaned_data["slo"].slo if self.cleaned_data["slo"] else ()

    def load_with(self, **values: Any) -> Load:
        data = self.cleaned_data
        common = {
            "duration_s": data["duration_s"],
            "warmup_s": data["warmup_s"],
            "timeout_s": DEFAULT_TIMEOUT_S if data["timeout_s"] is None else data["timeout_s"],
            "clip_to_context": data["clip_to_context"],
            "seed": services.fresh_seed() if data["seed"] is None else data["seed"],
        }
        return Load(**common | values)


class ReplayForm(LoadJobForm):
    """Asks which part of a trace to play, and how fast."""

    speed = forms.FloatField(label="Speed (×)", required=False, initial=1)
    trace_from_s = DurationField(label="From", required=False, help_text="Counted from its first request, such as 90m.")
    trace_to_s = DurationField(label="To", required=False, help_text="Blank plays it to the end.")

    def chosen_replay(self) -> dict[str, Any]:
        return self.given("speed", "trace_from_s", "trace_to_s")


class AnyLoadForm(ReplayForm):
    """Asks for a load of any kind, and perhaps an SLO."""

    load_section = (
        "Load",
        [
            "mode",
            "concurrency",
            "rate_rps",
            "arrivals",
            "speed",
            "trace_from_s",
            "trace_to_s",
            "duration_s",
            "warmup_s",
        ],
    )
    advanced = ["max_in_flight", "burstiness", *LoadJobForm.advanced]
    shown_when = {
        "mode=closed": ["concurrency"],
        "mode=open": ["rate_rps", "arrivals", "burstiness"],
        "mode=trace": ["speed", "trace_from_s", "trace_to_s"],
        "mode=closed|open": ["duration_s", "warmup_s"],
        "mode=open|trace": ["max_in_flight"],
    }

    mode = forms.ChoiceField(
        label="Kind",
        widget=forms.RadioSelect,
        initial="closed",
        choices=[
            ("closed", "Closed loop: a fixed number of users, each waiting for a reply before the next request."),
            ("open", "Open arrivals: requests come at a rate, however slowly the server answers."),
            ("trace", "Trace replay: requests come at the times in the workload's trace."),
        ],
    )
    concurrency = forms.IntegerField(required=False, initial=8)
    rate_rps = forms.FloatField(label="Rate (req/s)", required=False, initial=5)
    arrivals = forms.ChoiceField(
        required=False, choices=[("poisson", "Poisson"), ("constant", "Constant"), ("gamma", "Bursty (gamma)")]
    )
    burstiness = forms.FloatField(
        required=False, initial=Load().burstiness, help_text="For gamma arrivals: 1 is Poisson, and less is burstier."
    )
    max_in_flight = forms.IntegerField(
        label="Most requests in flight", required=False, help_text="The rest wait, and the wait counts as latency."
    )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.make_slo_optional()

    def chosen_load(self, workload: Workload) -> Load:
        data = self.cleaned_data
        if data["mode"] == "closed":
            return self.load_with(concurrency=data["concurrency"] or 0)
        if data["mode"] == "open":
            arrivals = self.given("arrivals", "burstiness", "max_in_flight")
            return self.load_with(rate_rps=data["rate_rps"] or 0, **arrivals)
        if not workload.is_trace:
            raise BadInput(
                "This workload has no trace. Choose one that has, or another kind of load.", field="workload"
            )
        replay = self.chosen_replay() | self.given("max_in_flight")
        return self.load_with(duration_s=None, warmup_s=0.0, **replay)


class BenchmarkForm(AnyLoadForm):
    sections = (("", ["target", "workload", "slo"]), AnyLoadForm.load_section)
    advanced = [*AnyLoadForm.advanced, "workers"]

    workers = forms.IntegerField(required=False, initial=1, help_text="How many workers send the load together.")

    def start(self, created_by: str) -> Run:
        return services.start_run(**self.job_values(), created_by=created_by)

    def job_values(self) -> dict[str, Any]:
        workload = self.cleaned_data["workload"].workload
        load = replace(self.chosen_load(workload), **self.given("workers"))
        return {"target": self.cleaned_data["target"], "slo": self.chosen_slo(), "workload": workload, "load": load}


class ImportForm(ReadingForm):
    sections = (("", ["upload", "slo"]),)

    upload = forms.FileField(
        label="File",
        help_text="The result of vllm bench serve --save-result --save-detailed, or records as tailtuner exports them.",
    )
    slo = SloField(required=False, empty_label="None", initial=None)

    def start(self, created_by: str) -> Run:
        upload, slo = self.cleaned_data["upload"], self.cleaned_data["slo"]
        with blaming("upload"):
            runs = import_runs(
                upload.file,
                name=upload.name,
                options=self.read_options(),
                slo=slo.slo if slo else (),
                created_by=created_by,
            )
        return runs[0]
