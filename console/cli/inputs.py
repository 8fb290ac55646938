"""Turns flags into the values that services take."""

import math
from argparse import Namespace
from pathlib import PurePath
from typing import Any, Literal

import msgspec

from benchmarks.endpoint import trusting
from benchmarks.errors import BadInput
from benchmarks.files.document import open_document
from benchmarks.files.options import options_among
from benchmarks.slo import Slo, parse_slo
from benchmarks.workloads.presets import PRESETS
from benchmarks.workloads.spec import DEFAULT_DURATION_S, DEFAULT_WARMUP_S, Load, Workload
from console.accounts.roles import current_actor
from console.cli.terminal import Note, terminal
from console.runs.requests import fresh_seed
from console.slos.models import StoredSlo
from console.targets.models import Target
from console.targets.requests import launcher_from
from console.targets.selectors import target_named
from console.targets.servers import adopt_owners_changes
from console.targets.services import check_figures, set_access
from console.workloads.models import StoredWorkload
from console.workloads.services import store_file

_ACCESS_FLAGS = ("api_key", "header", "set", "declare", "power_url", "ca_cert")


def author() -> str:
    return current_actor().name


def job_owner() -> dict[str, Any]:
    return {"created_by": author(), "inline": terminal().is_local}


def file_named(name: str) -> dict[str, Any]:
    """As the readers of files take it."""
    return {"source": terminal().source(name), "name": PurePath(name).name}


def target_from(options: Namespace) -> Target:
    """Flags override a stored target for this command only; it is not saved."""
    stored = getattr(options, "target", None)
    if not (stored or options.url or options.launch or options.kubernetes):
        raise BadInput("No server was given. Give --url URL, --launch COMMAND or --target NAME.")
    target = target_named(stored) if stored else Target(engine=options.engine)
    place = _launcher_access(options, is_stored=bool(stored))
    adopt_owners_changes(target)
    for name in ("model", "power_url", "power_gpus", "price_per_hour", "grid_g_per_kwh", "pue"):
        if getattr(options, name) is not None:
            setattr(target, name, getattr(options, name))
    target.start_timeout_s = math.ceil(options.start_timeout or target.start_timeout_s)
    target.may_restart |= options.allow_restart
    if options.ca_cert:
        target.ca_pem = _read_certificate(options.ca_cert)
    if not stored or any(getattr(options, name) for name in _ACCESS_FLAGS):
        kept = [f"{name}={value}" for name, value in target.knobs.items()]
        set_access(
            target,
            url=options.url or target.url,
            command=options.launch or str(target.spec.command or ""),
            api_key=options.api_key or (None if stored else terminal().variables().get("TAILTUNER_API_KEY") or None),
            headers=options.header or None,
            settings=[*kept, *options.set],
            declarations=[*target.declared_knobs, *options.declare],
            may_set_command=current_actor().is_admin,
            **place,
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
        file, data, about = store_file(**file_named(path), expect=expect, options=options_among(vars(options)))
        workload = msgspec.structs.replace(workload, file=file, data=data)
        for each in about["skipped_reasons"]:
            terminal().show(Note(f"Skipped {each['count']:,} rows, from line {each['first_line']}: {each['reason']}"))
        for note in about["notes"]:
            terminal().show(Note(note))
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


def _stored_workload(name: str) -> Workload:
    if stored := StoredWorkload.objects.filter(name=name).first():
        return stored.workload
    names = ", ".join(StoredWorkload.objects.values_list("name", flat=True)[:20]) or "none yet"
    raise BadInput(f"There is no workload {name!r} (stored: {names}). Add it in the console.", field="workload")


def _launcher_access(options: Namespace, *, is_stored: bool) -> dict[str, Any]:
    names = ("ssh_key", "ssh_host_key", "kubeconfig")
    texts = {name: _read_text(file, name) for name in names if (file := getattr(options, name)) is not None}
    launcher = launcher_from(vars(options) | texts)
    if is_stored and (launcher or texts):
        raise BadInput("A stored target keeps its own launcher. Leave out its flags, or edit the target.")
    return {} if is_stored else {"launcher": launcher} | {name: texts.get(name) for name in ("ssh_key", "kubeconfig")}


def _read_text(name: str, flag: str) -> str:
    """The name is not repeated, since it may be the secret itself."""
    try:
        return open_document(terminal().source(name), flag).data.decode()
    except (BadInput, ValueError):
        raise BadInput(f"The file of --{flag.replace('_', '-')} cannot be read as text. Check its path.") from None


def _read_certificate(name: str) -> str:
    try:
        pem = open_document(terminal().source(name), name).data.decode("ascii", errors="ignore")
    except BadInput:
        raise BadInput(f"Cannot read {name} as text. Give the CA's certificate as a PEM file.") from None
    trusting(pem)
    return pem
