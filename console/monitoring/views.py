import time
from typing import Any
from urllib.parse import urlencode

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import reverse
from django.views.decorators.http import require_POST

from benchmarks.reports.objectives import MISSED
from console.alerts import services as alerts
from console.core.forms import reporting_bad_input
from console.core.pages import flashing_bad_input
from console.monitoring import summaries, tuning
from console.monitoring.forms import MonitorForm
from console.monitoring.history import frozen_because
from console.monitoring.incident import Incident, changes_around, explain
from console.monitoring.models import Monitor, State, current
from console.monitoring.prometheus import export_rules
from console.monitoring.summaries import RANGES_S, chart_data
from console.targets.models import Target

_USUAL_RANGE = "1h"


def detail(request: HttpRequest, pk: int) -> HttpResponse:
    target = get_object_or_404(Target, pk=pk)
    if not (monitor := Monitor.objects.select_related("status", "target__server").filter(target=target).first()):
        return render(request, "monitoring/unmonitored.html", {"target": target})
    now_s, asked = time.time(), request.GET.get("range", "")
    assessment, chosen = current(monitor.status.assessment, now_s), asked if asked in RANGES_S else _USUAL_RANGE
    context = assessment | {
        "target": target,
        "monitor": monitor,
        "status": monitor.status,
        "verdict": summaries.verdict_of(assessment),
        "headline": summaries.headline(assessment),
        "caveats": summaries.caveats(monitor, assessment),
        "firing": alerts.firing().filter(target=target),
        "frozen": frozen_because(target),
        "incident": _incident(monitor, assessment, now_s),
        "objectives": _objectives(assessment),
        "has_budgets": any(stage["budget_s"] for stage in (assessment["now"] or {}).get("stages", ())),
        "ranges": RANGES_S,
        "range": chosen,
        "charts": chart_data(monitor, RANGES_S[chosen], now_s),
    }
    return render(request, "monitoring/detail.html", context)


def edit(request: HttpRequest, pk: int) -> HttpResponse:
    target = get_object_or_404(Target, pk=pk)
    form = MonitorForm(request.POST if request.method == "POST" else None, target=target)
    if form.is_valid():
        with reporting_bad_input(form):
            monitor = form.save()
            messages.success(request, f"Saved. The next reading of {target} uses these settings.")
            return redirect(monitor)
    delete_url = form.monitor and reverse("monitor-delete", args=[pk])
    return render(request, "ui/edit.html", {"form": form, "title": f"Monitor {target}", "delete_url": delete_url})


def delete(request: HttpRequest, pk: int) -> HttpResponse:
    monitor = get_object_or_404(Monitor, target=pk)
    if request.method != "POST":
        return render(request, "monitoring/confirm_delete.html", {"monitor": monitor})
    monitor.delete()
    messages.success(request, f"{monitor.target} is no longer monitored.")
    return redirect(monitor.target)


def rules(request: HttpRequest, pk: int) -> HttpResponse:
    monitor = get_object_or_404(Monitor, target=pk)
    headers = {"Content-Disposition": f'attachment; filename="tailtuner-{pk}.rules.yml"'}
    with flashing_bad_input(request):
        return HttpResponse(export_rules([monitor]), content_type="application/yaml; charset=utf-8", headers=headers)
    return redirect(monitor)


@require_POST
def propose_study(request: HttpRequest, pk: int) -> HttpResponse:
    monitor = get_object_or_404(Monitor, target=pk)
    with flashing_bad_input(request):
        workload = tuning.live_workload(monitor)
        messages.info(request, f"The workload {workload} has the lengths of the last hour's requests.")
        chosen = {"target": pk, "workload": workload.pk, "slo": tuning.stored_slo_of(monitor).pk}
        return redirect(f"{reverse('study-new')}?{urlencode(chosen)}")
    return redirect(monitor)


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
