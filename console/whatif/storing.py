"""Stores a simulation as an ordinary run."""

from typing import Any

import msgspec
from django.utils import timezone

from benchmarks.errors import BadInput, Stopped
from benchmarks.reports.conditions import Conditions
from benchmarks.server_info import ServerInfo
from console.jobs.claims import Claim
from console.jobs.models import State
from console.runs.models import Run
from console.runs.records import chunks_of
from console.runs.reporting import report_fields
from console.whatif.engines import SimulatedEngine
from console.whatif.models import WhatIf
from console.whatif.policies import changed_in, written
from tuner.simulator.scenario import Scenario
from tuner.simulator.simulation import Result


def store_run(what_if: WhatIf, claim: Claim, scenario: Scenario, engine: SimulatedEngine, result: Result) -> None:
    was_stopped = result.conditions.stopped_at_s is not None
    replicas, label = scenario.fleet.replicas, engine.basis.label
    run = Run(
        **what_if.snapshot_fields(),
        state=State.STOPPED if was_stopped else State.COMPLETED,
        inline=True,
        load_snapshot=msgspec.to_builtins(scenario.load),
        knobs=engine.knobs,
        server=msgspec.to_builtins(ServerInfo(model=engine.basis.model or label, engine="simulator")),
        started_at=what_if.started_at,
    )
    run.target_snapshot = what_if.target_snapshot | {
        "name": f"{label}, on {replicas:,} replicas" if replicas > 1 else label
    }
    fields = report_fields(run, _known_part(result.conditions, engine), result.records)
    if not fields["report"] or not fields["report"]["requests"]["sent"]:
        if was_stopped:
            raise Stopped
        raise BadInput("No request was due in the window. Raise the rate or the duration, or shorten the warm-up.")
    report = result.added_to(fields["report"])
    report["warnings"] += engine.warnings(scenario.settings, result.records, report)
    fields["report"] = report | {"scenario": _described(scenario, engine), "twin": what_if.twin}
    for name, value in fields.items():
        setattr(run, name, value)
    chunks = chunks_of(run, result.records)

    def store() -> None:
        run.ended_at = timezone.now()
        run.save()
        for chunk in chunks:
            chunk.save()
        claim.save(what_if, run=run)

    claim.write(store)


def _known_part(conditions: Conditions, engine: SimulatedEngine) -> Conditions:
    if engine.has_kv_limit:
        return conditions
    samples = [{name: each[name] for name in each if name != "kv_usage"} for each in conditions.server_samples]
    return msgspec.structs.replace(conditions, server_samples=samples)


def _described(scenario: Scenario, engine: SimulatedEngine) -> dict[str, Any]:
    changed = changed_in(scenario.fleet) | changed_in(scenario.policies)
    return {
        "engine": engine.basis.label,
        **{name: msgspec.to_builtins(getattr(scenario, name)) for name in ("profile", "fleet", "policies")},
        "settings": engine.knobs,
        "inferred": engine.inferred,
        "changed": {name: written(value) for name, value in changed.items() if name not in ("replicas", "batching")},
    }
