"""Chooses what a simulated engine is based on, and gathers the runs that its twin is fitted to."""

from typing import Any

import msgspec
from django.db.models import QuerySet

from benchmarks.engines.knobs import Knobs
from benchmarks.errors import BadInput
from benchmarks.files.options import ReadOptions
from benchmarks.files.run_files import read_runs
from benchmarks.options import Upload
from benchmarks.records import Records
from benchmarks.reports.comparison import workload_work
from benchmarks.reports.wording import warns
from benchmarks.workloads.spec import Load, Workload
from console.jobs.models import State
from console.runs.models import Run
from console.runs.records import load_records
from console.runs.selectors import run_numbered
from console.targets.models import Target
from console.whatif.question import TWIN_OF, Basis
from tuner.engine.profiles import PROFILES, modelled_part
from tuner.simulator.fleet import Fleet
from tuner.twin.error import in_flight
from tuner.twin.stretch import Observed

MOST_RUNS = 50
_RECENT_RUNS = 12
_RUNS_SEARCHED = 200
_SET_THE_LENGTHS = ("output_tokens", "turns", "api", "extra_body")


class _PackedRun(msgspec.Struct, frozen=True):
    name: str
    records: bytes
    load: Load
    knobs: Knobs
    simulated: bool


def textbook_basis(token_ms: float) -> Basis:
    return Basis(kind="textbook", label=f"textbook server at {token_ms:g} ms a token", token_ms=token_ms)


def profile_basis(name: str) -> Basis:
    if name not in PROFILES:
        raise BadInput(f"There is no profile {name!r}. Use one of: {', '.join(PROFILES)}.", field="profile")
    return Basis(kind="profile", label=f"profile {name}", profile=name)


def file_basis(files: list[Upload], options: ReadOptions) -> Basis:
    packed, runs, notes = [], [], []
    for file in files:
        runs += (found := read_runs(file.source, name=file.name, options=options))
        if not any(run.records.ok.any() for run in found):
            raise BadInput(
                f"{file.name[:100]} has no request that succeeded, so no twin can be fitted to it. Leave it out.",
                field="records",
            )
        for number, run in enumerate(found):
            name = file.name[:100] + f", run {number + 1}" * (len(found) > 1)
            packed.append(_PackedRun(name, run.records.encode(), run.load, run.knobs, run.simulated))
            notes += run.notes
            if not run.records.ok.any():
                notes.append(f"Every request of {name} failed. The twin leaves it out, and does not predict that.")
    _check_one_model({run.model for run in runs if run.model}, field="records")
    names = tuple(file.name[:100] for file in files)
    return Basis(
        kind="file",
        label=TWIN_OF + (", ".join(names) if len(names) < 5 else f"{len(names)} files"),
        model=max(run.model for run in runs),
        notes=tuple(dict.fromkeys(notes)),
        files=names,
        file=msgspec.msgpack.encode(packed),
    )


def runs_basis(numbers: list[int]) -> Basis:
    numbers = list(dict.fromkeys(numbers))
    if not 1 <= len(numbers) <= MOST_RUNS:
        raise BadInput(f"Choose 1 to {MOST_RUNS} runs to fit a twin to.", field="runs")
    runs = [run_numbered(number) for number in numbers]
    for run in runs:
        if flaw := _why_unfit(run):
            raise BadInput(f"{run} {flaw}, so no twin can be fitted to it. Choose another.", field="runs")
    _check_one_model({run.server["model"] for run in runs if run.server and not run.scenario}, field="runs")
    named = f"run{'s' * (len(runs) > 1)} {', '.join(map(str, numbers))}" if len(runs) < 5 else f"{len(runs)} runs"
    last = runs[-1]
    spec = last.target.spec if last.target and not last.price_per_hour else last.spec  # It may have a price by now.
    return Basis(
        kind="runs",
        label=f"twin of {named}",
        model=_model_of(last),
        runs=tuple(numbers),
        price_per_hour=last.price_per_hour or spec.price_with(last.launched_knobs | last.knobs) or None,
        currency=spec.currency,
    )


