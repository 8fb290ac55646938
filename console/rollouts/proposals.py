"""Changes that wait for approval."""

from typing import Any

import msgspec
from django.db import transaction
from msgspec.structs import replace

from benchmarks.engines.knobs import Knobs, engine_part, format_knobs
from benchmarks.errors import BadInput, CannotMeasure, blaming
from benchmarks.options import assignments, options_of
from benchmarks.reports.objectives import MET
from benchmarks.reports.wording import format_rate
from benchmarks.slo import Slo, parse_slo
from benchmarks.vllm_plugin import ADMISSION_KNOBS
from benchmarks.workloads.spec import Load, Workload
from console.accounts.roles import current_actor
from console.choices.models import Choice
from console.choices.selectors import choice_numbered
from console.jobs.launch import Launch
from console.rollouts.commands import forget_secrets, store_secrets, typed_base
from console.rollouts.models import Decision, Outcome, Proposal, Rollout, Watch
from console.rollouts.requests import RolloutRequest
from console.rollouts.selectors import new_admission_limits
from console.rollouts.services import DEFAULT_WATCH_S, check_rollout, start_rollout
from console.rollouts.winners import is_switch, why_held, winning_change
from console.runs.requests import LoadRequest, fresh_seed
from console.runs.services import Notify, resolve_workload
from console.slos.models import slo_named
from console.studies.models import Study
from console.studies.services import study_numbered
from console.targets.launchers import handover_of
from console.targets.models import Target
from console.targets.selectors import measured_peak_rps, target_named

_TRAFFIC_WARMUP_S = 30.0


def resolve_rollout(request: RolloutRequest, notify: Notify | None = None) -> dict[str, Any]:
    """The arguments of `propose` and of `start_rollout`, with every default applied."""
    if not request.target:
        raise BadInput("No target was given. Give --target NAME; `tailtuner target list` shows them.", field="target")
    with blaming("target"):
        target = target_named(request.target)
    if request.wait_s is not None and not target.spec.launcher.kubernetes:
        raise BadInput(f"{target} is no Deployment, so it has no owner to wait for. Leave out --wait.", field="wait_s")
    change = _asked_change(request, target)
    study = change["study"]
    with blaming("changes"):
        change["changes"] |= target.spec.engine.parse_assignments(assignments(request.knobs))
    watch = Watch.TRAFFIC if request.real_traffic else Watch.PROBE
    if request.real_traffic:
        _refuse_ignored(request, "--real-traffic sends no load. Leave out {}.", "duration_s", "warmup_s")
        workload, load = Workload(), traffic_watch(request.load.duration_s, request.given.get("warmup_s"))
    elif study and request.load.replays_trace and not request.trace:
        remedy = "Leave out {}, or give a load of your own with --rate, --concurrency or --trace."
        _refuse_ignored(request, f"The watch repeats the load and workload of {study}. {remedy}", "duration_s")
        workload, load = study.workload, watch_for_winner(study, watch, request.load.duration_s)
    else:
        load = request.load_for(workload := resolve_workload(request, notify))
    guard = {"slo": slo_named(request.slo) or (study.slo if study else ()), "watch": watch, "wait_s": request.wait_s}
    return change | {"workload": workload, "load": load} | guard


def propose(
    *,
    target: Target,
    changes: Knobs,
    base: Launch | None = None,
    secrets: dict[str, str] | None = None,
    slo: Slo,
    workload: Workload,
    load: Load,
    watch: str,
    study: Study | None = None,
    choice: Choice | None = None,
    needs_admin: bool = False,
    wait_s: float | None = None,
    created_by: str,
) -> Proposal:
    change = replace(base or Launch(), knobs=changes)
    check_rollout(target=target, change=change, slo=slo, workload=workload, load=load, watch=watch)
    with transaction.atomic():
        store_secrets(target, secrets or {})
        proposal = Proposal.objects.create(
            target=target,
            changes=changes,
            base=change.base,
            study=study,
            choice=choice,
            needs_admin=needs_admin and not current_actor().is_admin,
            slo_specs=list(map(str, slo)),
            workload_snapshot=msgspec.to_builtins(replace(workload, data=None)),
            load_snapshot=msgspec.to_builtins(load),
            watch=watch,
            wait_s=wait_s,
            created_by=created_by,
        )
        for older in target.proposals.filter(decision=Decision.OPEN, created_by=created_by).exclude(pk=proposal.pk):
            _decide(older, Decision.SUPERSEDED, by=created_by)
    return proposal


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
    if not gain and (capacity := findings.get("capacity")) and findings["best"] != findings["baseline"]:
        # The baseline was not measured at its best load, so only the search's model can show a gain.
        gain = {
            "exceeds_noise": capacity["baseline_value"] is not None
            and capacity["interval"][0] > capacity["baseline_value"]
        }
    return bool(gain and not gain["exceeds_noise"] and before and before["within_slo"])


