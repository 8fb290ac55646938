"""Starting rollouts, and deciding those that paused."""

from typing import Unpack

import msgspec
from django.db import transaction

from benchmarks.engines.command import Command
from benchmarks.engines.knobs import Knobs, engine_part
from benchmarks.errors import BadInput, blaming
from benchmarks.monitoring.histograms import check_shown
from benchmarks.slo import Slo
from benchmarks.workloads.spec import Load, Workload
from console.accounts.roles import current_actor
from console.audit.services import record
from console.choices.models import Choice
from console.core.database.models import finder
from console.jobs.launch import Launch
from console.jobs.models import ACTIVE_STATES
from console.jobs.services import Owner, end_vanished, requeue, submit
from console.rollouts.commands import check_base, store_secrets
from console.rollouts.models import Outcome, Rollout, Step, Watch, changed
from console.rollouts.selectors import awaits_decision
from console.runs.services import load_job_fields
from console.studies.models import Study
from console.targets.history import last_good, last_judged, note_return, settle_trial
from console.targets.launchers import refresh_launch, with_config
from console.targets.models import LAUNCH_FIELDS, Setting, Standing, Target
from console.targets.services import check_operators_knobs, require_managed
from console.workloads.services import with_data

DEFAULT_WATCH_S = 600.0  # Of real traffic, and of a long trace that a form gives no end.

rollout_numbered = finder(Rollout, "pk", "There is no rollout {}. The console's Rollouts page lists them.")


def check_rollout(*, target: Target, change: Launch, slo: Slo, workload: Workload, load: Load, watch: str) -> None:
    require_managed(target)
    changes = change.knobs
    if changes != engine_part(changes):
        raise BadInput("Concurrency and rate belong to the load, not to the server. Leave them out.", field="changes")
    for name, value in changes.items():
        target.spec.engine.knob(name).parse(value)
    refresh_launch(target)
    spec = target.spec.launching(changed(target, change))
    check_base(target, spec.launch)
    with blaming("changes"):
        spec.engine.require_settable(spec.command or Command(()), changes)
        spec.require_enough_gpus({})
    named = spec.own_knobs or spec.knobs
    sizes = [int(named[name]) for name in ("max_num_seqs", "max_num_batched_tokens") if name in named]
    if target.live_rollouts and spec.engine.batch_must_fit_budget and sizes != sorted(sizes):  # Live, it would serve.
        raise BadInput(
            "The server would not start again with max_num_batched_tokens below max_num_seqs. Lower that too.",
            field="changes",
        )
    if not current_actor().is_admin:
        check_operators_knobs(target.spec, changes.items(), field="changes")
    if not slo:
        raise BadInput("A rollout needs an SLO to guard, such as e2e:p99<=2s. Give one.", field="slo")
    if watch == Watch.PROBE:
        workload.check()
        load.check(with_data(workload))
    else:
        check_shown(slo)
        if not load.duration_s:
            raise BadInput("Real traffic is watched for a time. Give a duration, such as 10m.", field="duration_s")
        Load(concurrency=1, duration_s=load.duration_s, warmup_s=load.warmup_s).check(Workload())


def start_rollout(
    *,
    target: Target,
    changes: Knobs,
    base: Launch | None = None,
    secrets: dict[str, str] | None = None,
    slo: Slo,
    workload: Workload,
    load: Load,
    watch: str = Watch.PROBE,
    study: Study | None = None,
    choice: Choice | None = None,
    needs_admin: bool = False,
    wait_s: float | None = None,
    **owner: Unpack[Owner],
) -> Rollout:
    """`base` has a new command or image, which only an admin may have given, and `secrets` are that command's."""
    if needs_admin and not current_actor().is_admin:
        raise BadInput(f"Only an admin may bring a command or an image from another machine to {target}. Ask one.")
    change = msgspec.structs.replace(base or Launch(), knobs=changes)
    check_rollout(target=target, change=change, slo=slo, workload=workload, load=load, watch=watch)
    rollout = Rollout(**load_job_fields(target, slo, workload), watch=watch, study=study, choice=choice, **owner)
    rollout.wait_s = wait_s
    return _submitted(rollout, target, changed(target, change), load, secrets or {})


