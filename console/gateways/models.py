import time
from datetime import timedelta
from typing import Any

import msgspec
from django.conf import settings
from django.db import models
from django.db.models.functions import Now
from django.utils import timezone
from msgspec.structs import replace

from benchmarks.options import changed_in
from benchmarks.slo import Slo, parse_slo
from benchmarks.workloads.spec import Load
from console.audit.tracking import Audited, Named
from console.core.database import fields
from console.core.secrets import Secrets
from console.jobs.models import ACTIVE_STATES, SNAPSHOT_FORMAT, Job
from console.rollouts.models import Outcome
from console.runs.models import LoadJob
from console.slos.models import StoredSlo
from console.targets.models import Target
from gateway.cache_settings import CacheSettings
from gateway.settings import MAIN_SET

BATCH_FORMAT = 2
SILENCE_S = 15.0  # After which an instance counts as gone.

_OUTCOMES = [each for each in Outcome.choices if each[0] != Outcome.REVERT_NEEDED]  # A shift can always go back.


class WithCache(models.Model):
    cache = fields.JSONField(default=dict, blank=True)  # The options that were changed, less the key.
    sealed_secrets: Any

    class Meta:
        abstract = True

    @property
    def cache_settings(self) -> CacheSettings:
        key = Secrets.unseal_or_empty(self.sealed_secrets).embeddings_key
        return CacheSettings(**self.cache, embeddings_key=key if isinstance(key, str) else "")

    def set_cache(self, given: CacheSettings) -> None:
        """A blank key keeps the stored one, unless the URL changes. Nothing is saved."""
        old, new = self.cache_settings, given.checked()
        self.cache = changed_in(replace(new, embeddings_key=""))
        if new.embeddings_key != old.embeddings_key and (
            new.embeddings_key or new.embeddings_url != old.embeddings_url
        ):
            others = Secrets.unseal_or_empty(self.sealed_secrets)
            self.sealed_secrets = replace(others, embeddings_key=new.embeddings_key or msgspec.UNSET).seal()


class Gateway(Named, WithCache):
    audit_secrets = ("token_sha256",)

    stored_slo = models.ForeignKey(StoredSlo, null=True, blank=True, on_delete=models.SET_NULL, related_name="+")
    objectives = models.TextField(blank=True)  # What is left of the SLO if that is deleted.
    policies = fields.JSONField(default=dict, blank=True)
    snapshot_format = models.PositiveBigIntegerField(default=SNAPSHOT_FORMAT)
    instance_count = models.PositiveBigIntegerField(default=1)
    staging = models.ForeignKey(Target, null=True, blank=True, on_delete=models.SET_NULL, related_name="+")
    set_name = fields.CharField(max_length=40, default=MAIN_SET)  # A promoted set keeps its name, and so its limit.
    token_sha256 = fields.CharField(max_length=64, blank=True, db_index=True)
    sealed_secrets = models.TextField(blank=True)

    @property
    def slo(self) -> Slo:
        return self.stored_slo.slo if self.stored_slo else parse_slo([self.objectives])

    def targets(self, *, fallback: bool = False) -> list[Target]:
        return list(Target.objects.filter(memberships__gateway=self, memberships__is_fallback=fallback))

    def live_instances(self) -> "models.QuerySet[Instance]":
        return self.instances.filter(seen_s__gt=time.time() - SILENCE_S, has_left=False).order_by("host", "pk")

    def shift_in_force(self) -> "Shift | None":
        """Only while it is watched: Stop, or a worker's lasting silence, sends the traffic back with no help."""
        watched_since = Now() - timedelta(seconds=2 * settings.LEASE_S)
        active = self.shifts.filter(state__in=ACTIVE_STATES, heartbeat_at__gt=watched_since)
        return active.filter(stop_requested=False, outcome="", step_began_s__isnull=False).first()


