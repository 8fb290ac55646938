"""Making, changing, pausing and removing schedules."""

from dataclasses import dataclass
from typing import Any

import msgspec
from django.contrib.auth.models import User
from django.db import transaction
from django.utils import timezone

from benchmarks.errors import BadInput
from benchmarks.monitoring.histograms import check_shown
from benchmarks.workloads.spec import MAX_DURATION_S
from console.accounts.roles import Role, command_line_actor, current_actor
from console.choices.services import planned_choice
from console.core.database.models import finder
from console.core.names import check_choice, checked_name
from console.core.secrets import Secrets
from console.rollouts.models import Watch
from console.runs.models import Run
from console.runs.services import check_run
from console.schedules import notifications, windows
from console.schedules.baselines import check_baseline
from console.schedules.job import ScheduledJob
from console.schedules.models import Notify, Schedule, Stage, Winner
from console.schedules.timing import Timing
from console.studies.services import planned_study
from console.targets.models import Target
from console.targets.selectors import target_named
from console.targets.services import require_managed

_ONLY_ON_THE_TARGET = {"url", "command", "ca_pem", "declared_knobs"}

schedule_named = finder(Schedule, "name", "There is no schedule {!r}. List them with: tailtuner schedule list")


@dataclass(frozen=True)
class Policy:
    """What is done with each result."""

    notify: str = Notify.CHANGES
    publishes: bool = False
    winner: str = Winner.KEEP
    rollout_target: Target | None = None  # None: the one that is tuned.
    watch: str = Watch.PROBE
    watch_s: float | None = None

    @classmethod
    def of(cls, asked: Any) -> "Policy":
        """From flags or an API body, which use the same names."""
        to = None if asked.to is None else target_named(asked.to)
        watch = Watch.TRAFFIC if asked.real_traffic else Watch.PROBE
        return cls(asked.notify, asked.publish, asked.winner, to, watch, asked.watch_s)


def save_schedule(
    name: str,
    *,
    cron: str,
    time_zone: str = "UTC",
    window: str = "",
    policy: Policy | None = None,
    job: ScheduledJob | None = None,
    target: Target | None = None,
    replace: bool = True,
) -> Schedule:
    """Creates it, or changes the one of that name, whose history stays. With no `job`, it keeps the one it has.

    `job` and `target` come together, as in `ScheduledJob.of(target=target, ...)`. Whoever saves becomes the author.
    """
    name = checked_name(name)
    timing, now = Timing(cron, time_zone, window), timezone.now()
    first_at = timing.next_three(now)[0]
    with transaction.atomic():
        schedule = Schedule.objects.select_for_update().filter(name=name).first() or Schedule(name=name)
        if schedule.pk and not replace:
            raise BadInput(f"There is a schedule {name!r} already. Choose another name, or replace it.", field="name")
        if schedule.pk:
            _require_role(schedule)
        if job and target:
            _set_job(schedule, job, target)
        elif not schedule.pk:
            raise BadInput("A new schedule needs a benchmark, a study or a choice to run.")
        _require_role(schedule)
        if (schedule.cron, schedule.time_zone, schedule.window) != (timing.cron, time_zone, timing.window):
            schedule.cron, schedule.time_zone, schedule.window = timing.cron, time_zone, timing.window
            schedule.next_due_at = None if schedule.is_paused else first_at
            _drop_waiting(schedule, "The schedule's times were changed while it waited.")
        _check_job(schedule)
        _set_policy(schedule, policy or Policy())
        windows.check_fits(schedule, now)
        _set_author(schedule)
        schedule.save()
    return schedule


@transaction.atomic
def set_paused(schedule: Schedule, is_paused: bool) -> None:
    """A job that has begun goes on. The times that pass during a pause are not made up."""
    if Schedule.objects.select_for_update().get(pk=schedule.pk).is_paused != is_paused:
        schedule.is_paused = is_paused
        schedule.next_due_at = None if is_paused else next(schedule.timing.runs_after(timezone.now()), None)
        schedule.save(update_fields=["is_paused", "next_due_at"])
    if is_paused:
        _drop_waiting(schedule, "The schedule was paused while it waited.")


@transaction.atomic
def remove_schedule(schedule: Schedule) -> None:
    """Its runs and studies stay, and one that has begun goes on, with nothing done after it."""
    _require_role(schedule)
    notifications.resolve_alerts(schedule)
    schedule.delete()


@transaction.atomic
def set_baseline(schedule: Schedule, run: Run | None = None) -> Run:
    """By default its latest result, which is how a regression is accepted."""
    latest = schedule.turns.filter(stage=Stage.COMPLETED).exclude(run=None).first()
    if not (run := run or (latest.run if latest else None)):
        raise BadInput(f"{schedule} has no result yet. Run it, or name a run.")
    check_baseline(schedule, run)
    schedule.baseline = run
    schedule.save(update_fields=["baseline"])
    notifications.resolve_alerts(schedule, notifications.REGRESSION)
    return run