def target_basis(target: Target) -> Basis:
    """Its latest runs and trials, as long as they are of the server that it is now."""
    spec, in_force = target.spec, target.spec.own_knobs or {}
    completed = target.run_set.filter(state=State.COMPLETED).for_listing()[:_RUNS_SEARCHED]
    alike = [
        run
        for run in completed
        if not _why_unfit(run)
        and (run.spec.url, run.spec.command, run.spec.launcher) == (spec.url, spec.command, spec.launcher)
        and _unmodelled(run.launched_knobs) == _unmodelled(in_force)
    ]
    if not alike:
        expired = " The records of its older runs have expired." * any(run.records_expired_at for run in completed)
        raise BadInput(
            f"{target} has no completed run, as it is set up now, to fit a twin to.{expired} "
            "Benchmark or sweep it first.",
            field="target",
        )
    runs = [run for run in alike if (_model_of(run), run.simulated) == (_model_of(alike[0]), alike[0].simulated)]
    # A twin takes its settings from its last run, which must not be a trial of other ones.
    as_it_is = next((run for run in runs if run.launched_knobs == in_force), runs[0])
    others = [run for run in runs if run != as_it_is][: _RECENT_RUNS - 1]
    return Basis(
        kind="runs",
        label=f"twin of {target}",
        model=_model_of(as_it_is),
        runs=tuple(run.pk for run in [*reversed(others), as_it_is]),
        target=target.pk,
        knobs=modelled_part(in_force | _hidden_width(as_it_is)),
        price_per_hour=spec.price_per_hour or None,  # A plan for a free target has no cost to show.
        currency=spec.currency,
    )


def observed_runs(basis: Basis) -> list[Observed]:
    if basis.kind == "runs":
        return [_observed(run_numbered(number)) for number in basis.runs]
    packed = msgspec.msgpack.decode(basis.file, type=list[_PackedRun])
    return [
        Observed(name=r.name, records=Records.decode(r.records), load=r.load, knobs=r.knobs, simulated=r.simulated)
        for r in packed
    ]


def measured_runs() -> QuerySet[Run]:
    return Run.objects.filter(what_if=None, records_expired_at=None, report__isnull=False).for_listing()


def measurement_of(workload: Workload, basis: Basis) -> Observed | None:
    """A run that sent these very prompts: of the twin's if one did, and else the latest of the same model."""
    assert workload.file
    asked = workload_work(workload)
    runs = measured_runs().filter(workload_snapshot__file__digest=workload.file.digest)
    for run in sorted(runs[:_RUNS_SEARCHED], key=lambda run: run.pk not in basis.runs):
        work = workload_work(run.workload)
        is_alike = all(work[name] == asked[name] for name in _SET_THE_LENGTHS)
        has_its_tokeniser = run.pk in basis.runs or basis.model in ("", _model_of(run))
        if is_alike and has_its_tokeniser and (run.report or {})["requests"]["ok"]:
            return _observed(run)
    return observed_runs(basis)[-1] if basis.kind == "file" else None


def _check_one_model(models: set[str], *, field: str) -> None:
    if len(models) > 1:
        raise BadInput(f"These runs are of different models ({', '.join(sorted(models))}). Choose one's.", field=field)


def _hidden_width(run: Run) -> Knobs:
    """Of a drafter that a wrapper script adds, which its command reads as 0."""
    is_hidden = run.launched_knobs.get("spec_width") == 0 and "spec_width" not in run.knobs
    return {"spec_width": run.settings["spec_width"]} if is_hidden else {}


def _observed(run: Run) -> Observed:
    report, disclosed = run.report or {}, modelled_part((run.server or {}).get("settings", {}))
    return Observed(
        name=str(run),
        records=load_records(run),
        load=run.load,
        knobs=disclosed | run.launched_knobs | _hidden_width(run) | run.knobs,
        server_metrics=report["server_metrics"],
        workload=run.workload,
        simulated=run.simulated,
        block_tokens=(report.get("prefix_cache") or {}).get("block_tokens"),
        power=(in_flight(report), report["energy"]["mean_watts"]) if report.get("energy") else None,
    )


def _why_unfit(run: Run) -> str:
    if not run.report:
        return f"is {run.state} and has no figures"
    if run.records_expired_at:
        return f"has records that expired on {run.records_expired_at:%Y-%m-%d}"
    if not run.report["requests"]["ok"]:
        return "has no request that succeeded"
    if run.is_glimpse:
        return "did not wait for its replies"
    if warns(run.report, "client_limited", "client_delayed"):
        return "timed its load generator more than the server"
    if warns(run.report, "tpot_unmeasured"):
        return "got its replies all at once, which does not show how long a step takes"
    if run.scenario and (run.scenario["changed"] or msgspec.convert(run.scenario["fleet"], Fleet) != Fleet()):
        return "simulates more than one plain server"
    return ""


def _unmodelled(knobs: Knobs) -> dict[str, Any]:
    """Such as quantization: with another value it is another engine. The method follows the speculation's width."""
    ignored = {*modelled_part(knobs), "spec_method"}
    return {name: value for name, value in knobs.items() if name not in ignored}


def _model_of(run: Run) -> str:
    return str((run.server or {}).get("model", ""))
