from typing import Any

import msgspec
from django.db import models
from django.db.models import Exists, OuterRef, Q
from django.dispatch import Signal, receiver
from django.urls import reverse
from django.utils import timezone
from msgspec.structs import replace

from benchmarks.engines.knobs import Knobs
from benchmarks.workloads.spec import Load, Workload
from console.audit.tracking import Audited
from console.choices.models import Choice
from console.core.database import fields
from console.core.database.models import Numbered, snapshot
from console.jobs.launch import Launch
from console.jobs.models import ACTIVE_STATES, SNAPSHOT_FORMAT
from console.jobs.resources import machine_of
from console.runs.models import LoadJob, Run
from console.studies.models import Study
from console.targets.models import Server, Standing, Target, owners_changed, restored

BEFORE, AFTER = "before", "after"  # The two sides of the change: the roles of its runs, and the keys of its traffic.
SIDE_WORDS = {BEFORE: "old", AFTER: "new"}
_GOOD = "good"
UNSET = "unset"  # In `bases`: the values that the server had for the live knobs that the settings leave out.
_SHORTEST_HALVED_S = 480.0
_PROPOSALS_WAIT_S = 7200.0

# With `rollout`, which has an outcome, could not be rolled back, or no longer guards a change. Sent in a transaction.
concluded = Signal()
freeze_checked = Signal()  # With `target`. A receiver that forbids automatic changes to it answers with the reason.


class Watch(models.TextChoices):
    PROBE = "probe", "probe load"
    TRAFFIC = "traffic", "real traffic"
    NONE = "none", "a single request"  # For a return to earlier settings, which must not wait.


WATCH_WORDS = {Watch.PROBE.value: "synthetic load", Watch.TRAFFIC.value: "real traffic"}


class Step(models.TextChoices):
    """Each is stored before it is taken, so that another worker can go on from it."""

    BEFORE = "before"
    APPLYING = "applying"
    WATCHING = "watching"
    ROLLING_BACK = "rolling_back"


class Outcome(models.TextChoices):
    PROMOTED = "promoted"
    ROLLED_BACK = "rolled_back"
    PAUSED = "paused"
    REVERT_NEEDED = "revert_needed"  # It would have been rolled back, but only the Deployment's owners can.


UNDECIDED = (Outcome.PAUSED, Outcome.REVERT_NEEDED)


class RolloutQuerySet(models.QuerySet["Rollout"]):
    def unfinished(self) -> "RolloutQuerySet":
        """Under way, or paused or cut short with no later rollout having changed its target."""
        changes = Rollout.objects.filter(target=OuterRef("target")).exclude(step=Step.BEFORE)
        is_last_change = Exists(changes.filter(pk=OuterRef("pk"))) & ~Exists(changes.filter(pk__gt=OuterRef("pk")))
        return self.filter(Q(state__in=ACTIVE_STATES) | Q(is_last_change, outcome__in=("", *UNDECIDED)))


