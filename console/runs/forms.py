from typing import Any

from django import forms

from benchmarks.slo import Slo
from benchmarks.workloads.spec import DEFAULT_DURATION_S, DEFAULT_TIMEOUT_S, DEFAULT_WARMUP_S, Load
from console.runs import services
from console.runs.models import Run
from console.slos.models import StoredSlo
from console.targets.models import Target
from console.ui.forms import DurationField, SectionedForm
from console.workloads.models import StoredWorkload


class _SloField(forms.ModelChoiceField):
    def label_from_instance(self, obj: Any) -> str:
        return f"{obj.name} ({', '.join(obj.objectives.split())})"


class LoadJobForm(SectionedForm):
    """What a benchmark and a study both ask."""

    target = forms.ModelChoiceField(Target.objects.all(), empty_label=None)
    workload = forms.ModelChoiceField(StoredWorkload.objects.all(), empty_label=None)
    slo = _SloField(StoredSlo.objects.all(), label="SLO", empty_label=None)
    duration_s = DurationField(label="Duration", initial=f"{DEFAULT_DURATION_S:g}s")
    warmup_s = DurationField(label="Warm-up", initial=f"{DEFAULT_WARMUP_S:g}s", help_text="Left out of every figure.")
    timeout_s = DurationField(label="Request timeout", initial=f"{DEFAULT_TIMEOUT_S:g}s", required=False)
    seed = forms.IntegerField(required=False, help_text="Repeats arrivals and lengths. Prompt text is always fresh.")

    def chosen_slo(self) -> Slo:
        return self.cleaned_data["slo"].slo if self.cleaned_data["slo"] else ()

    def load_with(self, **values: Any) -> Load:
        data = self.cleaned_data
        common = {
            "duration_s": data["duration_s"],
            "warmup_s": data["warmup_s"],
            "timeout_s": DEFAULT_TIMEOUT_S if data["timeout_s"] is None else data["timeout_s"],
            "seed": services.fresh_seed() if data["seed"] is None else data["seed"],
        }
        return Load(**common | values)


class BenchmarkForm(LoadJobForm):
    sections = (
        ("", ["target", "workload", "slo"]),
        ("Load", ["mode", "concurrency", "rate_rps", "arrivals", "duration_s", "warmup_s"]),
    )
    advanced = ["max_in_flight", "timeout_s", "seed"]
    shown_when = {"mode=closed": ["concurrency"], "mode=open": ["rate_rps", "arrivals", "max_in_flight"]}

    mode = forms.ChoiceField(
        label="Kind",
        widget=forms.RadioSelect,
        initial="closed",
        choices=[
            ("closed", "Closed loop: a fixed number of users, each waiting for a reply before the next request."),
            ("open", "Open arrivals: requests come at a rate, however slowly the server answers."),
        ],
    )
    concurrency = forms.IntegerField(required=False, initial=8)
    rate_rps = forms.FloatField(label="Rate (req/s)", required=False, initial=5)
    arrivals = forms.ChoiceField(
        required=False, choices=[("poisson", "Poisson"), ("constant", "Constant"), ("gamma", "Bursty (gamma)")]
    )
    max_in_flight = forms.IntegerField(
        label="Most requests in flight", required=False, help_text="The rest wait, and the wait counts as latency."
    )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        slo = self.fields["slo"]
        assert isinstance(slo, forms.ModelChoiceField)
        slo.required, slo.empty_label, slo.initial = False, "None: measure only", StoredSlo.objects.first()

    def start(self, created_by: str) -> Run:
        data = self.cleaned_data
        if data["mode"] == "closed":
            load = self.load_with(concurrency=data["concurrency"] or 0)
        else:
            load = self.load_with(
                rate_rps=data["rate_rps"] or 0,
                arrivals=data["arrivals"] or "poisson",
                max_in_flight=data["max_in_flight"],
            )
        return services.start_run(
            target=data["target"],
            slo=self.chosen_slo(),
            workload=data["workload"].workload,
            load=load,
            created_by=created_by,
        )