class Member(Audited):
    """A target that gets a gateway's traffic."""

    audit_kind = "gateway replica"

    gateway = models.ForeignKey(Gateway, on_delete=models.CASCADE, related_name="members")
    target = models.ForeignKey(Target, on_delete=models.CASCADE, related_name="memberships")
    is_fallback = models.BooleanField(default=False)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["gateway", "target"], name="one_place_in_a_gateway")]

    def __str__(self) -> str:
        return f"{self.target} behind {self.gateway}"


class CallerKey(Audited):
    audit_secrets = ("key_sha256",)

    gateway = models.ForeignKey(Gateway, on_delete=models.CASCADE, related_name="caller_keys")
    name = fields.CharField(max_length=100)
    cohort = fields.CharField(max_length=100, blank=True)
    key_sha256 = fields.CharField(max_length=64)

    class Meta:
        ordering = ["name", "pk"]

    def __str__(self) -> str:
        return self.name


class Instance(models.Model):
    """One process of a gateway, as it last described itself."""

    gateway = models.ForeignKey(Gateway, on_delete=models.CASCADE, related_name="instances")
    key = fields.CharField(max_length=300)
    host = fields.CharField(max_length=300, blank=True)
    seen_s = models.FloatField(default=0)
    has_left = models.BooleanField(default=False)
    revision = fields.CharField(max_length=300, blank=True)
    refusal = models.TextField(blank=True)
    busy = fields.JSONField(default=dict)
    states = fields.JSONField(default=dict)
    limits = fields.JSONField(default=dict)
    overdue = fields.JSONField(default=dict)
    dropped = models.PositiveBigIntegerField(default=0)
    last_batch = models.PositiveBigIntegerField(default=0)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["gateway", "key"], name="one_row_per_instance")]


class Batch(models.Model):
    """The requests that ended at one instance within about a second. Times are in Unix seconds."""

    gateway = models.ForeignKey(Gateway, on_delete=models.CASCADE, related_name="batches", db_index=False)
    ended_s = models.FloatField(db_index=True)  # Of the last.
    count = models.PositiveBigIntegerField()
    format = models.PositiveBigIntegerField(default=BATCH_FORMAT)
    data = models.BinaryField()

    class Meta:
        indexes = [models.Index(fields=["gateway", "ended_s"], name="batches_by_time")]


class Drain(models.Model):
    """Keeps new requests from a target for as long as the job that restarts it is active."""

    target = models.OneToOneField(Target, on_delete=models.CASCADE, related_name="drain")
    holder = fields.CharField(max_length=40)  # The job's stream.
    began_at = models.DateTimeField(default=timezone.now)


class Preview(LoadJob, WithCache):
    """A user's prompts, sent with a response cache and without."""

    kind = "preview"

    load_snapshot = fields.JSONField()
    result = fields.JSONField(null=True, blank=True)

    @property
    def load(self) -> Load:
        return msgspec.convert(self.load_snapshot, Load)


class Shift(Job):
    """A rollout that moves a gateway's traffic to other targets in steps. Its own target is the first of those."""

    kind = "shift"
    can_resume = True
    takes_lease = False

    gateway = models.ForeignKey(Gateway, on_delete=models.CASCADE, related_name="shifts")
    old_targets = models.ManyToManyField(Target, related_name="shifts_from")
    new_targets = models.ManyToManyField(Target, related_name="shifts_to")
    slo_specs = fields.JSONField()
    percents = fields.JSONField()  # Of the traffic, at each step. The last is 100.
    step_s = models.FloatField()
    step_began_s = models.FloatField(null=True, blank=True)
    steps = fields.JSONField(default=list, blank=True)  # What was seen in each that has ended.
    outcome = fields.CharField(max_length=16, choices=_OUTCOMES, blank=True)
    reason = models.TextField(blank=True)

    @property
    def slo(self) -> Slo:
        return parse_slo(self.slo_specs)

    @property
    def set_name(self) -> str:
        return self.stream

    @property
    def percent(self) -> float:
        return float(self.percents[min(len(self.steps), len(self.percents) - 1)])
