"""What a what-if's form starts with, when a link names a target, a run or an earlier what-if.

Among the values, "notice" says what could not be carried over.
"""

import msgspec

from benchmarks.options import changed_in
from benchmarks.workloads.spec import Load, Workload
from console.jobs.models import State
from console.runs.models import LoadJob, Run
from console.runs.prefills import Values as Values
from console.runs.prefills import like_load
from console.slos.models import StoredSlo
from console.targets.models import Target
from console.whatif.models import WhatIf
from console.whatif.question import Basis, Capacity, ScenarioFile
from console.workloads.forms import LENGTH_FIELDS
from console.workloads.models import StoredWorkload
from tuner.policies.settings import format_setting


def for_target(target: Target | None) -> Values:
    """Its latest run's question. With no target named, that of the target that was measured last."""
    runs = Run.objects.filter(state=State.COMPLETED, report__isnull=False).exclude(target=None).for_listing()
    if run := (runs.filter(target=target) if target else runs).first():
        return _like_measured(run) | {"source": "target", "target": run.target_id}
    return {"source": "target" if target else "profile"}


def for_run(run: Run) -> Values:
    if what_if := WhatIf.objects.filter(run=run).first():
        return for_what_if(what_if)
    return _like_measured(run) | {"source": "runs", "runs": [run]}


def for_what_if(what_if: WhatIf) -> Values:
    question, basis, workload = what_if.question, what_if.basis, what_if.workload
    values = (_engine(basis) if basis else {}) | {name: format_setting(value) for name, value in what_if.knobs.items()}
    if isinstance(question, ScenarioFile):
        if workload.file and not _stored(workload):
            values["notice"] = f"{workload.file.name} is not a stored workload. Add it as one, to use it again."
        return values | msgspec.structs.asdict(question) | {"trace": _stored(workload)}
    changed = changed_in(question.fleet) | changed_in(question.policies)
    values |= _traffic(workload, question.load, what_if.run) | _slo(what_if)
    values |= {name: format_setting(value) for name, value in changed.items()}
    if isinstance(question, Capacity):
        values |= {"question": "capacity", "price_per_hour": question.price_per_hour, "spare": question.spare}
    return values


def _like_measured(run: Run) -> Values:
    """The form keeps its own duration, since a measurement's is too short to be worth simulating."""
    values = _traffic(run.workload, run.load, run) | _slo(run)
    forms_own = ("duration_s", "requests", "warmup_s", "seed")
    return {name: value for name, value in values.items() if name not in forms_own}


def _traffic(workload: Workload, load: Load, run: Run | None) -> Values:
    stored = _stored(workload)
    values = like_load(load) | {"workload": stored} | {name: getattr(workload, name) for name in LENGTH_FIELDS}
    if stored or not (workload.file or (run and run.imported_from)):
        return values
    remedy = "To simulate those very requests, store their trace or records as a workload, and choose it."
    if not run or not run.report or not (ok := run.report["requests"]["ok"]):
        return values | {"notice": f"The form does not have the earlier lengths. {remedy}"}
    values |= {name: max(round(run.report[name] / ok), 1) for name in ("prompt_tokens", "output_tokens")}
    values |= {"turns": "", "think_time": ""}  # The mean prompt holds the history already.
    if load.replays_trace or run.report.get("sessions"):
        values |= like_load(Load(rate_rps=float(f"{run.report['offered_rps'] or 1:.3g}")))
    return values | {"notice": f"The form has the mean lengths of {run}, which flatter the tail. {remedy}"}


def _engine(basis: Basis) -> Values:
    values: Values = {"source": "target" if basis.target else basis.kind, "target": basis.target}
    values |= {"runs": list(Run.objects.filter(pk__in=basis.runs).for_listing()), "profile": basis.profile}
    return values | ({"token_ms": basis.token_ms} if basis.token_ms else {})


def _stored(workload: Workload) -> StoredWorkload | None:
    if workload.file:
        return StoredWorkload.objects.filter(file__digest=workload.file.digest).first()
    stored = StoredWorkload.objects.filter(name=workload.name).first()
    return stored if stored and stored.workload == workload else None


def _slo(job: LoadJob) -> Values:
    stored = next((each for each in StoredSlo.objects.all() if each.slo == job.slo), None)
    return {"slo": stored, "objectives": ", ".join(job.slo_specs)}
