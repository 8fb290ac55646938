import msgspec
from django.db import models
from django.urls import reverse

from benchmarks.errors import BadInput
from benchmarks.workloads.spec import Workload
from console.audit.tracking import Named
from console.core.database import fields

FILE_FORMAT = 2  # Of a stored file's data and of its description, which are written together.


class StoredFile(models.Model):
    """A trace or a set of prompts, already read. It is named by its content, so a run's snapshot can refer to it."""

    digest = fields.CharField(max_length=64, unique=True)
    format = models.PositiveBigIntegerField(default=FILE_FORMAT)
    data = models.BinaryField()
    description = fields.JSONField()
    stored_at = models.DateTimeField(auto_now=True)

    def check_format(self) -> None:
        if self.format > FILE_FORMAT:
            raise BadInput(
                f"This file is stored in format {self.format}, by a newer tailtuner. Upgrade, or give the file again.",
                field="workload",
            )


class StoredWorkload(Named):
    prompt_tokens = fields.CharField(max_length=40, default=Workload().prompt_tokens)
    output_tokens = fields.CharField(max_length=40, default=Workload().output_tokens)
    shared_prefix_tokens = models.PositiveBigIntegerField(default=0)
    api = fields.CharField(
        "API", max_length=16, default="chat", choices=[("chat", "Chat"), ("completions", "Completions")]
    )
    turns = fields.CharField(max_length=40, blank=True, default="")
    think_time = fields.CharField(max_length=40, blank=True, default="")
    extra_body = fields.CharField(max_length=100_000, blank=True, default="")
    scale_to_tokens = models.PositiveBigIntegerField("Scale to a context of (tokens)", null=True, blank=True)
    file = fields.JSONField(null=True, blank=True)  # A FileInfo.

    class Meta(Named.Meta):
        verbose_name = "workload"

    def get_absolute_url(self) -> str:
        return reverse("workload", args=[self.pk]) if self.file else reverse("workloads")

    @property
    def workload(self) -> Workload:
        return msgspec.convert(self, Workload, from_attributes=True)
