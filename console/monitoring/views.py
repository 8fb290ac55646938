from urllib.parse import urlencode

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import reverse
from django.views.decorators.http import require_POST

from console.core.forms import reporting_bad_input
from console.core.pages import flashing_bad_input
from console.monitoring import tuning
from console.monitoring.forms import MonitorForm, PrometheusRuleForm
from console.monitoring.models import Monitor
from console.monitoring.prometheus import YAML, export_rules
from console.targets.models import Target


def to_control_room(request: HttpRequest, pk: int) -> HttpResponse:
    """Stored alerts and bookmarks link here."""
    query = request.GET.urlencode()
    return redirect(reverse("target", args=[pk]) + (query and f"?{query}"))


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
    with flashing_bad_input(request):
        return _download(monitor, "rules")
    return redirect(monitor)


def prometheus_rule(request: HttpRequest, pk: int) -> HttpResponse:
    monitor, form = get_object_or_404(Monitor, target=pk), PrometheusRuleForm(request.GET or None)
    if form.is_valid():
        with reporting_bad_input(form):
            return _download(monitor, "prometheusrule", form.cleaned_data["label"])
    return render(request, "monitoring/prometheus_rule.html", {"form": form, "monitor": monitor})


def _download(monitor: Monitor, kind: str, *labels: str) -> HttpResponse:
    headers = {"Content-Disposition": f'attachment; filename="tailtuner-{monitor.target_id}.{kind}.yml"'}
    return HttpResponse(export_rules([monitor], kind, labels), content_type=YAML, headers=headers)


@require_POST
def propose_study(request: HttpRequest, pk: int) -> HttpResponse:
    monitor = get_object_or_404(Monitor, target=pk)
    with flashing_bad_input(request):
        workload = tuning.live_workload(monitor)
        messages.info(request, f"The workload {workload} has the lengths of the last hour's requests.")
        chosen = {"target": pk, "workload": workload.pk, "slo": tuning.stored_slo_of(monitor).pk}
        return redirect(f"{reverse('study-new')}?{urlencode(chosen)}")
    return redirect(monitor)
