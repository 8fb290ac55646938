"""A target's page: the verdict on its real traffic, its charts, and its live knobs. It never asks the server."""

import time
from datetime import timedelta
from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.utils import timezone

from benchmarks.reports.objectives import MISSED
from console.alerts import services as alerts
from console.alerts.models import Severity
from console.core.forms import reporting_bad_input
from console.jobs.views import job_context
from console.monitoring import summaries
from console.monitoring.forms import KnobForm, WatchForm
from console.monitoring.history import frozen_because
from console.monitoring.incident import Incident, changes_around, explain
from console.monitoring.models import Monitor, State
from console.monitoring.summaries import RANGES_S, chart_data
from console.rollouts.knob_panel import knob_panel, panel_url
from console.targets.models import Target
from console.targets.selectors import active_jobs, latest_check

_USUAL_RANGE = "1h"
_CHECK_IS_NEWS = timedelta(minutes=2)


def control_room(request: HttpRequest, pk: int) -> HttpResponse:
    target = get_object_or_404(Target.objects.select_related("server", "monitor__status"), pk=pk)
    monitor, posted = getattr(target, "monitor", None), request.POST if request.method == "POST" else None
    form = KnobForm(posted, monitor=monitor) if monitor else WatchForm(posted, target=target)
    if form.is_valid():
        with reporting_bad_input(form):
            form.save(by=request.user.get_username())
            return redirect(panel_url(pk) if monitor else target)
    context = {
        "target": target,
        "spec": target.spec,
        "form": form,
        "panel": knob_panel(target),
        "jobs": active_jobs()[pk],
        "firing": (firing := list(alerts.firing().filter(target=target))),
        "is_paging": any(each.severity == Severity.PAGE for each in firing),
        "runs": target.run_set.filter(study=None).for_listing()[:10],
        "studies": target.study_set.for_listing()[:10],
    }
    if check := latest_check(target):
        is_news = timezone.now() - (check.ended_at or timezone.now()) < _CHECK_IS_NEWS
        context |= job_context(check) | {"check_is_news": is_news}
    if monitor:
        context |= _traffic(monitor, request.GET.get("range", ""))
    return render(request, "targets/control_room.html", context)


def _traffic(monitor: Monitor, asked_range: str) -> dict[str, Any]:
    now_s, chosen = time.time(), asked_range if asked_range in RANGES_S else _USUAL_RANGE
    assessment = monitor.status.as_shown(now_s)
    return assessment | {
        "monitor": monitor,
        "status": monitor.status,
        "verdict": summaries.verdict_of(assessment),
        "headline": summaries.headline(assessment).partition(": ")[0],  # Its figures follow, for each objective.
        "span_s": assessment["now"] and round(assessment["now"]["span_s"]),
        "doubt": summaries.why_in_doubt(assessment["now"]),
        "caveats": summaries.caveats(monitor, assessment),
        "buckets": summaries.buckets_advice(monitor),
        "frozen": frozen_because(monitor.target),
        "incident": _incident(monitor, assessment, now_s),
        "objectives": _objectives(assessment),
        "has_budgets": any(stage["budget_s"] for stage in (assessment["now"] or {}).get("stages", ())),
        "ranges": RANGES_S,
        "range": chosen,
        "charts": chart_data(monitor, RANGES_S[chosen], now_s),
    }


def _objectives(assessment: dict[str, Any]) -> list[dict[str, Any]]:
    recent = {each["spec"]: each for each in (assessment["now"] or {}).get("objectives", [])}
    return [each | recent.get(each["spec"], {}) for each in (assessment["period"] or {}).get("objectives", [])]


def _incident(monitor: Monitor, assessment: dict[str, Any], now_s: float) -> Incident | None:
    firing, status = {each["name"]: each for each in assessment["alerts"]}, monitor.status
    if assessment["state"] == State.NO_DATA and status.read_s:
        return changes_around(monitor, status.read_s, now_s)
    missed = {each["spec"] for each in _objectives(assessment) if each.get("verdict") == MISSED}
    burning = {name.rpartition(" ")[0] for name in firing}
    suspects = [rule.objective for rule in monitor.plain_rules if str(rule) in firing]
    suspects += [each for each in monitor.slo if str(each) in missed | burning]
    if suspects and (incident := explain(monitor, suspects, now_s)):
        return incident
    others = [each["since_s"] for each in firing.values() if each["kind"] != "drift"]
    return changes_around(monitor, min(others), now_s) if others else None
