"""The forms of a what-if and of an experiment."""

import io
from functools import partial
from typing import Any, ClassVar

from django import forms

from benchmarks.errors import BadInput
from benchmarks.files.options import ReadOptions
from benchmarks.options import Option, Upload, options_of
from console.core.forms import ParsedField, text_area
from console.core.start_forms import StartForm
from console.runs.forms import AnyLoadForm
from console.runs.models import Run
from console.slos.forms import SloField
from console.targets.models import Target
from console.whatif import bases
from console.whatif.engines import parse_knob
from console.whatif.models import WhatIf
from console.whatif.requests import DEFAULT_SEED, SimulationRequest
from console.whatif.services import ask, resolve_simulation
from console.workloads.forms import LENGTH_FIELDS, ReadingForm, WorkloadField
from console.workloads.models import StoredWorkload
from tuner.engine.profiles import MODELLED_KNOBS, PROFILES
from tuner.policies.settings import Policies, format_setting, parse_policy
from tuner.simulator.fleet import Fleet

_OPTIONS, _POLICIES, _READING = options_of(SimulationRequest), options_of(Policies), list(options_of(ReadOptions))
_GROUPS = dict.fromkeys(option.group for option in _POLICIES.values())
_SOURCES = [
    ("target", "A twin of a target, fitted to its recent runs and trials."),
    ("runs", "A twin of runs that you choose."),
    ("file", "A twin of a records file."),
    ("profile", "A built-in profile: a model on a GPU, fitted to published measurements; or the fast, invented demo."),
    ("textbook", "The textbook server: every step takes the same time, and prompts are free."),
]
_OWN = ("own", "The scenario's own engine.")
_NEEDED_BY_SOURCE = {
    "target": ("target", "Add a target and benchmark it first."),
    "runs": ("runs", f"Choose 1 to {bases.MOST_RUNS} runs to fit a twin to."),
    "file": ("upload", "Choose the file to fit a twin to."),
    "textbook": ("token_ms", "Give the time that a step takes."),
}


class EngineForm(StartForm, ReadingForm):
    """The part that chooses the simulated engine."""

    request_class = SimulationRequest
    engine_section = ("Engine", ["source", "target", "runs", "upload", *_READING, "profile", "token_ms"])
    shown_when = {
        "source=target": ["target"],
        "source=runs": ["runs"],
        "source=file": ["upload", *_READING],
        "source=profile": ["profile"],
        "source=textbook": ["token_ms"],
    }
    field_names = {"records": "upload"}

    source = forms.ChoiceField(label="Simulate", widget=forms.RadioSelect, choices=_SOURCES)
    target = forms.ModelChoiceField(Target.objects.all(), required=False, empty_label=None)
    runs = forms.ModelMultipleChoiceField(
        Run.objects.for_listing().order_by("pk"),
        required=False,
        widget=forms.CheckboxSelectMultiple,
        help_text="Of one model on one kind of hardware. Runs at several loads make a better twin.",
    )
    profile = forms.ChoiceField(required=False, choices=[(name, name) for name in PROFILES])

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for name in MODELLED_KNOBS:
            widget = forms.TextInput({"placeholder": "as the engine has it"})
            self.fields[name] = ParsedField(partial(parse_knob, name), required=False, label=name, widget=widget)
        linked = [run for run in self.initial.get("runs", ()) if isinstance(run, Run)]  # However old they are.
        offered = dict.fromkeys([*linked, *bases.measured_runs()[: bases.MOST_RUNS]])
        self.fields["runs"].widget.choices = [(run.pk, _described(run)) for run in offered]

    def option_values(self) -> dict[str, Any]:
        field, remedy = _NEEDED_BY_SOURCE.get(self.cleaned_data["source"], ("source", ""))
        if not self.cleaned_data[field] and self.cleaned_data[field] != 0:
            raise BadInput(remedy, field=field)
        values = super().option_values()
        return values | {"runs": tuple(run.pk for run in values.get("runs", ())), "knobs": self.given(*MODELLED_KNOBS)}

    def submit(self, created_by: str) -> WhatIf:
        return ask(**resolve_simulation(SimulationRequest.of(self.option_values())), created_by=created_by)


