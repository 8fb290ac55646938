from django.db.models import Q
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render

from console.choices.summaries import headline
from console.core.pages import Listing, flashing_bad_input, start_view
from console.jobs.events import events_after
from console.jobs.services import request_stop
from console.jobs.views import JOB_SEARCH, JOB_SORTS, JOB_STATES, job_context
from console.rollouts import proposals, services, summaries
from console.rollouts.forms import ChangeForm, ChoicesWinnerForm, WinnerForm
from console.rollouts.knob_panel import panel_url
from console.rollouts.models import Decision, Outcome, Proposal, Rollout, Watch
from console.rollouts.selectors import awaits_decision, is_overtaken
from console.runs.summaries import chart_settings
from console.studies.summaries import gain_sentences, study_headline
from console.targets.models import Setting, Target
from console.targets.selectors import CHANGEABLE

_LISTING = Listing(
    search=(
        str,
        *JOB_SEARCH,
        lambda each: (each.get_outcome_display(), each.settings_text, "returned" * (each.watch == Watch.NONE)),
    ),
    filters={"state": JOB_STATES, "outcome": {each.label.lower(): Q(outcome=each) for each in Outcome}},
    sorts=JOB_SORTS,
)


def index(request: HttpRequest) -> HttpResponse:
    waiting = Proposal.objects.filter(decision=Decision.OPEN).select_related("target")[:50]
    listed = _LISTING.context(request, Rollout.objects.defer("traffic"))
    return render(request, "rollouts/index.html", listed | {"proposals": waiting})


new = start_view(ChangeForm, title="Roll out new settings", action="Review the proposal")
new_from_study = start_view(WinnerForm, title="Roll out a study's winner", action="Review the proposal")
new_from_choice = start_view(ChoicesWinnerForm, title="Roll out a choice's winner", action="Review the proposal")


def detail(request: HttpRequest, pk: int) -> HttpResponse:
    rollout = get_object_or_404(Rollout, pk=pk)
    runs = list(rollout.runs.order_by("pk").for_listing())
    context = {
        "rollout": rollout,
        "headline": summaries.rollout_headline(rollout),
        "tone": summaries.rollout_tone(rollout),
        **summaries.changes_context(rollout),
        "handover": summaries.coming_handover(rollout),
        "watch": summaries.watch_text(rollout),
        "way": summaries.way_text(rollout),
        "awaits_decision": awaits_decision(rollout),
        "is_overtaken": is_overtaken(rollout),
        "runs": runs,
        "traffic": summaries.traffic_rows(rollout),
    }
    if rollout.watch == Watch.PROBE and (runs or rollout.is_active):
        events = [] if rollout.is_active else events_after(rollout.stream, 0)
        context["charts"] = chart_settings(rollout.slo) | {"events": events}
    return render(request, "rollouts/detail.html", job_context(rollout) | context)


def decide(request: HttpRequest, pk: int) -> HttpResponse:
    rollout, by = get_object_or_404(Rollout, pk=pk), request.user.get_username()
    if request.method != "POST":
        if not (rollout.target and awaits_decision(rollout)):
            return _on_to(request, rollout)
        if "promote" in request.GET:
            return render(request, "rollouts/promote.html", {"rollout": rollout})
        if rollout.handover:
            return _on_to(request, rollout)
        context = summaries.change_context(rollout.target, rollout.good)
        return render(request, "rollouts/roll_back.html", context | {"rollout": rollout})
    with flashing_bad_input(request):
        if "promote" in request.POST:
            services.promote(rollout, by=by)
        elif "roll_back" in request.POST:
            services.roll_back(rollout, by=by)
        elif "watch_again" in request.POST:
            services.watch_again(rollout)
        elif "stop" in request.POST:
            request_stop(rollout)
    return _on_to(request, rollout)


def proposal(request: HttpRequest, pk: int) -> HttpResponse:
    shown, by = get_object_or_404(Proposal, pk=pk), request.user.get_username()
    if request.method == "POST":
        with flashing_bad_input(request):
            if "approve" in request.POST:
                return _on_to(request, proposals.approve(shown, by=by))
            if "reject" in request.POST:
                proposals.reject(shown, by=by)
        return _on_to(request, shown)
    study = shown.study
    context = {
        "proposal": shown,
        **summaries.proposal_context(shown),
        "decision": shown.choice and headline(shown.choice),
        "evidence": study and [study_headline(study)] * (not shown.choice) + gain_sentences(study),
    }
    return render(request, "rollouts/proposal.html", context)


def return_to(request: HttpRequest, pk: int) -> HttpResponse:
    setting = get_object_or_404(Setting, pk=pk, target__in=Target.objects.filter(CHANGEABLE))
    if request.method != "POST":
        context = {"target": setting.target, "consequence": summaries.return_text(setting)}
        context |= summaries.change_context(setting.target, setting.launch)
        return render(request, "rollouts/return.html", context)
    with flashing_bad_input(request):
        return _on_to(request, services.return_to(setting, created_by=request.user.get_username()))
    return redirect("serving", setting.target_id)


def _on_to(request: HttpRequest, row: Rollout | Proposal) -> HttpResponse:
    """Someone who came from the target's page follows the change there."""
    return redirect(panel_url(row.target_id) if "from_target" in request.GET and row.target_id else row)