class Rollout(LoadJob):
    kind = "rollout"
    can_resume = True

    before_knobs = fields.JSONField()
    after_knobs = fields.JSONField()
    good_knobs = fields.JSONField()  # What it rolls back to: those before, unless they were on trial or not watched.
    bases = fields.JSONField(default=dict, blank=True)  # What each of those three lies on. None: the target's own.
    model_names = fields.JSONField(default=list, blank=True)  # Those that callers could ask for before.
    was_failing = models.BooleanField(default=False)  # The old settings were down or plainly late: nothing to compare.
    is_live = models.BooleanField(default=False)  # The new knobs are set while the server runs.
    restart_reason = models.TextField(blank=True)  # Why they are not.
    watch = fields.CharField(max_length=16, choices=Watch)
    load_snapshot = fields.JSONField()  # Watching real traffic uses only its duration and warm-up.
    step = fields.CharField(max_length=16, choices=Step, default=Step.BEFORE)
    outcome = fields.CharField(max_length=16, choices=Outcome, blank=True)
    reason = models.TextField(blank=True)
    outages_s = fields.JSONField(default=list, blank=True)  # One a restart.
    runs = models.ManyToManyField(Run, related_name="rollouts", blank=True)
    traffic = fields.JSONField(default=dict, blank=True)  # "before" and "after": each objective's slices.
    wait_s = models.FloatField(null=True, blank=True)  # For a Deployment's owners to make the change. Null: not at all.
    handover = fields.JSONField(null=True, blank=True)  # That Handover, "settings", and later "until_s" and "asked".
    looks = models.PositiveBigIntegerField(default=0)  # That have ended.
    study = models.ForeignKey(Study, null=True, blank=True, on_delete=models.SET_NULL, related_name="rollouts")
    choice = models.ForeignKey(Choice, null=True, blank=True, on_delete=models.SET_NULL, related_name="rollouts")

    objects = RolloutQuerySet.as_manager()
    load = snapshot("load_snapshot", Load)

    @property
    def before(self) -> Launch:
        return Launch.of(self.before_knobs, self.bases.get(BEFORE))

    @property
    def after(self) -> Launch:
        return Launch.of(self.after_knobs, self.bases.get(AFTER))

    @property
    def asked(self) -> Launch:
        """Of a Deployment's owners. Once they have applied it, `after` also has whatever else came with it."""
        return msgspec.convert(self.handover["asked"], Launch) if "asked" in (self.handover or {}) else self.after

    @property
    def good(self) -> Launch:
        return Launch.of(self.good_knobs, self.bases.get(_GOOD))

    @property
    def unset_values(self) -> Knobs:
        return dict(self.bases.get(UNSET, {}))

    @property
    def settings_text(self) -> str:
        return str(self.handover["settings"]) if self.handover else self.after.described(self.before)

    @property
    def has_old(self) -> bool:
        """False if the owners' change had come before this was started."""
        return not self.spec.launching(self.before).has_change(self.before, self.asked)

    @property
    def has_begun(self) -> bool:
        return bool(self.handover) or self.step != Step.BEFORE

    @property
    def waits_until_s(self) -> float:
        """0 until it has asked the owners for the change."""
        return float((self.handover or {}).get("until_s", 0))

    @property
    def is_waiting(self) -> bool:
        """It has watched the old settings, and now the Deployment's owners are to apply the change."""
        return bool(self.is_active and self.step == Step.BEFORE and self.waits_until_s)

    @property
    def resource(self) -> str:
        """All of the machine's GPUs, if a command moves the server to others."""
        resources = {self.spec.launching(each).resource for each in (self.before, self.after, self.good)}
        return machine_of(self.spec.resource) if len(resources) > 1 else self.spec.resource

    @property
    def needs_comparison(self) -> bool:
        return self.after != self.before and not self.was_failing

    @property
    def alternates(self) -> bool:
        """Nobody is sent back to settings that were failing."""
        return self.is_live and self.needs_comparison and self.watch != Watch.NONE

    @property
    def turn_load(self) -> Load:
        """Half as long, where that leaves the watch as hard. A turn of synthetic load begins on an empty server."""
        load = self.load
        is_long = (load.duration_s or 0) >= _SHORTEST_HALVED_S and not (
            load.replays_trace or self.workload.has_sessions
        )
        is_halved = self.alternates and (self.watch == Watch.TRAFFIC or is_long)
        return replace(load, duration_s=load.duration_s / 2) if is_halved and load.duration_s else load

    def launch_of(self, side: str) -> Launch:
        return self.after if side == AFTER else self.before

    def plan(self, before: Launch, after: Launch, good: Launch) -> None:
        self.before_knobs, self.after_knobs, self.good_knobs = before.knobs, after.knobs, good.knobs
        self.bases = {BEFORE: before.base, AFTER: after.base, _GOOD: good.base}

    def parts(self) -> models.QuerySet[Run]:
        return self.runs.for_listing()

    def withdraw(self) -> None:
        """One that was to watch again, or to roll back, waits for a decision as before."""
        self.refresh_from_db()
        if self.handover:
            self.give_up("It was stopped, or could not reach the cluster, before its verdict.")
        elif not self.outcome and self.step != Step.BEFORE and self.target and self.is_on_trial(self.target):
            self.conclude(Outcome.PAUSED, "The last decision was not carried out, so the new settings still serve.")

    def give_up(self, why: str) -> None:
        """Ends the guard of an owner's change with no verdict. Nothing puts that change back, so someone must hear."""
        self.refresh_from_db()
        if self.outcome:
            return
        if self.step != Step.BEFORE and self.target and self.is_on_trial(self.target):  # It may have failed earlier.
            return self.conclude(Outcome.REVERT_NEEDED if self.reason else Outcome.PAUSED, self.reason or why)
        self.conclude("", why)

    def is_on_trial(self, target: Target) -> bool:
        """Only a pause puts settings in force that are not yet good. An owner's change outlasts their other commits."""
        if self.handover:
            return target.spec.has(self.after) or (self.has_old and target.spec.has_change(self.before, self.asked))
        return target.spec.has(self.after) and not target.spec.has(self.good)

    def conclude(self, outcome: str, reason: str) -> None:
        self.outcome, self.reason = outcome, reason
        self.save(update_fields=["outcome", "reason"])
        concluded.send(Rollout, rollout=self)


