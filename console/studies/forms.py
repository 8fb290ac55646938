from contextlib import suppress
from typing import Any

from django import forms

from benchmarks.engines.knobs import LOAD_KNOBS, Knobs, format_value
from benchmarks.errors import BadInput
from benchmarks.workloads.schedule import sampled_sessions
from benchmarks.workloads.spec import Load, Workload
from console.core.forms import as_duration
from console.core.start_forms import NEW
from console.jobs.target_spec import TargetSpec
from console.runs.forms import MAY_RESTART, NO_SLO, REPLAY_FIELDS, LoadJobForm
from console.runs.prefills import Values, like_load
from console.slos.forms import SloField
from console.studies import services
from console.studies.models import Study
from console.studies.requests import SearchRequest, StudyRequest, SweepRequest
from console.targets.models import Target
from console.targets.selectors import SERVING
from console.workloads.models import StoredWorkload
from console.workloads.services import with_data
from tuner.planning import ANY_RATE, FIRST_RATE_RPS, default_space, usual_space
from tuner.policies.settings import format_setting
from tuner.searches import AUTO, HILL_CLIMB, HILL_CLIMB_STEPS, SearchSpec

_COLUMNS = {"values": "Values to try", "start": "Start", "step": "Step"}
_OPTIONS_BY_COLUMN = {"values": "space", "start": "baseline", "step": "steps"}
_IN_THE_TABLE = ("concurrency", "rate_rps", *_OPTIONS_BY_COLUMN.values())
_TABLE = "studies/_knob_fields.html"
_LOADS = [
    ("open", "Open arrivals: requests come at a rate, however slowly the server answers."),
    ("closed", "Closed loop: a fixed number of users, each waiting for a reply."),
    ("trace", "Trace replay: requests come at the times in the workload's trace."),
]


def _cells(knob: str) -> list[str]:
    return [f"knob_{knob}_{column}" for column in _COLUMNS]


