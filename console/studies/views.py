from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_POST

from benchmarks.units import parse_duration_s
from console.core.pages import SOURCES, Listing, flashing_bad_input, start_view, verdicts_in
from console.jobs.events import events_after
from console.jobs.models import State
from console.jobs.views import JOB_SEARCH, JOB_SORTS, JOB_STATES, job_context
from console.runs.summaries import chart_settings
from console.studies import summaries
from console.studies.forms import CapacityForm, StudyForm, SweepForm
from console.studies.models import Study
from console.studies.services import resume_study, start_demo

_LISTING = Listing(
    search=JOB_SEARCH,
    filters={"state": JOB_STATES, "verdict": verdicts_in("verdict"), "source": SOURCES},
    sorts=JOB_SORTS,
)

index = _LISTING.view("studies/index.html", Study.objects.for_listing())
new = start_view(StudyForm, template="studies/new.html", title="New study", action="Start study")
new_capacity = start_view(CapacityForm, title="How much traffic can it take?", action="Find out")
new_sweep = start_view(SweepForm, title="New sweep", action="Start sweep")


@require_POST
def demo(request: HttpRequest) -> HttpResponse:
    return redirect(start_demo(created_by=request.user.get_username()))


@require_POST
def resume(request: HttpRequest, pk: int) -> HttpResponse:
    study = get_object_or_404(Study, pk=pk)
    with flashing_bad_input(request):
        resume_study(pk, more_s=parse_duration_s(more) if (more := request.POST.get("budget")) else None)
    return redirect(study)


def detail(request: HttpRequest, pk: int) -> HttpResponse:
    study = get_object_or_404(Study, pk=pk)
    charts = chart_settings(study.slo) | {"events": [] if study.is_active else events_after(study.stream, 0)}
    if study.is_sweep:
        sweep = summaries.sweep_result(study)
        shown = {"charts": charts | {"sweep": sweep}, "headline": sweep["summary"]}
        return render(request, "studies/sweep.html", job_context(study) | _trials_context(study) | shown)
    context = {
        "charts": charts | summaries.study_charts(study),
        "headline": summaries.study_headline(study),
        "gains": summaries.gain_sentences(study),
        "comparison": summaries.comparison(study),
        "deployment": (deployment := summaries.deployment_of(study)),
        "serve_with": deployment.get("command") or deployment.get("flags"),
        "advice": summaries.advice(study),
    }
    return render(request, "studies/detail.html", job_context(study) | _trials_context(study) | context)


def trials(request: HttpRequest, pk: int) -> HttpResponse:
    """The table alone, which a live page fetches again after each trial."""
    return render(request, "studies/_trials.html", _trials_context(get_object_or_404(Study, pk=pk)))


def _trials_context(study: Study) -> dict[str, Any]:
    plan, findings = study.plan, {} if study.is_sweep else study.findings or {}
    outcomes = findings.get("outcomes", {})
    if study.state != State.COMPLETED and findings.get("best"):
        outcomes = outcomes | {str(findings["best"]): "The best so far."}
    return {
        "study": study,
        "plan": plan,
        "knob_names": study.knob_names,
        "trials": [(trial, outcomes.get(str(trial.number), "")) for trial in study.trials.order_by("pk").for_listing()],
    }