class Decision(models.TextChoices):
    OPEN = "open"
    APPROVED = "approved"
    REJECTED = "rejected"
    SUPERSEDED = "superseded"


class Proposal(Numbered, Audited):
    """A change that waits for an operator, or for a schedule's policy."""

    audit_ignores = ("workload_snapshot", "load_snapshot", "snapshot_format", "created_at")

    target = models.ForeignKey(Target, on_delete=models.CASCADE, related_name="proposals")
    changes = fields.JSONField()  # Knobs to set on top of those in force, or on a new command.
    base = fields.JSONField(default=dict, blank=True)  # A new command or image.
    study = models.ForeignKey(Study, null=True, blank=True, on_delete=models.SET_NULL, related_name="proposals")
    choice = models.ForeignKey(Choice, null=True, blank=True, on_delete=models.SET_NULL, related_name="proposals")
    needs_admin = models.BooleanField(default=False)  # An operator proposed a command from another machine.
    slo_specs = fields.JSONField()
    workload_snapshot = fields.JSONField()
    load_snapshot = fields.JSONField()
    snapshot_format = models.PositiveBigIntegerField(default=SNAPSHOT_FORMAT)
    watch = fields.CharField(max_length=16, choices=Watch)
    wait_s = models.FloatField(null=True, blank=True)
    decision = fields.CharField(max_length=16, choices=Decision, default=Decision.OPEN, db_index=True)
    held_because = models.TextField(blank=True)  # Why a policy did not approve it.
    created_by = fields.CharField(max_length=150, blank=True)
    created_at = models.DateTimeField(default=timezone.now)
    decided_by = fields.CharField(max_length=150, blank=True)
    rollout = models.OneToOneField(Rollout, null=True, blank=True, on_delete=models.SET_NULL, related_name="proposal")

    workload = snapshot("workload_snapshot", Workload)
    load = snapshot("load_snapshot", Load)

    @property
    def change(self) -> Launch:
        return Launch.of(self.changes, self.base)

    @property
    def launch(self) -> Launch:
        return changed(self.target, self.change)

    @property
    def settings_text(self) -> str:
        return self.change.described(self.target.spec.launch if self.decision == Decision.OPEN else Launch())

    @property
    def longest_wait_s(self) -> float:
        return self.wait_s or _PROPOSALS_WAIT_S

    def get_absolute_url(self) -> str:
        return reverse("proposal", args=[self.pk])


def changed(target: Target, change: Launch) -> Launch:
    """What it would launch. A new command comes with all of its knobs."""
    return target.spec.whole(change if change.command else replace(change, knobs=target.knobs | change.knobs))


@receiver(restored)
def _close_interrupted(target: Target, **_: Any) -> None:
    """Once the target has been stopped or changed, its restoring has nothing to do with an earlier rollout."""
    rollout = Rollout.objects.unfinished().filter(target=target, outcome="").exclude(state__in=ACTIVE_STATES).first()
    if not rollout or rollout.handover:
        return
    since = rollout.ended_at or rollout.created_at
    if any(rows.filter(since__gt=since).exists() for rows in (Server.objects.filter(target=target), target.history)):
        return
    if rollout.is_on_trial(target):
        rollout.conclude(Outcome.PAUSED, "It was interrupted, and the new settings still serve.")
    else:
        why = rollout.reason or "It was interrupted before its verdict, so the old settings were restored."
        rollout.conclude(Outcome.ROLLED_BACK, why)


@receiver(owners_changed)
def _follow_trial(target: Target, **_: Any) -> None:
    """A commit on top of a change that is on trial is good only if it brings good settings back."""
    rollout, (now, *earlier) = target.rollout_set.exclude(step=Step.BEFORE).first(), target.history.all()[:2]
    if not (rollout and rollout.handover and rollout.outcome in ("", *UNDECIDED)):
        return
    if now.link or [each.link for each in earlier] != [link := rollout.get_absolute_url()]:
        return
    if rollout.is_on_trial(target):
        now.standing, now.link = Standing.ON_TRIAL, link
        return now.save()
    good = target.history.filter(standing=Standing.GOOD, command=now.command, image__in=("", now.image))
    is_whole = good.exclude(pk=now.pk).exists()
    if not is_whole:
        now.standing = Standing.UNWATCHED
        now.save()
    if target.spec.has_change(rollout.asked, rollout.before) if rollout.has_old else is_whole:
        target.history.filter(link=link).update(standing=Standing.ROLLED_BACK)
        rest = " The rest of what it has now was not watched." * (not (is_whole or target.spec.has(rollout.before)))
        why = rollout.reason or "It had no verdict yet."
        rollout.conclude(Outcome.ROLLED_BACK, f"Its owners reverted the change.{rest} {why}")
