from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render

from benchmarks.errors import BadInput
from console.jobs.views import job_context
from console.serving.models import Server
from console.serving.services import start_upkeep
from console.targets.models import Target
from console.ui.pages import page_of


def detail(request: HttpRequest, pk: int) -> HttpResponse:
    target = get_object_or_404(Target, pk=pk)
    context = {
        "target": target,
        "server": Server.objects.filter(target=target).first(),
        "page": page_of(request, target.history.all()),
    }
    upkeep = target.upkeep_set.first()
    is_news = upkeep and not target.rollout_set.filter(created_at__gt=upkeep.created_at).exists()
    return render(request, "serving/detail.html", context | (job_context(upkeep) if upkeep and is_news else {}))


def stop(request: HttpRequest, pk: int) -> HttpResponse:
    target = get_object_or_404(Target, pk=pk)
    if request.method != "POST":
        return render(request, "serving/stop.html", {"target": target})
    try:
        start_upkeep(target, stops=True, created_by=request.user.get_username())
    except BadInput as error:
        messages.error(request, str(error))
    return redirect("serving", pk)
