from collections.abc import Iterable
from typing import Any, ClassVar

from django.db import models
from django.urls import reverse
from django.utils import timezone

from console.core.database import fields
from console.core.database.models import Numbered, snapshot
from console.core.secrets import Secrets
from console.jobs.queues import DEFAULT_QUEUE
from console.jobs.target_spec import TargetSpec

SNAPSHOT_FORMAT = 1


class State(models.TextChoices):
    QUEUED = "queued"
    RUNNING = "running"
    COMPLETED = "completed"
    PAUSED = "paused"
    STOPPED = "stopped"  # By a person.
    FAILED = "failed"  # The server, the input or the machine; `error` says which.
    ERRORED = "errored"  # A bug of ours.


ACTIVE_STATES = (State.QUEUED, State.RUNNING)


class Job(Numbered):
    """Work on one target. It keeps a snapshot of the target, so later edits do not change it."""

    kind: ClassVar[str]
    can_resume: ClassVar[bool] = False  # On another worker.
    can_pause: ClassVar[bool] = False
    takes_lease: ClassVar[bool] = True  # False for work that loads no GPU.

    state = fields.CharField(max_length=16, choices=State, default=State.QUEUED, db_index=True)
    target = models.ForeignKey("targets.Target", null=True, blank=True, on_delete=models.SET_NULL)
    target_snapshot = fields.JSONField()
    snapshot_format = models.PositiveBigIntegerField(default=SNAPSHOT_FORMAT)  # Of all the JSON in the row.
    sealed_secrets = models.TextField(blank=True)  # Kept only while the job can still run.
    inline = models.BooleanField(default=False)  # Run by a command or by another job, never by a worker on its own.
    stop_requested = models.BooleanField(default=False)
    pause_requested = models.BooleanField(default=False)  # The stop is meant as a pause.
    worker = fields.CharField(max_length=300, blank=True)
    fence = models.PositiveBigIntegerField(default=0)
    writes = models.PositiveBigIntegerField(default=0)  # Counted, so that one which is repeated is made once.
    interruptions = models.PositiveBigIntegerField(default=0)  # Since it last made progress.
    error = models.TextField(blank=True)
    error_is_bad_input = models.BooleanField(default=False)
    created_by = fields.CharField(max_length=150, blank=True)
    created_at = models.DateTimeField(default=timezone.now)
    started_at = models.DateTimeField(null=True, blank=True)
    heartbeat_at = models.DateTimeField(default=timezone.now)
    ended_at = models.DateTimeField(null=True, blank=True)

    spec = snapshot("target_snapshot", TargetSpec)

    class Meta(Numbered.Meta):
        abstract = True

    def get_absolute_url(self) -> str:
        return reverse(self.kind, args=[self.pk])

    @property
    def stream(self) -> str:
        return f"{self.kind}-{self.pk}"

    @property
    def is_active(self) -> bool:
        return self.state in ACTIVE_STATES

    @property
    def queue(self) -> str:
        return self.spec.queue or DEFAULT_QUEUE

    @property
    def resource(self) -> str:
        """What it holds a lease on."""
        return self.spec.resource

    @property
    def secrets(self) -> Secrets:
        return Secrets.unseal(self.sealed_secrets)

    def row(self) -> models.QuerySet[Any]:
        """For an update that leaves the other columns to their own writers."""
        return type(self)._default_manager.filter(pk=self.pk)

    def parts(self) -> "Iterable[Job]":
        """The jobs that it carries out under its own claim."""
        return ()

    def withdraw(self) -> None:
        """Undoes what queuing it changed, since it will not begin. Called in a transaction."""

    def lasting_events(self, events: "models.QuerySet[Event]", count: int) -> "models.QuerySet[Event]":
        """Those that never expire, since its page still shows them. It wrote `count` in all."""
        return events.none()


class Event(models.Model):
    """What a live page shows. A page asks for those after its last `sequence`, so it never loses one."""

    stream = fields.CharField(max_length=40)
    sequence = models.PositiveBigIntegerField()
    kind = fields.CharField(max_length=20)
    data = fields.JSONField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["stream", "sequence"], name="one_event_per_sequence")]


class Lease(models.Model):
    """One job at a time loads a set of GPUs. Each holder gets a higher `fence` than the one before."""

    resource = fields.CharField(max_length=600, unique=True)
    holder = fields.CharField(max_length=40, blank=True)  # A job's stream; it holds the lease while it is running.
    fence = models.PositiveBigIntegerField(default=0)


class Worker(models.Model):
    """A Celery worker, as it last described itself."""

    name = fields.CharField(max_length=300, unique=True)
    host = fields.CharField(max_length=255)
    queues = fields.JSONField()
    free_slots = models.PositiveBigIntegerField()
    seen_at = models.DateTimeField()