class StudyForm(LoadJobForm):
    """Left as it opens, it finds the capacity for open arrivals, and tunes the engine where it may."""

    request_class = StudyRequest
    omits = (*(name for name in LoadJobForm.omits if name != "may_restart"), *_IN_THE_TABLE)
    sections = (("", ["target", "workload", "slo", "studies/_plan.html"]),)
    optional_sections = (
        ("Load and knobs", ["mode", *REPLAY_FIELDS, "keeps_settings", "may_restart", _TABLE]),
        ("Goal and time", ["goal", "budget", "strategy", "live", "duration_s", "warmup_s", "rounds"]),
    )
    shown_when = {  # With no kind of load, the table alone says which it is.
        f"strategy={HILL_CLIMB}": ["rounds"],
        "mode=open|": _cells("rate"),
        "mode=closed|": _cells("concurrency"),
        "mode=trace|": REPLAY_FIELDS,
    }
    field_names = {"budget_s": "budget"}
    flag_labels = {"--knob": "Values to try", "--start": "Start"}
    field_changes = {
        "may_restart": MAY_RESTART,
        "trace_to_s": {"help_text": "Blank: the end, or the busiest stretch if it is long for the budget."},
        "duration_s": {
            "label": "Duration of a trial",
            "initial": None,
            "help_text": "Blank: auto chooses; the others take 30 s.",
        },
        "warmup_s": {"initial": None, "help_text": "Blank: auto chooses; hill-climb takes 10 s, and the others 5 s."},
    }

    mode = forms.ChoiceField(label="Load", widget=forms.RadioSelect, initial="open", choices=_LOADS, required=False)
    keeps_settings = forms.BooleanField(
        label="Keep the engine's settings", required=False, help_text="Only find how much load they can take."
    )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        specs = {str(target.pk): target.spec for target in Target.objects.all()} | {NEW: Target().spec}
        serving = set(map(str, Target.objects.filter(SERVING).values_list("pk", flat=True)))
        self._targets = {pk: _about(spec, is_serving=pk in serving) for pk, spec in specs.items()}
        self._knobs = LOAD_KNOBS | {knob.name: knob for spec in specs.values() for knob in spec.engine.knobs}
        chosen = self._targets.get(str(self["target"].value()), self._targets[NEW])
        ranges = chosen["usual"] if chosen["may_tune"] else self._targets[NEW]["usual"]
        for name in self._knobs:
            initials = {"values": ranges.get(name), "step": HILL_CLIMB_STEPS.get(name)}
            for column, heading in _COLUMNS.items():
                field = forms.FloatField if column == "step" else forms.CharField
                is_filled = column == "step" or "strategy" not in self.initial  # An earlier job brings its own.
                cell = self.fields[f"knob_{name}_{column}"] = field(required=False)
                cell.initial = initials.get(column) if is_filled or name in LOAD_KNOBS else None
                cell.widget.attrs["aria-label"] = f"{name}: {heading}"

    @staticmethod
    def like(search: SearchSpec, load: Load, workload: Workload, spec: TargetSpec) -> Values:
        """The initial values that ask for an earlier study again."""
        asked, given = SearchRequest.like(search), {"concurrency": load.concurrency, "rate": load.rate_rps}
        start: Knobs = {name: value for name, value in given.items() if value} | asked.baseline
        space = dict(asked.space)
        with suppress(BadInput):  # It may have nothing left to tune.
            is_tunable = bool(spec.command or (spec.live_studies and search.live != "off"))
            usual = default_space(search, (spec.own_knobs or {}) | start, workload, spec.engine, is_tunable=is_tunable)
            space = space or {each.name: each.values_text for each in usual}
        values = like_load(load) | {name: getattr(asked, name) for name in ("strategy", "goal", "live", "rounds")}
        values["budget"] = as_duration(asked.budget_s)
        if search.length_is_free:
            values["duration_s"] = ""
        if search.strategy == AUTO and not load.warmup_s:
            values["warmup_s"] = ""
        for knob, mode in (("concurrency", "closed"), ("rate", "open")):
            if knob in space or knob in start:
                values |= {"mode": mode, f"knob_{knob}_values": ""}
        table: dict[str, Values] = {"values": space, "start": start, "step": asked.steps}
        for column, cells in table.items():
            values |= {f"knob_{knob}_{column}": format_setting(cell) for knob, cell in cells.items()}
        return values

    def knob_rows(self) -> list[dict[str, Any]]:
        return [{"knob": knob, "cells": [self[cell] for cell in _cells(name)]} for name, knob in self._knobs.items()]

    def page_data(self) -> dict[str, Any]:
        traces = StoredWorkload.objects.filter(file__kind="trace").values_list("pk", flat=True)
        return {"targets": self._targets, "traces": list(map(str, traces))}

    def stands_out(self, name: str) -> bool:
        names = [cell for knob in self._knobs for cell in _cells(knob)] if name == _TABLE else [name]
        return any(map(super().stands_out, names))

    def is_shown(self, name: str) -> bool:
        is_engines = name.startswith("knob_") and name[len("knob_") :].rpartition("_")[0] not in LOAD_KNOBS
        is_idle_step = name.endswith("_step") and self["strategy"].value() != HILL_CLIMB
        return super().is_shown(name) and not is_idle_step and not (is_engines and self["keeps_settings"].value())

    def submit(self, created_by: str) -> Study:
        return services.start_study(**self.job_values(), created_by=created_by)

    def field_blamed(self, name: str) -> str:
        option, _, knob = name.partition(".")
        column = next((column for column, its in _OPTIONS_BY_COLUMN.items() if its == option), None)
        return f"knob_{knob}_{column}" if column else super().field_blamed(name)

    def option_values(self) -> dict[str, Any]:
        values, mode, workload = super().option_values(), self.cleaned_data["mode"], self.cleaned_data["workload"]
        for column, option in _OPTIONS_BY_COLUMN.items():
            cells = {knob: f"knob_{knob}_{column}" for knob in self._knobs}
            filled = self.given(*filter(self.is_shown, cells.values()))
            values[option] = {knob: filled[cell] for knob, cell in cells.items() if cell in filled}
        space, baseline, is_trace = values["space"], values["baseline"], workload.workload.is_trace
        if mode == "trace" and not is_trace:
            raise BadInput("This workload has no trace. Choose one that has, or another load.", field="mode")
        if not LOAD_KNOBS.keys() & {*space, *baseline}:
            if mode == "closed":
                raise BadInput("Give a range to try, or one value as the start.", field="space.concurrency")
            if mode == "open" or not is_trace:
                space["rate"] = ANY_RATE.values_text
        if space.get("rate") == ANY_RATE.values_text:
            baseline.setdefault("rate", _first_rate_rps(workload))
        if not space:
            raise BadInput("That leaves nothing to tune. Give a knob values to try, or vary the load.", field="mode")
        values["steps"] = {knob: step for knob, step in values["steps"].items() if knob in space}
        hidden = REPLAY_FIELDS if LOAD_KNOBS.keys() & {*space, *baseline} else []
        return {name: value for name, value in values.items() if name not in hidden}