def traffic_watch(duration_s: float | None, warmup_s: float | None = None) -> Load:
    watch_s = duration_s or DEFAULT_WATCH_S
    return Load(duration_s=watch_s, warmup_s=min(_TRAFFIC_WARMUP_S, watch_s / 4) if warmup_s is None else warmup_s)


def watch_for_winner(study: Study, watch: str, duration_s: float | None) -> Load:
    """Synthetic load is the highest at which the winner was proved, or else that at which it was confirmed."""
    if watch == Watch.TRAFFIC:
        return traffic_watch(duration_s)
    trial = study.trial_named("proved") or study.best
    assert trial
    load, e2e_ms = replace(trial.load, seed=fresh_seed()), (trial.report or {}).get("e2e_ms")
    if e2e_ms and load.duration_s and not load.replays_trace:  # The trial may have taken over a full server.
        load = replace(load, warmup_s=max(load.warmup_s, round(e2e_ms["p95"] / 1000)))
    return replace(load, duration_s=duration_s, requests=None) if duration_s else load


def propose_winner(
    study: Study, *, target: Target, watch: str, duration_s: float | None = None, admits: bool = False, created_by: str
) -> Proposal:
    """The target can be another than the study's, as when a staging copy was tuned."""
    changes, admission = winning_knobs(study), (study.findings or {}).get("admission") or {}
    changes |= {name: admission[name] for name in ADMISSION_KNOBS if admits and name in admission}
    return propose(
        target=target, changes=changes, study=study, created_by=created_by, **_guard(study, watch, duration_s)
    )


def propose_choice(
    choice: Choice, *, target: Target, watch: str, duration_s: float | None = None, created_by: str
) -> Proposal:
    change = winning_change(choice, target)
    return propose(**change, created_by=created_by, **_guard(change["study"], watch, duration_s))


def approve(proposal: Proposal, *, by: str, inline: bool = False) -> Rollout:
    with transaction.atomic():
        _decide(proposal, Decision.APPROVED, by=by)
        target, slo = Target.objects.get(pk=proposal.target_id), parse_slo(proposal.slo_specs)
        if proposal.change.command and target.history.filter(since__gt=proposal.created_at).exists():
            raise BadInput(
                f"{target} has been changed since {proposal}, whose command would undo that. Propose it again."
            )
        names = ("changes", "workload", "load", "watch", "study", "choice", "needs_admin")
        same: dict[str, Any] = {name: getattr(proposal, name) for name in names} | {"base": proposal.change}
        same["wait_s"] = proposal.longest_wait_s
        proposal.rollout = rollout = start_rollout(target=target, slo=slo, **same, created_by=by, inline=inline)
        proposal.save(update_fields=["rollout"])
    return rollout


def approve_by_policy(proposal: Proposal, *, by: str, frozen_because: str = "", inline: bool = False) -> Rollout | None:
    """Leaves it open for a person, with the reason, unless its evidence is sound and changes are not frozen."""
    try:
        if not (hold := frozen_because or _doubt(proposal)):
            return approve(proposal, by=by, inline=inline)
    except (BadInput, CannotMeasure) as error:
        hold = str(error)
    proposal.refresh_from_db()
    proposal.held_because = hold
    proposal.save(update_fields=["held_because"])
    return None


