from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.utils import timezone
from django.views.decorators.http import require_POST

from benchmarks.units import parse_duration_s
from console.core.pages import SOURCES, Listing, flashing_bad_input, start_view, verdicts_in
from console.core.search import Shown, shown_verdict
from console.core.templatetags import rate
from console.jobs.events import events_after
from console.jobs.models import State
from console.jobs.views import JOB_SEARCH, JOB_SORTS, JOB_STATES, job_context
from console.runs.summaries import chart_settings
from console.studies import page, summaries
from console.studies.forms import CapacityForm, StudyForm, SweepForm
from console.studies.models import Study
from console.studies.services import resume_study, start_demo
from tuner.searches import SWEEP

_LISTING = Listing(
    search=(
        Shown(
            lambda pk, strategy: f"{'Sweep' if strategy == SWEEP else 'Study'} {pk}", "id", "plan_snapshot__strategy"
        ),
        shown_verdict("verdict"),
        Shown(
            lambda proved, best: proved not in (None, best) and "lower load proved",
            "findings__proved",
            "findings__best",
        ),
        *JOB_SEARCH,
        Shown(", ".join, "slo_specs"),
        Shown(rate, "best__report__goodput_rps"),
        Shown(lambda rate_rps: f"baseline {rate(rate_rps)}", "baseline__report__goodput_rps"),
        Shown(lambda rate_rps: rate_rps and rate(rate_rps), "findings__proved_rps"),
    ),
    fixed_by="ended_at",
    filters={"state": JOB_STATES, "verdict": verdicts_in("verdict"), "source": SOURCES},
    sorts=JOB_SORTS,
)

index = _LISTING.view("studies/index.html", Study.objects.for_listing())
new = start_view(StudyForm, title="New study", action="Start study")
new_capacity = start_view(CapacityForm, title="Find a capacity", action="Start study")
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
    goal = summaries.goal_of(study)
    charts = chart_settings(study.slo) | {
        "events": [] if study.is_active else events_after(study.stream, 0),
        "goal": {"label": goal.label, "unit": goal.unit},
    }
    if running := study.trials.filter(state=State.RUNNING).values("number", "started_at").last():
        age_s = (timezone.now() - (running["started_at"] or timezone.now())).total_seconds()
        charts["running"] = {"number": running["number"], "age_s": age_s}
    context = job_context(study) | _trials_context(study) | {"charts": charts}
    if study.is_sweep:
        charts["sweep"] = summaries.sweep_result(study)
        return render(request, "studies/sweep.html", context)
    if not study.is_active:
        context |= {
            "headline": summaries.study_headline(study),
            "next_step": page.next_step(study),
            "rollout_url": page.rollout_url(study),
            "changes": summaries.changes_of(study),
            "gains": summaries.gain_sentences(study),
            "comparison": summaries.comparison(study),
            "deployment": summaries.deployment_of(study),
            "advice": summaries.advice(study),
        }
    return render(request, "studies/detail.html", context)


def trials(request: HttpRequest, pk: int) -> HttpResponse:
    """The parts that a live page fetches again after each trial."""
    return render(request, "studies/_live_parts.html", _trials_context(get_object_or_404(Study, pk=pk)))


def _trials_context(study: Study) -> dict[str, Any]:
    runs = list(study.trials.order_by("pk").for_listing())
    rows = page.trial_rows(study, runs)
    first = [] if study.is_sweep else [study.best, study.baseline]  # A sweep reads in the order of its loads.
    return {
        "study": study,
        "plan": study.plan,
        "standing": study.is_active and not study.is_sweep and page.standing(study, runs),
        "deciding": sorted((row for row in rows if row.decides), key=lambda row: [row.run != each for each in first]),
        "guiding": [row for row in rows if not row.decides],
        "trial_points": page.trial_points(study, rows),
    }
