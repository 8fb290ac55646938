import time
from functools import cached_property
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import msgspec
from django.conf import settings
from django.db import models
from django.urls import reverse

from benchmarks.monitoring.stages import Stage, parse_stages
from benchmarks.slo import Objective, Slo, parse_slo
from console.audit.tracking import Audited
from console.core.database import fields
from console.jobs.queues import DEFAULT_QUEUE
from console.slos.models import StoredSlo
from console.targets.models import Server, Target

if TYPE_CHECKING:  # They bring SciPy in, which would slow the start of every command.
    from benchmarks.monitoring.rules import Rule
    from console.monitoring.memory import Memory

SILENT_INTERVALS = 8  # With no reading for so long, there is no data.


class Source(models.TextChoices):
    SCRAPE = "scrape", "The server's own /metrics"
    PROMETHEUS = "prometheus", "A Prometheus"
    GATEWAY = "gateway", "A gateway's record of each request"


class State(models.TextChoices):
    WATCHING = "watching"
    OWN_LOAD = "own_load", "Under our own load"
    NO_DATA = "no_data", "No data"
    STOPPED = "stopped"


class Monitor(Audited):
    """What people set. `services.save_monitor` checks it."""

    target = models.OneToOneField(Target, on_delete=models.CASCADE, related_name="monitor")
    stored_slo = models.ForeignKey(StoredSlo, null=True, blank=True, on_delete=models.SET_NULL, related_name="+")
    objectives = models.TextField()  # One a line, as are the rules and the stages. They follow `stored_slo`.
    source = fields.CharField(max_length=16, choices=Source, default=Source.SCRAPE)
    prometheus_url = fields.CharField(max_length=500, blank=True)  # Also where outside stages are read.
    sealed_secrets = models.TextField(blank=True)  # Prometheus's bearer token.
    selector = models.TextField(blank=True)  # The labels of the target's series there.
    probe = models.BooleanField(default=False)
    rules = models.TextField(blank=True)
    stages = models.TextField(blank=True)
    composite = fields.CharField(max_length=100, blank=True)  # An objective for the server and its outside stages.

    class Meta:
        ordering = ["target__name"]

    def __str__(self) -> str:
        return f"Monitor of {self.target}"

    def get_absolute_url(self) -> str:
        return reverse("target", args=[self.target_id])

    def alert_key(self, name: str) -> str:
        return f"monitor {self.target_id} {name}"

    @property
    def server(self) -> Server | None:
        return getattr(self.target, "server", None)

    @property
    def server_url(self) -> str:
        return self.target.url or (self.server.url if self.server else "")

    @property
    def is_stopped(self) -> bool:
        """On purpose, so that its silence is no news."""
        return self.source == Source.SCRAPE and not (self.target.url or self.server)

    @property
    def reader_needed(self) -> str:
        machine = self.server and only_machine(self.server.url, self.server.machine)
        return f"on the queue {self.target.queue or DEFAULT_QUEUE}" + (f", on {machine}" if machine else "")

    @cached_property
    def slo(self) -> Slo:
        return parse_slo([self.objectives])

    @cached_property
    def plain_rules(self) -> tuple["Rule", ...]:
        from benchmarks.monitoring.rules import parse_rules

        return parse_rules(self.rules.splitlines())

    @property
    def watched(self) -> list[Objective]:
        """Those of its SLO and of its rules."""
        return list(dict.fromkeys([*self.slo, *(rule.objective for rule in self.plain_rules)]))

    @cached_property
    def stage_list(self) -> tuple[Stage, ...]:
        return parse_stages(self.stages.splitlines())

    @property
    def limits(self) -> list[Objective]:
        """Those that are watched, and its stages' budgets."""
        return [*self.watched, *filter(None, (stage.objective(99) for stage in self.stage_list))]

    @property
    def outside_stages(self) -> list[Stage]:
        return [stage for stage in self.stage_list if stage.metric]

    @property
    def composite_objective(self) -> Objective | None:
        return next(iter(parse_slo([self.composite])), None)

    @property
    def main_objective(self) -> Objective:
        """The one that the server's stages share."""
        return max(self.slo, key=lambda each: (not each.output_range, each.metric == "e2e", each.percentile))


class Status(models.Model):
    """What the readers write. Times are in Unix seconds."""

    monitor = models.OneToOneField(Monitor, primary_key=True, on_delete=models.CASCADE, related_name="status")
    began_s = models.FloatField(default=time.time)
    due_s = models.FloatField(default=0)  # A reader claims the next reading by moving this on.
    read_s = models.FloatField(null=True, blank=True)  # Of the last that brought data.
    judged_s = models.FloatField(default=0)
    problem = models.TextField(blank=True)
    totals = models.BinaryField(default=bytes)  # A Tally.
    cursor = models.BinaryField(default=bytes)
    memory = fields.JSONField(default=dict)  # Read and changed through `remembered`.
    assessment = fields.JSONField(default=dict)

    def save(self, **options: Any) -> None:
        if "remembered" in self.__dict__:
            self.memory = msgspec.to_builtins(self.remembered)
        super().save(**options)

    @cached_property
    def remembered(self) -> "Memory":
        from console.monitoring.memory import Memory

        return Memory.of(self.memory)

    def as_shown(self, now_s: float) -> dict[str, Any]:
        """For pages, commands, the API and /metrics. A dead server must not show a tick, though alerts wait a while.

        An assessment that nobody has renewed says nothing of the present either, though its budgets still stand.
        """
        nothing: dict[str, Any] = dict.fromkeys(("at_s", "period", "tuning", "energy"))
        shown = nothing | {"alerts": [], "simulated": False} | self.assessment
        unknown = {"state": State.NO_DATA, "now": None}
        if now_s - (shown["at_s"] or 0) > silence_s():
            return shown | unknown | {"restarting": False}
        has_failed = self.problem and (self.read_s or 0) < self.judged_s and self.monitor.source != Source.GATEWAY
        return shown | unknown if has_failed and shown["state"] == State.WATCHING else shown


class Total(models.Model):
    """The running totals at one time. To roll history up is to delete the rows in between."""

    monitor = models.ForeignKey(Monitor, on_delete=models.CASCADE, related_name="totals", db_index=False)
    at_s = models.FloatField()
    step_s = models.PositiveBigIntegerField()  # The longest step of history that it is the first row of, or 0.
    data = models.BinaryField()

    class Meta:
        indexes = [models.Index(fields=["monitor", "at_s"], name="totals_by_time")]


def locked_status(**conditions: Any) -> Status | None:
    statuses = Status.objects.select_for_update(of=["self"]).select_related("monitor__target__server")
    return next(iter(statuses.defer("assessment").filter(**conditions)), None)


def only_machine(url: str | None, machine: str | None) -> str:
    """The one from which a persistent server can be reached, if it listens on loopback."""
    host = urlsplit(url or "").hostname or ""
    return machine or "" if host in ("localhost", "::1", "0.0.0.0") or host.startswith("127.") else ""


def silence_s() -> float:
    return float(SILENT_INTERVALS * settings.MONITOR_INTERVAL_S)