StudyForm.lend_names()


class CapacityForm(StudyForm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.fields["keeps_settings"].initial = True


def _about(spec: TargetSpec, *, is_serving: bool) -> dict[str, Any]:
    """For the page's script: a target's knobs with their present values, and each strategy's own ranges."""
    own, knobs = spec.own_knobs or {}, spec.engine.knobs if spec.command or spec.live_studies else ()
    present = dict.fromkeys(LOAD_KNOBS, "") | {knob.name: format_value(own.get(knob.name)) for knob in knobs}
    is_serving = is_serving or bool(spec.launcher.kubernetes)
    restarts = bool(spec.command) and (spec.may_restart or not is_serving)
    about: dict[str, Any] = {"knobs": present, "restarts": restarts, "may_tune": restarts or spec.live_studies}
    for key, strategy in (("usual", AUTO), ("climb", HILL_CLIMB)):
        space = (ANY_RATE, *usual_space(spec.engine, strategy))
        about[key] = {each.name: each.values_text for each in space if each.name in present}
    return about | {"is_managed": bool(spec.command), "is_serving": is_serving}


def _first_rate_rps(workload: StoredWorkload) -> float:
    """A session brings several requests, so fewer of them begin."""
    sessions = sampled_sessions(with_data(workload.workload)) if workload.workload.has_sessions else []
    turns = sum(map(len, sessions)) / len(sessions) if sessions else 1
    return max(round(FIRST_RATE_RPS / turns, 2), ANY_RATE.low)


class SweepForm(LoadJobForm):
    request_class = SweepRequest
    omits = (*LoadJobForm.omits, *REPLAY_FIELDS, "concurrency", "rate_rps", "concurrencies", "rates")
    sections = (("", ["target", "workload", "slo"]), ("Loads", ["knob", "loads", "points", "duration_s", "warmup_s"]))
    field_aliases = {"concurrencies": "loads", "rates": "loads"}
    field_changes = {"duration_s": {"label": "Duration of each"}}

    slo = SloField(required=False, empty_label=NO_SLO)
    knob = forms.ChoiceField(
        label="Vary", choices=[("concurrency", "Concurrency (closed loop)"), ("rate", "Rate in req/s (Poisson)")]
    )
    loads = forms.CharField(initial="1..64", help_text="A range (1..64) or a list (1,2,4,8).")

    def option_values(self) -> dict[str, Any]:
        series = "rates" if self.cleaned_data["knob"] == "rate" else "concurrencies"
        return super().option_values() | {series: self.cleaned_data["loads"]}

    def submit(self, created_by: str) -> Study:
        return services.start_sweep(**self.job_values(), created_by=created_by)
