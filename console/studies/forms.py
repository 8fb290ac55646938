from typing import Any

from django import forms

from benchmarks.engines.knobs import LOAD_KNOBS, Knobs, format_value
from benchmarks.engines.vllm import VLLM
from benchmarks.errors import BadInput
from console.runs.forms import LoadJobForm
from console.studies import services
from console.studies.models import Study
from console.targets.models import Target
from console.ui.forms import DurationField, blaming
from tuner.plan import DEFAULT_BUDGET_S, ClimbSettings
from tuner.searches import DEFAULT_STRATEGY, STRATEGIES
from tuner.searches.hill_climb import PAPER_SPACE, PAPER_STEPS, PAPER_WARMUP_S
from tuner.space import Space, parse_dimension

_KNOB_NAMES = [*LOAD_KNOBS, *(knob.name for knob in VLLM.knobs)]
_COLUMNS = {"values": "Values to try", "start": "Start", "step": "Step"}


class StudyForm(LoadJobForm):
    sections = (
        ("", ["target", "workload", "slo"]),
        ("Search", ["strategy", "budget", "rounds", "duration_s", "warmup_s"]),
    )

    strategy = forms.ChoiceField(choices=[(name, name) for name in STRATEGIES], initial=DEFAULT_STRATEGY)
    budget = DurationField(initial=f"{DEFAULT_BUDGET_S / 60:g}m", help_text="For the whole study, restarts included.")
    rounds = forms.IntegerField(initial=ClimbSettings().rounds, help_text="The most moves that the climb makes.")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.fields["duration_s"].label = "Duration of a trial"
        self.fields["warmup_s"].initial = f"{PAPER_WARMUP_S:g}s"
        ranges = {dimension.name: dimension.values_text for dimension in PAPER_SPACE}
        for name in _KNOB_NAMES:
            initials = {"values": ranges.get(name), "step": PAPER_STEPS.get(name)}
            for column, heading in _COLUMNS.items():
                field = forms.FloatField if column == "step" else forms.CharField
                self.fields[f"{name}_{column}"] = field(required=False, initial=initials.get(column))
                self.fields[f"{name}_{column}"].widget.attrs["aria-label"] = f"{name}: {heading}"

    def knob_rows(self) -> list[dict[str, Any]]:
        return [
            {"name": name, "restarts": name not in LOAD_KNOBS, "cells": [self[f"{name}_{each}"] for each in _COLUMNS]}
            for name in _KNOB_NAMES
        ]

    def knobs_by_target(self) -> dict[int, dict[str, str] | None]:
        """For the page's hints: what each managed target's command sets."""
        own = {target.pk: target.spec.own_knobs for target in Target.objects.all()}
        return {
            pk: None if knobs is None else {name: format_value(each) for name, each in knobs.items()}
            for pk, knobs in own.items()
        }

    def start(self, created_by: str) -> Study:
        data = self.cleaned_data
        space, start, steps = self._read_knobs(data["target"])
        if not space:
            raise BadInput("There is nothing to tune. Give at least one knob some values to try.")
        return services.start_study(
            target=data["target"],
            slo=self.chosen_slo(),
            workload=data["workload"].workload,
            load=self.load_with(),
            space=space,
            start=start,
            strategy=data["strategy"],
            budget_s=data["budget"],
            climb=ClimbSettings(steps=steps, rounds=data["rounds"]),
            created_by=created_by,
        )

    def _read_knobs(self, target: Target) -> tuple[Space, Knobs, dict[str, float]]:
        data, space, start, steps = self.cleaned_data, [], {}, {}
        for name in _KNOB_NAMES:
            knob = target.spec.engine.knob(name)
            if text := data[f"{name}_values"]:
                with blaming(f"{name}_values"):
                    space.append(parse_dimension(knob, text))
                if data[f"{name}_step"] is not None:
                    steps[name] = data[f"{name}_step"]
            if text := data[f"{name}_start"]:
                with blaming(f"{name}_start"):
                    start[name] = knob.parse(text)
        return tuple(space), start, steps


class SweepForm(LoadJobForm):
    sections = (("", ["target", "workload", "slo"]), ("Loads", ["knob", "loads", "points", "duration_s", "warmup_s"]))

    knob = forms.ChoiceField(
        label="Vary", choices=[("concurrency", "Concurrency (closed loop)"), ("rate", "Rate in req/s (Poisson)")]
    )
    loads = forms.CharField(initial="1..64", help_text="A range (1..64) or a list (1,2,4,8).")
    points = forms.IntegerField(initial=7, help_text="How many loads to take from a range.")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.fields["duration_s"].label = "Duration of each"
        self.make_slo_optional()

    def start(self, created_by: str) -> Study:
        data = self.cleaned_data
        with blaming("loads"):
            loads = parse_dimension(LOAD_KNOBS[data["knob"]], data["loads"])
        return services.start_sweep(
            target=data["target"],
            slo=self.chosen_slo(),
            workload=data["workload"].workload,
            load=self.load_with(),
            loads=loads,
            points=data["points"],
            created_by=created_by,
        )
