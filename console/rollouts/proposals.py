"""Changes that wait for approval."""

from typing import Any

import msgspec
from django.db import transaction
from msgspec.structs import replace

from benchmarks.engines.knobs import Knobs, engine_part
from benchmarks.errors import BadInput, blaming
from benchmarks.options import assignments, options_of
from benchmarks.slo import Slo, parse_slo
from benchmarks.workloads.spec import Load, Workload
from console.rollouts.models import Decision, Outcome, Proposal, Rollout, Watch
from console.rollouts.requests import RolloutRequest
from console.rollouts.services import DEFAULT_WATCH_S, check_rollout, start_rollout
from console.runs.requests import LoadRequest, fresh_seed
from console.runs.services import Notify, resolve_workload
from console.slos.models import slo_named
from console.studies.models import Study
from console.studies.services import study_numbered
from console.targets.models import Target
from console.targets.selectors import target_named

_TRAFFIC_WARMUP_S = 30.0


def resolve_rollout(request: RolloutRequest, notify: Notify | None = None) -> dict[str, Any]:
    """The arguments of `propose` and of `start_rollout`, with every default applied."""
    if not request.target:
        raise BadInput("No target was given. Give --target NAME; `tailtuner target list` shows them.", field="target")
    with blaming("target"):
        target = target_named(request.target)
    study = study_numbered(request.study) if request.study else None
    changes = winning_knobs(study) if study else {}
    with blaming("changes"):
        changes |= target.spec.engine.parse_assignments(assignments(request.knobs))
    watch = Watch.TRAFFIC if request.real_traffic else Watch.PROBE
    if request.real_traffic:
        _refuse_ignored(request, "--real-traffic sends no load. Leave out {}.", "duration_s", "warmup_s")
        workload, load = Workload(), traffic_watch(request.load.duration_s, request.given.get("warmup_s"))
    elif study and request.load.replays_trace and not request.trace:
        remedy = "Leave out {}, or give a load of your own with --rate, --concurrency or --trace."
        _refuse_ignored(request, f"The probe repeats the load and workload of {study}. {remedy}", "duration_s")
        workload, load = study.workload, watch_for_winner(study, watch, request.load.duration_s)
    else:
        load = request.load_for(workload := resolve_workload(request, notify))
    guard = {"slo": slo_named(request.slo) or (study.slo if study else ()), "watch": watch, "study": study}
    return {"target": target, "changes": changes, "workload": workload, "load": load} | guard


def propose(
    *,
    target: Target,
    changes: Knobs,
    slo: Slo,
    workload: Workload,
    load: Load,
    watch: str,
    study: Study | None = None,
    created_by: str,
) -> Proposal:
    check_rollout(target=target, changes=changes, slo=slo, workload=workload, load=load, watch=watch)
    with transaction.atomic():
        for older in target.proposals.filter(decision=Decision.OPEN, created_by=created_by):
            _decide(older, Decision.SUPERSEDED, by=created_by)
        return Proposal.objects.create(
            target=target,
            changes=changes,
            study=study,
            slo_specs=list(map(str, slo)),
            workload_snapshot=msgspec.to_builtins(replace(workload, data=None)),
            load_snapshot=msgspec.to_builtins(load),
            watch=watch,
            created_by=created_by,
        )


def winning_knobs(study: Study) -> Knobs:
    if study.is_sweep:
        raise BadInput(f"{study} is a sweep, which has no winner to roll out. Choose another study.", field="study")
    if study.is_active or not study.best:
        remedy = "Wait for its end" if study.is_active else "Tune with a larger budget or a looser SLO"
        raise BadInput(f"{study} has no winner to roll out. {remedy}, or choose another study.", field="study")
    if not (knobs := engine_part(study.best.knobs)):
        raise BadInput(f"{study} tuned only the load, so it has no server settings to roll out.", field="study")
    return knobs


def gains_only_noise(study: Study) -> bool:
    """Not so if the settings in force missed the SLO, since then any winner is a gain."""
    findings, before = study.findings or {}, study.baseline and study.baseline.report
    gain = findings.get("gain_from_engine") or findings.get("gain")
    return bool(gain and not gain["exceeds_noise"] and before and before["within_slo"])


