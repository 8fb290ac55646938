from typing import Any

from django import forms
from msgspec.structs import replace

from benchmarks.errors import BadInput
from benchmarks.slo import parse_slo
from benchmarks.workloads.spec import Load, Workload
from console.core.forms import blaming, text_area
from console.runs.forms import AnyLoadForm
from console.whatif.engine_forms import SOURCES, EngineForm
from console.whatif.models import WhatIf
from console.whatif.policies import TYPES
from console.whatif.policy_fields import HELP, policy_fields
from console.whatif.question import DEFAULT_SEED, Capacity, ScenarioFile, Simulation
from console.whatif.services import ask
from console.workloads.models import StoredWorkload
from tuner.engine.profiles import MODELLED_KNOBS
from tuner.policies.settings import Policies
from tuner.simulator.scenario import Fleet

LENGTH_FIELDS = ("prompt_tokens", "output_tokens", "shared_prefix_tokens")
_FALLBACK_FIELDS = ("fallback_replicas", "fallback_speed")
_FLEET_FIELDS = ("replicas", "batching", *_FALLBACK_FIELDS)


class WhatIfForm(EngineForm, AnyLoadForm):
    sections = (
        ("", ["question", "replicas", "price_per_hour"]),
        EngineForm.engine_section,
        ("Requests", ["workload", *LENGTH_FIELDS]),
        ("Load", [*AnyLoadForm.load_section[1], "requests"]),
        ("What is fast enough", ["slo", "objectives"]),
        ("Engine knobs", [*MODELLED_KNOBS, "batching"]),
    )
    optional_sections = (
        *((title, list(names)) for title, names in HELP.items()),
        ("Fallback pool", [*_FALLBACK_FIELDS]),
    )
    advanced = AnyLoadForm.advanced
    shown_when = {
        "question=simulation": ["replicas"],
        "question=capacity": ["price_per_hour"],
        "workload=": [*LENGTH_FIELDS],
        "slo=": ["objectives"],
        **EngineForm.shown_when,
        **AnyLoadForm.shown_when,
    }
    field_aliases = {
        "price_per_replica_hour": "price_per_hour",
        "slo": "objectives",
        **{f"policies.{name}": name for name in TYPES},
        **{f"fleet.{name}": name for name in _FLEET_FIELDS},
        **{f"settings.{name}": name for name in MODELLED_KNOBS},
    }

    question = forms.ChoiceField(
        widget=forms.RadioSelect,
        initial="simulation",
        choices=[("simulation", "How would this behave?"), ("capacity", "How many replicas does this traffic need?")],
    )
    replicas = forms.IntegerField(required=False, initial=1)
    price_per_hour = forms.FloatField(
        label="Price of a replica per hour", required=False, help_text="Blank takes the target's, if it has one."
    )
    workload = forms.ModelChoiceField(StoredWorkload.objects.all(), required=False, empty_label="Lengths typed here")
    prompt_tokens = forms.CharField(
        required=False, initial=Workload().prompt_tokens, help_text="256, 64..512 or lognormal:MEDIAN,LONGEST"
    )
    output_tokens = forms.CharField(required=False, initial=Workload().output_tokens, help_text="The same forms.")
    shared_prefix_tokens = forms.IntegerField(required=False, initial=0, help_text="The start that all prompts share.")
    requests = forms.IntegerField(
        label="Number of requests",
        required=False,
        help_text="Ends the run after so many, past the warm-up. Blank goes by the duration, or to the trace's end.",
    )
    objectives = forms.CharField(
        required=False, initial="e2e:p99<=2s", help_text="Separated by commas. Blank gives figures without a verdict."
    )
    batching = forms.ChoiceField(
        required=False, choices=[("continuous", "Continuous, as in vLLM"), ("static", "Static, of max_num_seqs")]
    )
    fallback_replicas = forms.IntegerField(
        label="fallback_replicas", required=False, help_text="To spill or degrade to."
    )
    fallback_speed = forms.FloatField(label="fallback_speed", required=False, help_text="Above 1 for a smaller model.")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Virtual time is cheap, and a verdict on a p99 takes thousands of requests.
        self.initial = {"mode": "open", "duration_s": "10m", "warmup_s": "1m", "seed": DEFAULT_SEED} | dict(
            self.initial
        )
        self.fields["seed"].help_text = "The same seed gives the same result."
        slo = self.fields["slo"]
        assert isinstance(slo, forms.ModelChoiceField)
        slo.empty_label = "Objectives typed here"
        self.fields.update(policy_fields())
        self.fields["duration_s"].required = False

    def chosen_load(self, workload: Workload) -> Load:
        load, requests = super().chosen_load(workload), self.cleaned_data["requests"]
        if requests is not None:
            return replace(load, requests=requests, duration_s=None)
        if load.duration_s is None and not load.replays_trace:
            raise BadInput("Give a duration, or a number of requests.", field="duration_s")
        return load

    def clean_seed(self) -> int:
        return DEFAULT_SEED if self.cleaned_data["seed"] is None else int(self.cleaned_data["seed"])

    def start(self, created_by: str) -> WhatIf:
        data, basis = self.cleaned_data, self.chosen_basis()
        workload = data["workload"].workload if data["workload"] else Workload(**self.given(*LENGTH_FIELDS))
        with blaming("objectives"):
            slo = self.chosen_slo() or parse_slo([data["objectives"]])
        setup: dict[str, Any] = {"load": self.chosen_load(workload), "policies": Policies(**self.given(*TYPES))}
        question = Simulation(**setup, fleet=Fleet(**self.given(*_FLEET_FIELDS)))
        if data["question"] == "capacity":
            price = basis.price_per_hour if basis and data["price_per_hour"] is None else data["price_per_hour"]
            fleet = Fleet(**self.given("batching", *_FALLBACK_FIELDS))
            question = Capacity(**setup, fleet=fleet, price_per_hour=price)
        return ask(
            question, basis=basis, knobs=self.given(*MODELLED_KNOBS), workload=workload, slo=slo, created_by=created_by
        )


class ExperimentForm(EngineForm):
    sections = (("", ["text"]), ("Traffic", ["trace", "speed", "seed"]), EngineForm.engine_section)
    optional_sections = (("Knobs, for an engine other than the scenario's", [*MODELLED_KNOBS]),)

    text = forms.CharField(label="Scenario", widget=text_area(26), help_text="TOML. Edit it freely.")
    trace = forms.ModelChoiceField(
        StoredWorkload.objects.filter(file__kind="trace"),
        required=False,
        empty_label="The scenario's own",
        help_text="A stored workload that has a trace.",
    )
    speed = forms.FloatField(label="Speed of the trace (×)", initial=1)
    seed = forms.IntegerField(required=False, help_text="Blank keeps the scenario's own.")
    source = forms.ChoiceField(
        label="Simulate",
        widget=forms.RadioSelect,
        initial="own",
        choices=[("own", "The scenario's own engine."), *SOURCES],
    )

    def start(self, created_by: str) -> WhatIf:
        data, basis = self.cleaned_data, self.chosen_basis()
        try:
            return ask(
                ScenarioFile(text=data["text"].replace("\r\n", "\n") + "\n", speed=data["speed"], seed=data["seed"]),
                basis=basis,
                knobs=self.given(*MODELLED_KNOBS),
                workload=data["trace"].workload if data["trace"] else Workload(),
                created_by=created_by,
            )
        except BadInput as error:  # Most name a field of the file, not one of this form.
            error.field = error.field if error.field in ("trace", "speed") else "text"
            raise
