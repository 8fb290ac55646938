from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render

from console.jobs.views import job_context
from console.runs.forms import BenchmarkForm
from console.runs.models import Run
from console.runs.presenting import chart_settings, latency_rows
from console.ui.pages import page_of, start_page


def index(request: HttpRequest) -> HttpResponse:
    return render(
        request, "runs/index.html", {"page": page_of(request, Run.objects.filter(study=None).defer("charts"))}
    )


def new(request: HttpRequest) -> HttpResponse:
    return start_page(request, BenchmarkForm, template="runs/new.html")


def detail(request: HttpRequest, pk: int) -> HttpResponse:
    run = get_object_or_404(Run, pk=pk)
    if run.study and run.is_active:  # A trial's live chart is its study's.
        return redirect(run.study)
    charts: dict[str, Any] = chart_settings(run.slo) | (run.charts or {}) | {"warmup_s": run.load.warmup_s}
    context = {"run": run, "charts": charts, "latency_rows": run.report and latency_rows(run.report)}
    return render(request, "runs/detail.html", job_context(run) | context)
