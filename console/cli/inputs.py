"""Turns flags into the values that services take."""

import math
import os
import sys
from argparse import Namespace
from pathlib import Path
from typing import Literal

import msgspec

from benchmarks.endpoint import trusting
from benchmarks.errors import BadInput
from benchmarks.files.options import ReadOptions
from benchmarks.slo import Slo, parse_slo
from benchmarks.workloads.presets import PRESETS
from benchmarks.workloads.spec import DEFAULT_DURATION_S, DEFAULT_WARMUP_S, Load, Workload
from console.accounts.actors import command_line_actor
from console.runs.services import fresh_seed
from console.slos.models import StoredSlo
from console.targets.models import Target
from console.targets.services import check_figures, set_access, target_named
from console.workloads.files import store_file
from console.workloads.models import StoredWorkload


def author() -> str:
    return command_line_actor().name


def target_from(options: Namespace) -> Target:
    """Flags override a stored target for this command only; it is not saved."""
    stored = getattr(options, "target", None)
    if not (stored or options.url or options.launch):
        raise BadInput("No server was given. Give --url URL, --launch COMMAND or --target NAME.")
    target = target_named(stored) if stored else Target(engine=options.engine)
    for name in ("model", "power_url", "power_gpus", "price_per_hour", "grid_g_per_kwh", "pue"):
        if getattr(options, name) is not None:
            setattr(target, name, getattr(options, name))
    target.start_timeout_s = math.ceil(options.start_timeout or target.start_timeout_s)
    target.may_restart |= options.allow_restart
    if options.ca_cert:
        target.ca_pem = _read_certificate(Path(options.ca_cert))
    if not stored or options.api_key or options.header or options.set or options.declare or options.power_url:
        kept = [f"{name}={value}" for name, value in target.knobs.items()]
        set_access(
            target,
            url=options.url or target.url,
            command=options.launch or str(target.spec.command or ""),
            api_key=options.api_key or (None if stored else os.environ.get("TAILTUNER_API_KEY")),
            headers=options.header or None,
            settings=[*kept, *options.set],
            declarations=[*target.declared_knobs, *options.declare],
            may_set_command=True,  # Whoever has a shell here can run any command already.
        )
    if getattr(options, "idle", None) is not None:
        target.idle_s = options.idle
    check_figures(target)
    return target


def slo_from(options: Namespace) -> Slo:
    stored = dict(StoredSlo.objects.filter(name__in=options.slo).values_list("name", "objectives"))
    if not all(map(str.strip, options.slo)):  # An unset variable in a pipeline must not switch the gate off.
        raise BadInput("--slo is empty. Give an objective such as e2e:p99<=2s, or leave the flag out.")
    return parse_slo(stored.get(spec, spec) for spec in options.slo)


def workload_from(options: Namespace) -> Workload:
    if options.trace and options.prompts:
        raise BadInput("A trace has lengths and no text, so it cannot be combined with --prompts. Give one of them.")
    if options.workload and options.preset:
        raise BadInput("Give a stored --workload or a --preset, not both.")
    workload = _stored_workload(options.workload) if options.workload else PRESETS.get(options.preset, Workload())
    names = ("prompt_tokens", "output_tokens", "shared_prefix_tokens", "api")
    given = {name: value for name in names if (value := getattr(options, name)) is not None}
    workload = msgspec.structs.replace(workload, **given)
    if path := options.trace or options.prompts:
        expect: Literal["trace", "prompts"] = "trace" if options.trace else "prompts"
        file, data, about = store_file(
            Path(path), name=Path(path).name, expect=expect, options=read_options_from(options)
        )
        workload = msgspec.structs.replace(workload, file=file, data=data)
        for each in about["skipped_reasons"]:
            print(f"Skipped {each['count']:,} rows, from line {each['first_line']}: {each['reason']}", file=sys.stderr)
        for note in about["notes"]:
            print(note, file=sys.stderr)
    if workload.file and ("prompt_tokens" in given or (workload.is_trace and "output_tokens" in given)):
        raise BadInput(f"{workload.file.name} sets the lengths itself. Leave out the flags that set them.")
    return workload


def load_from(
    options: Namespace,
    workload: Workload,
    *,
    default_warmup_s: float = DEFAULT_WARMUP_S,
    default_seed: int | None = None,
    has_load_knob: bool = False,
) -> Load:
    plays_whole = workload.is_trace and not has_load_knob and options.concurrency is None and options.rate is None
    unbounded = options.duration is None and options.requests is None
    seed = default_seed if options.seed is None else options.seed
    return Load(
        concurrency=options.concurrency,
        rate_rps=options.rate,
        arrivals=options.arrivals,
        burstiness=options.burstiness,
        speed=options.speed,
        trace_from_s=options.trace_from,
        trace_to_s=options.trace_to,
        duration_s=DEFAULT_DURATION_S if unbounded and not plays_whole else options.duration,
        requests=options.requests,
        warmup_s=(0.0 if plays_whole else default_warmup_s) if options.warmup is None else options.warmup,
        max_in_flight=options.max_in_flight,
        timeout_s=options.timeout,
        clip_to_context=options.clip_to_context,
        processes=options.processes,
        workers=getattr(options, "workers", 1),
        seed=fresh_seed() if seed is None else seed,
    )


def read_options_from(options: Namespace) -> ReadOptions:
    return ReadOptions(time_unit=options.time_unit, date_order=options.date_order, decimal=options.decimal)


def _stored_workload(name: str) -> Workload:
    if stored := StoredWorkload.objects.filter(name=name).first():
        return stored.workload
    names = ", ".join(StoredWorkload.objects.values_list("name", flat=True)[:20]) or "none yet"
    raise BadInput(f"There is no workload {name!r} (stored: {names}). Add it in the console.")


def _read_certificate(path: Path) -> str:
    try:
        pem = path.read_text(encoding="ascii", errors="ignore")
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}. Give the CA's certificate as a PEM file.") from None
    trusting(pem or "empty")
    return pem
