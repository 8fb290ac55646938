import copy
from typing import Any

import msgspec
from django.core.validators import MaxLengthValidator, MaxValueValidator, MinValueValidator
from django.db import models
from django.dispatch import Signal
from django.urls import reverse
from django.utils import timezone

from benchmarks.engines.command import Command
from benchmarks.engines.knobs import Knobs
from benchmarks.errors import BadInput
from benchmarks.launchers.settings import LauncherSettings
from benchmarks.power.spec import LONGEST_IDLE_S, SHORTEST_IDLE_S
from console.audit.services import Secret, Values
from console.audit.tracking import Named
from console.core.database import fields
from console.core.database.models import Numbered
from console.core.secrets import Secrets
from console.jobs.launch import Launch
from console.jobs.models import Job
from console.jobs.target_spec import DEFAULT_START_TIMEOUT_S, MAX_NOTE_CHARS, TargetSpec

_IDLE_RANGE = [MinValueValidator(SHORTEST_IDLE_S), MaxValueValidator(LONGEST_IDLE_S)]
_NOTE_LENGTH = [MaxLengthValidator(MAX_NOTE_CHARS)]
LAUNCH_FIELDS = ["knobs", "command", "launcher", "pod_image", "model_revision"]  # Those that `Target.take` sets.

restored = Signal()  # With `target`, which serves its settings in force again. Sent inside a transaction.
owners_changed = Signal()  # With `target`, once its history has their change. Sent inside a transaction.
# With `target`, `claim` and `should_stop`, before its server stops. A receiver returns once it is idle.
drain_requested = Signal()
serving_resumed = Signal()  # With `target` and `claim`, once its server takes requests.
outage_checked = Signal()  # With `target`. A receiver that its stop or restart would hurt answers with sentences.
peak_asked = Signal()  # With `target`. A receiver that has measured its real traffic answers with the peak in req/s.


class Target(Named):
    audit_ignores = ("stated_ranks",)

    url = fields.CharField("URL", max_length=500, blank=True)  # As shown, like `power_url`. The query is a secret.
    command = fields.JSONField(null=True, blank=True)  # A Command; null for an attached target.
    launcher = fields.JSONField(default=dict, blank=True)  # LauncherSettings; empty for the worker's own machine.
    pod_image = fields.CharField(max_length=500, blank=True)  # As in TargetSpec.
    engine = fields.CharField(max_length=20, default="vllm")
    model = fields.CharField(max_length=300, blank=True)
    knobs = fields.JSONField(default=dict, blank=True)  # Plain values, under the knobs' public names.
    declared_knobs = fields.JSONField(default=list, blank=True)
    power_url = fields.CharField("Power meter URL", max_length=500, blank=True)
    power_gpus = fields.CharField("Its GPUs on the meter", max_length=500, blank=True)
    idle_s = models.FloatField("Idle time to meter (s)", null=True, blank=True, validators=_IDLE_RANGE)
    sealed_secrets = models.TextField(blank=True)
    ca_pem = models.TextField("CA certificate", blank=True)
    start_timeout_s = models.PositiveBigIntegerField(
        "Start timeout (s)", default=DEFAULT_START_TIMEOUT_S, validators=[MinValueValidator(1)]
    )
    gpu_model = fields.CharField("GPU model", max_length=100, blank=True)
    gpu_count = models.PositiveBigIntegerField("GPU count", null=True, blank=True, validators=[MinValueValidator(1)])
    price_per_hour = models.FloatField(null=True, blank=True, validators=[MinValueValidator(0)])
    currency = fields.CharField(max_length=3, blank=True)
    stated_ranks = models.PositiveBigIntegerField(null=True, blank=True)  # As in TargetSpec. `spec` follows from it.
    queue = fields.CharField("Worker queue", max_length=60, blank=True)
    gpu_set = fields.CharField("GPU set", max_length=100, blank=True)
    serve_at = fields.CharField("Address to serve at", max_length=300, blank=True)
    may_restart = models.BooleanField("Studies may restart it while it is serving", default=False)
    live_rollouts = models.BooleanField("Rollouts may change its knobs while it serves", default=False)
    live_studies = models.BooleanField("Studies may change its knobs while it serves", default=False)
    grid_g_per_kwh = models.FloatField("Grid intensity (g CO2e/kWh)", null=True, blank=True)
    pue = models.FloatField("PUE", null=True, blank=True)
    model_revision = fields.CharField(max_length=200, blank=True)
    intended_use = models.TextField(blank=True, validators=_NOTE_LENGTH)
    limits = models.TextField(blank=True, validators=_NOTE_LENGTH)

    @property
    def spec(self) -> TargetSpec:
        renamed: dict[str, Any] = {
            "engine_name": self.engine,
            "declared_knobs": tuple(self.declared_knobs),
            "command": Command.from_stored(self.command) if self.command else None,
            "launcher": msgspec.convert(self.launcher, LauncherSettings),
        }
        same = {name: getattr(self, name) for name in TargetSpec.__struct_fields__ if name not in renamed}
        return TargetSpec(**same, **renamed).resized()

    @property
    def has_credentials(self) -> bool:
        """Besides a URL's query, which an operator may give too."""
        secrets = Secrets.unseal_or_empty(self.sealed_secrets)
        return secrets.without_urls() != Secrets() if secrets.urls else bool(self.sealed_secrets)

    @property
    def has_owners(self) -> bool:
        """Others keep its server running, and start it with flags of their own."""
        return bool(self.url or self.spec.launcher.kubernetes)

    @property
    def is_privileged(self) -> bool:
        """It holds something that only an admin may give."""
        return bool(self.command or self.has_credentials)

    def take(self, launch: Launch) -> None:
        """Without saving."""
        old, new = self.spec, self.spec.launching(launch)
        self.knobs, self.pod_image, self.model_revision = new.knobs, new.pod_image, new.model_revision
        if new.command and new.command != old.command:
            self.command = new.command.stored()
        if new.launcher != old.launcher:
            self.launcher = new.launcher.stored()

    def launching(self, launch: Launch) -> "Target":
        """A copy, which is never saved."""
        (other := copy.copy(self)).take(launch)
        return other

    def audit_values(self) -> Values:
        values = super().audit_values() | {"command": self.command and str(self.spec.command)}
        try:  # Sealing the same secrets again gives other bytes, which is no change.
            secrets = Secrets.unseal(self.sealed_secrets)
        except BadInput:
            return values
        opened = {"api_key": secrets.api_key, "headers": secrets.headers, "command_secrets": secrets.command}
        opened |= {"ssh_key": secrets.ssh_key, "kubeconfig": secrets.kubeconfig, "url_queries": secrets.urls}
        opened["live_token"] = secrets.live_token or ""
        return values | {"sealed_secrets": None} | {name: Secret(value) for name, value in opened.items()}

    def job_fields(self) -> dict[str, Any]:
        """What a new job on this target starts with. The target need not be stored."""
        target, snapshot = self if self.pk else None, msgspec.to_builtins(self.spec)
        return {"target": target, "target_snapshot": snapshot, "sealed_secrets": self.sealed_secrets}