@transaction.atomic
def reject(proposal: Proposal, *, by: str) -> None:
    _decide(proposal, Decision.REJECTED, by=by)


def _asked_change(request: RolloutRequest, target: Target) -> dict[str, Any]:
    if request.choice:
        if other := next((name for name in ("study", "launch", "image") if getattr(request, name)), None):
            raise BadInput(f"A choice's winner has its own command, image and knobs. Leave out --{other}.", field=other)
        with blaming("choice"):
            return winning_change(choice_numbered(request.choice), target)
    study = study_numbered(request.study) if request.study else None
    base, secrets = typed_base(target, request.launch.strip(), request.image.strip())
    changes = base.knobs | (winning_knobs(study) if study else {})
    return {"target": target, "changes": changes, "base": base, "secrets": secrets, "study": study}


def _guard(study: Study, watch: str, duration_s: float | None) -> dict[str, Any]:
    load = watch_for_winner(study, watch, duration_s)
    return {"slo": study.slo, "workload": study.workload, "load": load, "watch": watch}


def _refuse_ignored(request: RolloutRequest, message: str, *heeded: str) -> None:
    unheeded = (each for name, each in options_of(LoadRequest).items() if name not in ("slo", *heeded))
    if ignored := [each for each in unheeded if request.given.get(each.name, False) is not False]:
        raise BadInput(message.format(", ".join(each.flag or each.name for each in ignored)), field=ignored[0].name)


def _doubt(proposal: Proposal) -> str:
    study, target = proposal.study, proposal.target
    if not study or not study.findings:
        return "No study bears it out."
    if handover := handover_of(target, proposal.launch):
        return f"{handover['owner']} owns {target}, so a person must commit the change."
    if (choice := proposal.choice) and (why := why_held(choice, target, proposal.launch)):
        return why
    if not (choice or target.spec.has_base(proposal.launch)):
        return "Nobody has compared the answers of its command or image with those of the one in force."
    if study.simulated and not target.spec.is_emulator:
        return f"{study} was simulated."
    if why := _why_unsafe(study, study.findings, target):
        return f"{study} is not safe to apply unseen. {why}"
    if limits := new_admission_limits(target, proposal.launch):
        return f"{format_knobs(limits)} turns callers away, so it is never applied unseen."
    if gains_only_noise(study) and not (choice and is_switch(choice, target, proposal.launch)):
        return f"The gain in {study} is within the noise, so it may not be worth a change."
    recent = target.rollout_set.exclude(outcome="").first()
    if recent and recent.outcome == Outcome.PAUSED and target.spec.has(recent.after):
        return f"{recent} is waiting for a decision."
    if recent and recent.outcome == Outcome.ROLLED_BACK and target.spec.whole(recent.after) == proposal.launch:
        return f"{recent} tried these settings, and was rolled back."
    return ""


def _why_unsafe(study: Study, findings: dict[str, Any], target: Target) -> str:
    """The peak is that of the target to be changed, as it is now. The study may have known only its staging copy's."""
    if findings.get("needs_a_person", not findings["safe_to_automate"]):
        return " ".join(each["message"] for each in findings["warnings"]) or "Its verdict is not met."
    if "needs_a_person" not in findings or (study.best and (study.best.report or {}).get("verdict") == MET):
        return ""
    if not (proved_rps := findings.get("proved_rps")):
        return "Its verdict is not met, and it proved no rate of open traffic."
    if (peak_rps := measured_peak_rps(target)) is None:
        return f"Its verdict is not met, and the peak of {target} is not known. That takes a day of monitoring."
    if proved_rps < peak_rps:
        return f"It proved {format_rate(proved_rps)}, and {target} has had {format_rate(peak_rps)}."
    return ""


def _decide(proposal: Proposal, decision: Decision, *, by: str) -> None:
    if (now := Proposal.objects.select_for_update().get(pk=proposal.pk).decision) != Decision.OPEN:
        raise BadInput(f"{proposal} is {now} already.")
    proposal.decision, proposal.decided_by = decision, by
    proposal.save(update_fields=["decision", "decided_by"])
    if decision != Decision.APPROVED:
        forget_secrets(proposal.target, proposal.change.command)