def _require_role(schedule: Schedule) -> None:
    if current_actor().role < Role.OPERATOR:
        raise BadInput("Only an operator or an admin may change schedules. Ask one.")
    if schedule.is_privileged and not current_actor().is_admin:
        raise BadInput("Only an admin may change or remove a schedule that has server settings of its own. Ask one.")


def _drop_waiting(schedule: Schedule, why: str) -> None:
    if schedule.pk:
        schedule.turns.filter(stage=Stage.WAITING, started_by="").update(stage=Stage.SKIPPED, note=why)


def _set_job(schedule: Schedule, job: ScheduledJob, target: Target) -> None:
    stored, secrets = Target.objects.filter(pk=target.pk).first(), Secrets.unseal(target.sealed_secrets)
    its = Secrets.unseal(stored.sealed_secrets if stored else "")
    # A key that is kept here would follow the target to whatever URL it is given later.
    if stored and (job.target_fields.keys() & _ONLY_ON_THE_TARGET or secrets.without_urls() != its.without_urls()):
        raise BadInput(f"A schedule takes credentials and declared knobs from its target. Store them on {stored}.")
    if schedule.pk and (schedule.job.fingerprint, schedule.target) != (job.fingerprint, stored):
        schedule.baseline = None
        notifications.resolve_alerts(schedule)
    schedule.job_snapshot, schedule.target = msgspec.json.decode(msgspec.json.encode(job)), stored
    own_urls = Secrets(urls=dict(secrets.urls.items() - its.urls.items()))
    schedule.sealed_secrets = own_urls.seal() if stored else target.sealed_secrets


def _check_job(schedule: Schedule) -> None:
    job, target = schedule.job, schedule.target_to_load()
    if job.terms:
        planned_choice(job.terms, target=target, slo=job.slo, workload=job.workload, load=job.load)
    elif job.request:
        planned_study(job.request, target=target, slo=job.slo, workload=job.workload, load=job.load)
    else:
        check_run(target=target, workload=job.workload, load=job.load)


def _set_policy(schedule: Schedule, policy: Policy) -> None:
    check_choice(policy.notify, Notify.values, field="notify")
    check_choice(policy.winner, Winner.values, field="winner")
    check_choice(policy.watch, [Watch.PROBE, Watch.TRAFFIC], field="watch")
    schedule.notify, schedule.publishes, schedule.winner = policy.notify, policy.publishes, policy.winner
    schedule.watch, schedule.watch_s, schedule.rollout_target = policy.watch, policy.watch_s, None
    if policy.winner != Winner.KEEP:
        schedule.rollout_target = _checked_rollout_target(schedule, policy)
    elif policy.rollout_target or policy.watch_s or policy.watch != Watch.PROBE:
        raise BadInput("That describes a rollout. Say too whether to propose the winner or apply it.", field="winner")


def _checked_rollout_target(schedule: Schedule, policy: Policy) -> Target:
    job, tuned = schedule.job, schedule.target_to_load()
    engine_knobs = [each.name for each in job.request.space if not each.is_load] if job.request else []
    if not job.terms and (not job.request or not tuned.command or (job.request.space and not engine_knobs)):
        raise BadInput("Only a study of engine knobs, or a choice, has a winner to roll out.", field="winner")
    if not (target := policy.rollout_target or schedule.target):
        raise BadInput("A winner goes to a stored target. Name one (--to).", field="rollout_target")
    if "knobs" in job.target_fields and job.target_name:
        raise BadInput("A rollout would leave out what --set gives. Use --start for those knobs.", field="winner")
    if tuned.spec.is_emulator and not target.spec.is_emulator:
        raise BadInput(f"A simulated study says nothing of {target}. Tune a real copy of it.", field="rollout_target")
    require_managed(target)
    for name in engine_knobs:
        target.spec.engine.knob(name)
    if policy.watch == Watch.TRAFFIC:
        check_shown(job.slo)
    if policy.watch_s is not None and not 0 < policy.watch_s <= MAX_DURATION_S:
        raise BadInput("A watch lasts more than 0 s, and at most 7 days.", field="watch_s")
    return target


def _set_author(schedule: Schedule) -> None:
    actor = current_actor()
    user = None if actor.via == command_line_actor().via else User.objects.filter(username=actor.name).first()
    schedule.author, schedule.author_role = actor.name, int(actor.role)
    schedule.author_user, schedule.author_is_user = user, user is not None
