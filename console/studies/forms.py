from typing import Any

from django import forms

from benchmarks.engines.catalog import VLLM
from benchmarks.engines.knobs import LOAD_KNOBS, Knobs, format_value
from benchmarks.errors import BadInput
from benchmarks.workloads.spec import DEFAULT_DURATION_S
from console.core.forms import DurationField, blaming
from console.runs.forms import LoadJobForm, ReplayForm
from console.studies import services
from console.studies.models import Study
from console.targets.models import Target
from console.workloads.models import StoredWorkload
from tuner.goals import GOALS
from tuner.plan import DEFAULT_BUDGET_S, ClimbSettings
from tuner.planning import StudyRequest, usual_space, usual_warmup_s
from tuner.searches import DEFAULT_STRATEGY, HILL_CLIMB, HILL_CLIMB_STEPS, STRATEGIES
from tuner.space import Space, parse_dimension

_COLUMNS = {"values": "Values to try", "start": "Start", "step": "Step"}


class StudyForm(ReplayForm):
    sections = (
        ("", ["target", "workload", "slo", "speed", "trace_from_s", "trace_to_s", "may_restart"]),
        ("Search", ["goal", "strategy", "budget", "duration_s", "warmup_s", "rounds"]),
    )
    shown_when = {f"strategy={HILL_CLIMB}": ["rounds"]}

    may_restart = forms.BooleanField(label="Restart the target even if it is serving", required=False)
    goal = forms.ChoiceField(choices=[(name, goal.choice) for name, goal in GOALS.items()], required=False)
    strategy = forms.ChoiceField(choices=[(name, name) for name in STRATEGIES], initial=DEFAULT_STRATEGY)
    budget = DurationField(initial=f"{DEFAULT_BUDGET_S / 60:g}m", help_text="For the whole study, restarts included.")
    duration_s = DurationField(
        label="Duration of a trial", required=False, help_text="Blank: auto chooses; the others take 30 s."
    )
    warmup_s = DurationField(
        label="Warm-up", required=False, help_text="Blank: auto chooses; hill-climb takes 10 s, and the others 5 s."
    )
    rounds = forms.IntegerField(
        initial=ClimbSettings().rounds, required=False, help_text="The most moves that the climb makes."
    )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.fields["trace_to_s"].help_text = "Blank: the end, or the busiest stretch if it is long for the budget."
        self._specs = {target.pk: target.spec for target in Target.objects.all()}
        self._knobs = LOAD_KNOBS | {knob.name: knob for spec in self._specs.values() for knob in spec.engine.knobs}
        ranges = _ranges(usual_space(VLLM))
        for name in self._knobs:
            initials = {"values": ranges.get(name), "step": HILL_CLIMB_STEPS.get(name)}
            for column, heading in _COLUMNS.items():
                field = forms.FloatField if column == "step" else forms.CharField
                self.fields[f"knob_{name}_{column}"] = field(required=False, initial=initials.get(column))
                self.fields[f"knob_{name}_{column}"].widget.attrs["aria-label"] = f"{name}: {heading}"

    def knob_rows(self) -> list[dict[str, Any]]:
        return [
            {"knob": knob, "cells": [self[f"knob_{name}_{each}"] for each in _COLUMNS]}
            for name, knob in self._knobs.items()
        ]

    def page_data(self) -> dict[str, Any]:
        """For the page's script: each target's knobs with their present values, and the strategies' own ranges."""
        targets = {}
        for pk, spec in self._specs.items():
            own, engine_knobs = spec.own_knobs or {}, spec.engine.knobs if spec.command else ()
            targets[pk] = dict.fromkeys(LOAD_KNOBS, "") | {
                knob.name: format_value(own.get(knob.name)) for knob in engine_knobs
            }
        ranges = {
            pk: {"climb": _ranges(usual_space(spec.engine, HILL_CLIMB)), "usual": _ranges(usual_space(spec.engine))}
            for pk, spec in self._specs.items()
        }
        first = None if self.is_bound else _ranges(usual_space(VLLM))  # What the fields were filled with.
        traces = list(StoredWorkload.objects.filter(file__kind="trace").values_list("pk", flat=True))
        return {"targets": targets, "ranges": ranges, "traces": traces, "first_ranges": first}

    def start(self, created_by: str) -> Study:
        return services.start_study(**self.job_values(), created_by=created_by)

    def job_values(self) -> dict[str, Any]:
        data = self.cleaned_data
        data["target"].may_restart |= data["may_restart"]  # For this study only: it is not saved.
        space, start, steps = self._read_knobs(data["target"])
        if not space:
            raise BadInput("There is nothing to tune. Give at least one knob some values to try.")
        request = StudyRequest(
            space=space,
            start=start,
            strategy=data["strategy"],
            goal=data["goal"] or "goodput",
            budget_s=data["budget"],
            climb=ClimbSettings(
                steps=steps, rounds=ClimbSettings().rounds if data["rounds"] is None else data["rounds"]
            ),
            length_is_free=data["duration_s"] is None,
        )
        workload = data["workload"].workload
        plays_trace = workload.is_trace and not request.has_load_knob
        load = self.load_with(
            duration_s=DEFAULT_DURATION_S if data["duration_s"] is None and not plays_trace else data["duration_s"],
            warmup_s=(0.0 if plays_trace else usual_warmup_s(request.strategy))
            if data["warmup_s"] is None
            else data["warmup_s"],
            **self.chosen_replay() if plays_trace else {},
        )
        target, slo = data["target"], self.chosen_slo()
        return {"request": request, "target": target, "slo": slo, "workload": workload, "load": load}

    def _read_knobs(self, target: Target) -> tuple[Space, Knobs, dict[str, float]]:
        data, engine, space, start, steps = self.cleaned_data, target.spec.engine, [], {}, {}
        for name in self._knobs:
            values, first, step = (f"knob_{name}_{column}" for column in _COLUMNS)
            if data[values]:
                with blaming(values):
                    space.append(parse_dimension(engine.knob(name), data[values]))
                if data[step] is not None:
                    steps[name] = data[step]
            if data[first]:
                with blaming(first):
                    start[name] = engine.knob(name).parse(data[first])
        return tuple(space), start, steps


def _ranges(space: Space) -> dict[str, str]:
    return {dimension.name: dimension.values_text for dimension in space}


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
