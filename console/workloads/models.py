import msgspec
from django.db import models
from django.urls import reverse

from benchmarks.workloads.spec import Workload


class StoredWorkload(models.Model):
    name = models.CharField(max_length=100, unique=True)
    prompt_tokens = models.CharField(max_length=40, default=Workload().prompt_tokens)
    output_tokens = models.CharField(max_length=40, default=Workload().output_tokens)
    shared_prefix_tokens = models.PositiveIntegerField(default=0)
    api = models.CharField(
        "API", max_length=16, default="chat", choices=[("chat", "Chat"), ("completions", "Completions")]
    )

    class Meta:
        ordering = ["name"]
        verbose_name = "workload"

    def __str__(self) -> str:
        return self.name

    def get_absolute_url(self) -> str:
        return reverse("workloads")

    @property
    def workload(self) -> Workload:
        return msgspec.convert(self, Workload, from_attributes=True)
