"""The command line that repeats a run, a study or a choice. Credentials are never part of it."""

import json
import shlex
from collections.abc import Iterator
from typing import Any

from benchmarks.engines.knobs import Knobs, engine_part
from benchmarks.options import Option, options_of, to_repeat
from benchmarks.urls import WITHHELD
from benchmarks.workloads.bodies import public_part
from console.choices.models import Choice
from console.choices.requests import ChoiceRequest
from console.runs.models import LoadJob, Run
from console.runs.requests import BenchmarkRequest
from console.studies.models import Study
from console.studies.requests import SearchRequest, StudyRequest
from console.targets.requests import PLAIN_OPTIONS, ServerRequest, launcher_values
from console.whatif.requests import SimulationRequest
from console.workloads.services import read_with

Values = dict[str, Any]  # By option.

_NO_PART_OF_THE_RESULT = ("may_restart", "start_timeout_s")


def run_command(run: Run) -> str | None:
    """None for a run that another tool measured."""
    if run.imported_from or (run.scenario and not hasattr(run, "what_if")):
        return None
    load = to_repeat(run.load) | _traffic(run)
    if run.scenario:
        return _line("simulate", SimulationRequest, _simulator(run) | load)
    return _line("bench", BenchmarkRequest, _server(run, engine_part(run.knobs)) | load)


def study_command(study: Study) -> str:
    plan = study.plan
    chosen_by_it = ["duration_s"] * plan.length_is_free + ["concurrency", "rate_rps"] * bool(plan.load_dimension)
    load = {name: value for name, value in to_repeat(plan.load).items() if name not in chosen_by_it}
    search = {"space": {}, "baseline": {}, "strategy": plan.strategy, "goal": plan.goal}  # The goal is always said.
    search |= to_repeat(SearchRequest.like(plan))
    return _line("tune", StudyRequest, _server(study, {}) | search | load | _traffic(study))


def choice_command(choice: Choice) -> str:
    """It names stored targets."""
    return _line("choose", ChoiceRequest, to_repeat(choice.terms) | to_repeat(choice.load) | _traffic(choice))


def _line(command: str, kind: Any, values: Values) -> str:
    options = options_of(kind)
    flags = (word for name, value in values.items() if name in options for word in _words(options[name], value))
    return shlex.join(["tailtuner", command, *flags])


def _words(option: Option, value: Any) -> Iterator[str]:
    if not option.flag or option.reads_file or value is None or value is False:
        return
    if option.container is dict:
        value = [f"{name}={_text(each)}" for name, each in value.items()]
    for each in value if option.container or isinstance(value, tuple) else [value]:
        yield from [option.flag] if each is True else [option.flag, _text(each)]


def _text(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:.12g}" if isinstance(value, float) else str(value)


def _server(job: LoadJob, knobs: Knobs) -> Values:
    spec = job.spec
    if spec.launcher.kubernetes:
        where: Values = {"knobs": spec.knobs | engine_part(knobs)}
    else:
        where = {"launch": str(spec.command_with(knobs))} if spec.command else {"url": spec.url.removesuffix(WITHHELD)}
    own: Values = {"engine": spec.engine_name, "price_per_hour": spec.price_with(knobs)}
    own["power_url"] = spec.power_url.partition("?")[0]  # A query may hold a token.
    names = (name for name in options_of(ServerRequest) if name in PLAIN_OPTIONS and name not in _NO_PART_OF_THE_RESULT)
    plain = {name: own[name] if name in own else getattr(spec, name) for name in names}
    changed = {name: value for name, value in plain.items() if value != PLAIN_OPTIONS[name].default}
    return where | launcher_values(spec.launcher) | {"declared_knobs": spec.declared_knobs} | changed


def _simulator(run: Run) -> Values:
    what_if, scenario = run.what_if, run.scenario or {}
    values: Values = {}
    if basis := what_if.basis:
        values = {"runs": basis.runs, "records": basis.file_names}
        values |= {"profile": basis.profile or None, "token_ms": basis.token_ms or None}
    fleet, changed = scenario["fleet"], scenario["changed"]
    return values | {
        "knobs": (basis.knobs if basis else {}) | what_if.knobs,
        **{name: fleet[name] for name in fleet if name in ("replicas", "batching", *changed)},
        "policies": {name: value for name, value in changed.items() if name not in fleet},
    }


def _traffic(job: LoadJob) -> Values:
    workload = job.workload
    values = {workload.file.kind: workload.file.name} | read_with(workload.file) if workload.file else {}
    lengths = {
        "prompt_tokens": None if workload.file else workload.prompt_tokens,
        "output_tokens": None if workload.is_trace else workload.output_tokens,
    }
    shape = {name: value for name, value in to_repeat(workload).items() if name not in lengths}
    if workload.extra_body:
        shape["extra_body"] = json.dumps(public_part(workload.extra_fields), ensure_ascii=False)
    return values | lengths | shape | {"slo": job.slo_specs}