def traffic_watch(duration_s: float | None, warmup_s: float | None = None) -> Load:
    watch_s = duration_s or DEFAULT_WATCH_S
    return Load(duration_s=watch_s, warmup_s=min(_TRAFFIC_WARMUP_S, watch_s / 4) if warmup_s is None else warmup_s)


def watch_for_winner(study: Study, watch: str, duration_s: float | None) -> Load:
    """A probe repeats the load at which the winner was confirmed."""
    assert study.best
    if watch == Watch.TRAFFIC:
        return traffic_watch(duration_s)
    load = replace(study.best.load, seed=fresh_seed())
    return replace(load, duration_s=duration_s, requests=None) if duration_s else load


def propose_winner(
    study: Study, *, target: Target, watch: str, duration_s: float | None = None, created_by: str
) -> Proposal:
    """The target can be another than the study's, as when a staging twin was tuned."""
    changes = winning_knobs(study)
    guard: Any = {"slo": study.slo, "workload": study.workload, "load": watch_for_winner(study, watch, duration_s)}
    return propose(target=target, changes=changes, watch=watch, study=study, created_by=created_by, **guard)


def approve(proposal: Proposal, *, by: str, inline: bool = False) -> Rollout:
    with transaction.atomic():
        _decide(proposal, Decision.APPROVED, by=by)
        target, slo = Target.objects.get(pk=proposal.target_id), parse_slo(proposal.slo_specs)
        same = {name: getattr(proposal, name) for name in ("changes", "workload", "load", "watch", "study")}
        proposal.rollout = rollout = start_rollout(target=target, slo=slo, **same, created_by=by, inline=inline)
        proposal.save(update_fields=["rollout"])
    return rollout


def approve_by_policy(proposal: Proposal, *, by: str, frozen_because: str = "", inline: bool = False) -> Rollout | None:
    """Leaves it open for a person, with the reason, unless its evidence is sound and changes are not frozen."""
    try:
        if not (hold := frozen_because or _doubt(proposal)):
            return approve(proposal, by=by, inline=inline)
    except BadInput as error:
        hold = str(error)
    proposal.refresh_from_db()
    proposal.held_because = hold
    proposal.save(update_fields=["held_because"])
    return None


@transaction.atomic
def reject(proposal: Proposal, *, by: str) -> None:
    _decide(proposal, Decision.REJECTED, by=by)


def _refuse_ignored(request: RolloutRequest, message: str, *heeded: str) -> None:
    unheeded = (each for name, each in options_of(LoadRequest).items() if name not in ("slo", *heeded))
    if ignored := [each for each in unheeded if request.given.get(each.name, False) is not False]:
        raise BadInput(message.format(", ".join(each.flag or each.name for each in ignored)), field=ignored[0].name)


def _doubt(proposal: Proposal) -> str:
    study, target = proposal.study, proposal.target
    if not study or not study.findings:
        return "No study bears it out."
    if study.simulated and not target.spec.is_emulator:
        return f"{study} was simulated."
    if not study.findings["safe_to_automate"]:
        warnings = " ".join(each["message"] for each in study.findings["warnings"])
        return f"{study} is not safe to apply unseen. {warnings or 'Its verdict is not met.'}"
    if gains_only_noise(study):
        return f"The gain in {study} is within the noise, so it may not be worth a restart."
    recent = target.rollout_set.exclude(outcome="").first()
    if recent and recent.outcome == Outcome.PAUSED and recent.after_knobs == target.knobs:
        return f"{recent} is waiting for a decision."
    if recent and recent.outcome == Outcome.ROLLED_BACK and recent.after_knobs == target.knobs | proposal.changes:
        return f"{recent} tried these settings, and was rolled back."
    return ""


def _decide(proposal: Proposal, decision: Decision, *, by: str) -> None:
    if (now := Proposal.objects.select_for_update().get(pk=proposal.pk).decision) != Decision.OPEN:
        raise BadInput(f"{proposal} is {now} already.")
    proposal.decision, proposal.decided_by = decision, by
    proposal.save(update_fields=["decision", "decided_by"])
