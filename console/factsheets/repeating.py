"""The command line that repeats a run or a study. Credentials are never part of it."""

import shlex
from collections.abc import Iterator
from typing import Any

from benchmarks.engines.knobs import Knobs, Value, engine_part
from benchmarks.workloads.spec import Load, Workload
from console.jobs.target_spec import TargetSpec
from console.runs.models import LoadJob, Run
from console.studies.models import Study
from console.targets.requests import launcher_values

Flags = Iterator[tuple[str, Any]]  # None and False leave a flag out, and True gives it no value.

_LOAD_FLAGS = {
    "concurrency": "--concurrency",
    "rate_rps": "--rate",
    "arrivals": "--arrivals",
    "burstiness": "--burstiness",
    "speed": "--speed",
    "trace_from_s": "--from",
    "trace_to_s": "--to",
    "duration_s": "--duration",
    "requests": "--requests",
    "max_in_flight": "--max-in-flight",
    "timeout_s": "--timeout",
    "clip_to_context": "--clip-to-context",
    "processes": "--processes",
    "workers": "--workers",
}


def run_command(run: Run) -> str | None:
    """None for a run that another tool measured."""
    if run.imported_from:
        return None
    if run.scenario:
        return (
            _line("simulate", *_simulator(run), *_load(run.load), *_traffic(run)) if hasattr(run, "what_if") else None
        )
    return _line("bench", *_server(run, engine_part(run.knobs)), *_load(run.load), *_traffic(run))


def study_command(study: Study) -> str:
    plan = study.plan
    chosen_by_it = ("--duration",) if plan.length_is_free else ()
    load = [flag for flag in _load(plan.load) if flag[0] not in chosen_by_it]
    if plan.load_dimension:
        load = [flag for flag in load if flag[0] not in ("--concurrency", "--rate")]
    search = [
        *(("--knob", str(dimension)) for dimension in plan.space),
        *_assignments("--start", plan.start),
        *(("--strategy", plan.strategy), ("--goal", plan.goal), ("--budget", plan.budget_s)),
    ]
    if plan.climb != type(plan.climb)():
        search += [("--rounds", plan.climb.rounds), *_assignments("--step", dict(plan.climb.steps))]
    return _line("tune", *_server(study, {}), *search, *load, *_traffic(study))


def _line(command: str, *flags: tuple[str, Any]) -> str:
    words = ["tailtuner", command]
    for flag, value in flags:
        if value is not None and value is not False:
            words += [flag] if value is True else [flag, _text(value)]
    return shlex.join(words)


def _text(value: Value) -> str:
    return (
        str(value).lower() if isinstance(value, bool) else f"{value:.12g}" if isinstance(value, float) else str(value)
    )


def _assignments(flag: str, knobs: Knobs) -> Flags:
    return ((flag, f"{name}={_text(value)}") for name, value in knobs.items())


def _server(job: LoadJob, knobs: Knobs) -> Flags:
    spec = job.spec
    if spec.launcher.kubernetes:
        yield from _assignments("--set", spec.knobs | engine_part(knobs))
    else:
        yield ("--launch", str(spec.command_with(knobs))) if spec.command else ("--url", spec.url)
    place = launcher_values(spec.launcher)
    yield from (("--" + name.replace("_", "-"), place[name]) for name in place if name != "ssh_host_key")
    yield "--engine", spec.engine_name if spec.engine_name != TargetSpec().engine_name else None
    yield from (("--declare", line) for line in spec.declared_knobs)
    yield "--model", spec.model or None
    yield "--power-url", spec.power_url.partition("?")[0] or None  # A query may hold a token.
    yield "--power-gpus", spec.power_gpus or None
    yield "--idle", spec.idle_s if isinstance(job, Run) else None
    yield "--price-per-hour", spec.price_per_hour
    yield from (("--grid-intensity", spec.grid_g_per_kwh), ("--pue", spec.pue))


def _simulator(run: Run) -> Flags:
    what_if, scenario = run.what_if, run.scenario or {}
    if basis := what_if.basis:
        yield from (("--run", number) for number in basis.runs)
        yield "--fit", basis.file_name
        yield "--profile", basis.profile or None
        yield "--token-ms", basis.token_ms or None
    yield from _assignments("--set", (basis.knobs if basis else {}) | what_if.knobs)
    fleet = scenario["fleet"]
    yield from (("--replicas", fleet["replicas"]), ("--batching", fleet["batching"]))
    for name, value in scenario["changed"].items():
        yield ("--" + name.replace("_", "-"), value) if name in fleet else ("--policy", f"{name}={value}")


def _load(load: Load) -> Flags:
    usual = Load()
    yield from (
        (flag, getattr(load, name)) for name, flag in _LOAD_FLAGS.items() if getattr(load, name) != getattr(usual, name)
    )
    yield from (("--warmup", load.warmup_s), ("--seed", load.seed))


def _traffic(job: LoadJob) -> Flags:
    workload = job.workload
    if workload.file:
        yield "--trace" if workload.is_trace else "--prompts", workload.file.name
    yield "--prompt-tokens", None if workload.file else workload.prompt_tokens
    yield "--output-tokens", None if workload.is_trace else workload.output_tokens
    yield "--shared-prefix-tokens", workload.shared_prefix_tokens or None
    yield "--api", workload.api if workload.api != Workload().api else None
    yield from (("--slo", spec) for spec in job.slo_specs)