class WhatIfForm(EngineForm, AnyLoadForm):
    omits = (
        *("preset", "prompts", "trace", "api", "model", "processes"),
        *("knobs", "policies", "bins", "lengths", "capacity", "scenario", "scenario_text"),
    )
    sections = (
        ("", ["question", "replicas", "price_per_hour", "spare"]),
        EngineForm.engine_section,
        ("Requests", ["workload", *LENGTH_FIELDS]),
        ("Load", ["mode", *AnyLoadForm.load_fields]),
        ("What is fast enough", ["slo", "objectives"]),
        ("Engine knobs", [*MODELLED_KNOBS, "batching"]),
    )
    optional_sections = (
        *((f"Policies: {group}", [name for name in _POLICIES if _POLICIES[name].group == group]) for group in _GROUPS),
        ("Fallback pool", ["fallback_replicas", "fallback_speed"]),
    )
    shown_when = {
        "question=simulation": ["replicas"],
        "question=capacity": ["price_per_hour", "spare"],
        "workload=": [*LENGTH_FIELDS],
        "slo=": ["objectives"],
        **EngineForm.shown_when,
        **AnyLoadForm.shown_when,
    }
    field_aliases = {
        "price_per_replica_hour": "price_per_hour",
        "slo": "objectives",
        **{f"policies.{name}": name for name in _POLICIES},
        **{f"fleet.{name}": name for name in options_of(Fleet)},
        **{f"settings.{name}": name for name in MODELLED_KNOBS},
    }
    # Virtual time is cheap, and a verdict on a p99 takes thousands of requests.
    field_changes: ClassVar[dict[str, dict[str, Any]]] = {
        **EngineForm.field_changes,
        "duration_s": {"initial": "10m"},
        "warmup_s": {"initial": "1m"},
        "seed": {"initial": DEFAULT_SEED, "help_text": "The same seed gives the same result."},
        "shared_prefix_tokens": {"initial": 0},
    }

    question = forms.ChoiceField(
        widget=forms.RadioSelect,
        initial="simulation",
        choices=[("simulation", "How would this behave?"), ("capacity", "How many replicas does this traffic need?")],
    )
    workload = WorkloadField(required=False, empty_label="Lengths typed here", initial=None)
    slo = SloField(required=False, empty_label="Objectives typed here")
    objectives = forms.CharField(
        required=False, initial="e2e:p99<=2s", help_text="Separated by commas. Blank gives figures without a verdict."
    )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.fields["mode"].initial = "open"
        self.fields.update({name: _policy_field(option) for name, option in _POLICIES.items()})

    def option_values(self) -> dict[str, Any]:
        values, data = super().option_values(), self.cleaned_data
        if data["mode"] != "trace" and not values.keys() & {"duration_s", "requests"}:
            raise BadInput("Give a duration, or a number of requests.", field="duration_s")
        return values | {
            "slo": values["slo"] or tuple(self.given("objectives").values()),
            "policies": {name: self.data[name] for name in self.given(*_POLICIES)},
            "capacity": data["question"] == "capacity",
        }


class ExperimentForm(EngineForm):
    omits = tuple(_OPTIONS.keys() - {"records", "runs", "target", "profile", "token_ms", "speed", "seed", *_READING})
    sections = (("", ["text"]), ("Traffic", ["trace", "speed", "seed"]), EngineForm.engine_section)
    new_initial = {"trace": {"source": "trace"}}
    optional_sections = (("Knobs, for an engine other than the scenario's", [*MODELLED_KNOBS]),)
    field_changes: ClassVar[dict[str, dict[str, Any]]] = {
        **EngineForm.field_changes,
        "speed": {"label": "Speed of the trace (×)"},
        "seed": {"help_text": "Blank keeps the scenario's own."},
    }

    text = forms.CharField(label="Scenario", widget=text_area(26), help_text="TOML. Edit it freely.")
    trace = WorkloadField(
        rows=StoredWorkload.objects.filter(file__kind="trace"),
        label="Trace",
        initial=None,
        required=False,
        empty_label="The scenario's own",
    )
    source = forms.ChoiceField(label="Simulate", widget=forms.RadioSelect, initial="own", choices=[_OWN, *_SOURCES])

    def field_blamed(self, name: str) -> str:
        """Most errors name a field of the file, not one of this form."""
        field = super().field_blamed(name)
        return field if field in ("trace", "speed", *filter(self.is_shown, self.engine_section[1])) else "text"

    def option_values(self) -> dict[str, Any]:
        text, trace = self.cleaned_data["text"] + "\n", self.cleaned_data["trace"]
        scenario = Upload("The scenario", io.BytesIO(text.encode()))
        return super().option_values() | {"scenario_text": scenario, "workload": trace and trace.name}


def _described(run: Run) -> str:
    return f"{run}: {run.spec.label}{' (simulated)' * run.simulated}, {run.load_text}"


def _policy_field(option: Option) -> forms.Field:
    """Blank is the default. It is labelled by the name that messages, scenario files and --policy use."""
    default = format_setting(option.default)
    widget: forms.Widget = forms.TextInput({"placeholder": "none" if option.default in (None, {}) else default})
    if values := sorted(option.choices) or (["off", "on"] if option.type is bool else []):
        widget = forms.Select(choices=[("", default), *((each, each) for each in values if each != default)])
    parse = partial(parse_policy, option.name)
    return ParsedField(parse, required=False, label=option.name, help_text=option.hint, widget=widget)