class Check(Job):
    """One press of "Test connection"."""

    kind = "check"

    server = fields.JSONField(null=True, blank=True)
    meter = fields.JSONField(null=True, blank=True)
    findings = fields.JSONField(default=list, blank=True)  # Of its launcher, as sentences.

    def get_absolute_url(self) -> str:
        return self.target.get_absolute_url() if self.target else reverse("targets")


def protect_unless_deployment(collector: Any, field: Any, servers: Any, using: str) -> None:
    """A Deployment has its owners to end it, and so has an attached server."""
    have_owners = all(each.target.has_owners for each in servers)
    (models.CASCADE if have_owners else models.PROTECT)(collector, field, servers, using)


class Server(models.Model):
    """While this exists, its target is meant to be serving the settings in force."""

    target = models.OneToOneField(Target, on_delete=protect_unless_deployment, related_name="server")
    url = fields.CharField(max_length=500, blank=True)  # Blank until it has first been ready.
    machine = fields.CharField(max_length=255, blank=True)  # Where it or its tunnel runs; blank if all reach it.
    sealed_secrets = models.TextField(blank=True)  # What lets us in.
    since = models.DateTimeField(default=timezone.now)
    started_knobs = fields.JSONField(null=True, blank=True)  # Its flags. Null: the settings in force.
    image = fields.CharField(max_length=500, blank=True)  # The last that we set out to give it.
    displaced = fields.JSONField(default=dict, blank=True)  # What each knob that was changed live had been till then.
    live = fields.JSONField(null=True, blank=True)  # Its LiveState, as last read.

    class Meta:
        db_table = "serving_server"  # Version 1's name, which its `restore --replace` reads to undo an upgrade.

    def __str__(self) -> str:
        return f"The server of {self.target}"

    def flags(self, target: Target) -> Knobs:
        return dict(target.knobs if self.started_knobs is None else self.started_knobs)


class Standing(models.TextChoices):
    GOOD = "good", "good"
    ON_TRIAL = "on_trial", "on trial"
    ROLLED_BACK = "rolled_back", "rolled back"
    UNWATCHED = "unwatched", "not watched"  # Put in force by a return to earlier settings, which measures nothing.


class Setting(Numbered):
    """What a target launched, from `since` until the next row."""

    target = models.ForeignKey(Target, on_delete=models.CASCADE, related_name="history")
    knobs = fields.JSONField()
    command = models.TextField()  # As it was run, with the knobs.
    image = fields.CharField(max_length=500, blank=True)  # Also blank in a row from before images were noted.
    base = fields.JSONField(null=True, blank=True)  # What a return puts the knobs on. Null: the target's own.
    standing = fields.CharField(max_length=16, choices=Standing, default=Standing.GOOD)
    why = fields.CharField(max_length=200)
    link = fields.CharField(max_length=100, blank=True)  # The page of the job that made the change.
    since = models.DateTimeField(default=timezone.now)

    class Meta(Numbered.Meta):
        db_table = "serving_setting"

    @property
    def launch(self) -> Launch:
        return self.target.spec.whole(Launch.of(self.knobs, self.base))

    @property
    def is_in_force(self) -> bool:
        return self.launch == self.target.spec.launch


class Upkeep(Job):
    """Brings a target's server to its settings in force, or stops it."""

    kind = "upkeep"

    stops = models.BooleanField(default=False)

    class Meta(Job.Meta):
        db_table = "serving_upkeep"

    def get_absolute_url(self) -> str:
        return reverse("serving", args=[self.target_id]) if self.target_id else reverse("targets")