def return_to(setting: Setting, **owner: Unpack[Owner]) -> Rollout:
    """An undo must not wait for a verdict, so it only checks that the server gives tokens."""
    target = setting.target
    require_managed(target)
    for name in setting.knobs:
        target.spec.engine.knob(name)
    rollout = Rollout(**load_job_fields(target, (), Workload()), watch=Watch.NONE, **owner)
    return _submitted(rollout, target, setting.launch, Load(), {})


def settle(rollout: Rollout, target: Target, outcome: Outcome, reason: str) -> None:
    """Applies the outcome to the target, inside a transaction. A crash before this falls back to the old settings."""
    target.refresh_from_db()
    if outcome == Outcome.ROLLED_BACK:
        note_return(target, rollout.good, why=f"{rollout} was rolled back", link=rollout.get_absolute_url())
    elif outcome == Outcome.PROMOTED:
        earlier = last_judged(target, rollout.after)
        is_good = rollout.watch != Watch.NONE or (earlier and earlier.standing == Standing.GOOD)
        settle_trial(target, Standing.GOOD if is_good else Standing.UNWATCHED)
    if not rollout.handover:  # Else it has what its owners last wrote.
        target.take(rollout.good if outcome == Outcome.ROLLED_BACK else rollout.after)
        target.save(update_fields=LAUNCH_FIELDS)
    rollout.conclude(outcome, reason)


def promote(rollout: Rollout, *, by: str) -> None:
    with transaction.atomic():
        settle(rollout, _undecided_target(rollout), Outcome.PROMOTED, f"Promoted by {by}. {rollout.reason}")


def roll_back(rollout: Rollout, *, by: str, inline: bool = False) -> None:
    if rollout.handover and awaits_decision(rollout):
        raise BadInput(
            f"{rollout.handover['owner']} owns {rollout.spec.name}, so tailtuner cannot roll it back. Revert the "
            f"change there, and {rollout} then counts as rolled back."
        )
    _go_on(rollout, Step.ROLLING_BACK, f"Rolled back by {by}. {rollout.reason}", inline=inline)


def watch_again(rollout: Rollout, *, inline: bool = False) -> None:
    if rollout.target and awaits_decision(rollout) and not rollout.target.spec.has(rollout.after):
        raise BadInput(f"The owners of {rollout.target} have changed more since. Start a new rollout, with no change.")
    _go_on(rollout, Step.WATCHING, rollout.reason * (rollout.outcome == Outcome.REVERT_NEEDED), inline=inline)


def _submitted(rollout: Rollout, target: Target, launch: Launch, load: Load, secrets: dict[str, str]) -> Rollout:
    end_vanished()
    rollout.plan(target.spec.launch, with_config(target, launch), with_config(target, last_good(target)))
    with transaction.atomic():
        Target.objects.select_for_update().get(pk=target.pk)
        if other := target.rollout_set.filter(state__in=ACTIVE_STATES).first():
            doing, effect = ("guarding a change to", "") if other.handover else ("changing", ", which rolls it back")
            raise BadInput(f"{other} is {doing} {target} now. Wait for it, or stop it{effect}.")
        store_secrets(target, secrets)
        rollout.load_snapshot = msgspec.to_builtins(load)
        rollout.sealed_secrets = ""  # It uses the target's own.
        submit(rollout)
        if not rollout.after.has_base_of(rollout.before):  # It will have run, even if it is rolled back.
            old, new = ({"command": str(each.command), "image": each.image} for each in (rollout.before, rollout.after))
            record("planned", rollout, before=old, after=new)
        return rollout


def _undecided_target(rollout: Rollout) -> Target:
    target = Target.objects.select_for_update().filter(pk=rollout.target_id or 0).first()
    rollout.refresh_from_db()
    if not target or not awaits_decision(rollout):
        raise BadInput(f"{rollout} is not waiting for a decision. Start a new one, or return to earlier settings.")
    return target


def _go_on(rollout: Rollout, step: Step, reason: str, *, inline: bool) -> None:
    with transaction.atomic():
        _undecided_target(rollout)
        rollout.step, rollout.outcome, rollout.reason = step, "", reason
        rollout.save(update_fields=["step", "outcome", "reason"])
        requeue(rollout, inline=inline)
