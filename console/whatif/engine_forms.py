"""The part of a what-if's form that chooses the simulated engine."""

from functools import partial
from typing import Any, ClassVar

from django import forms

from benchmarks.errors import BadInput, blaming
from console.core.forms import ParsedField
from console.runs.models import Run
from console.targets.models import Target
from console.whatif import bases
from console.whatif.engines import parse_knob
from console.whatif.question import Basis
from console.workloads.forms import ReadingForm
from tuner.engine.profiles import MODELLED_KNOBS, PROFILES

SOURCES = [
    ("target", "A twin of a target, fitted to its recent runs and trials."),
    ("runs", "A twin of runs that you choose."),
    ("file", "A twin of a records file."),
    ("profile", "A built-in profile, which describes no real GPU."),
    ("textbook", "The textbook server: every step takes the same time, and prompts are free."),
]


class EngineForm(ReadingForm):
    engine_section = ("Engine", ["source", "target", "runs", "upload", *ReadingForm.advanced, "profile", "token_ms"])
    advanced: ClassVar[list[str]] = []
    shown_when = {
        "source=target": ["target"],
        "source=runs": ["runs"],
        "source=file": ["upload", *ReadingForm.advanced],
        "source=profile": ["profile"],
        "source=textbook": ["token_ms"],
    }

    source = forms.ChoiceField(label="Simulate", widget=forms.RadioSelect, choices=SOURCES)
    target = forms.ModelChoiceField(Target.objects.all(), required=False, empty_label=None)
    runs = forms.ModelMultipleChoiceField(
        Run.objects.for_listing().order_by("pk"),
        required=False,
        widget=forms.CheckboxSelectMultiple,
        help_text="Of one model on one kind of hardware. Runs at several loads make a better twin.",
    )
    upload = forms.FileField(
        label="Records file",
        required=False,
        help_text="With start_s, ttft_s, e2e_s, prompt_tokens and output_tokens, or a result of vllm bench serve. "
        "To ask several questions of it, import it as runs first.",
    )
    profile = forms.ChoiceField(required=False, choices=[(name, name) for name in PROFILES])
    token_ms = forms.FloatField(label="Time for a step (ms)", required=False, initial=20)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for name in MODELLED_KNOBS:
            widget = forms.TextInput({"placeholder": "as the engine has it"})
            self.fields[name] = ParsedField(partial(parse_knob, name), required=False, label=name, widget=widget)
        measured = Run.objects.filter(what_if=None, records_expired_at=None, report__isnull=False).for_listing()
        linked = [run for run in self.initial.get("runs", ()) if isinstance(run, Run)]  # However old they are.
        offered = dict.fromkeys([*linked, *measured[: bases.MOST_RUNS]])
        self.fields["runs"].widget.choices = [(run.pk, _described(run)) for run in offered]

    def chosen_basis(self) -> Basis | None:
        data, source = self.cleaned_data, self.cleaned_data["source"]
        if source == "runs":
            with blaming("runs"):
                return bases.runs_basis([run.pk for run in data["runs"]])
        if source == "target":
            return bases.target_basis(self._needed("target", "Add a target and benchmark it first."))
        if source == "file":
            upload = self._needed("upload", "Choose the file to fit a twin to.")
            with blaming("upload"):
                return bases.file_basis(upload.file, name=upload.name, options=self.read_options())
        if source == "textbook":
            return bases.textbook_basis(self._needed("token_ms", "Give the time that a step takes."))
        return bases.profile_basis(data["profile"]) if source == "profile" else None

    def _needed(self, name: str, remedy: str) -> Any:
        if self.cleaned_data[name] is None:
            raise BadInput(remedy, field=name)
        return self.cleaned_data[name]


def _described(run: Run) -> str:
    return f"{run}: {run.spec.label}{' (simulated)' * run.simulated}, {run.load_text}"
