from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_POST

from console.accounts.roles import current_actor
from console.core.pages import confirm_delete, edit_page, flashing_bad_input, page_of
from console.jobs.views import job_context
from console.targets import services
from console.targets.forms import TargetForm
from console.targets.models import Server, Target
from console.targets.selectors import outage_warnings


def edit(request: HttpRequest, pk: int | None = None) -> HttpResponse:
    is_admin = current_actor().is_admin
    may_delete = is_admin or not any(target.is_privileged for target in Target.objects.filter(pk=pk or 0))
    return edit_page(request, TargetForm, pk, noun="target", may_delete=may_delete, is_admin=is_admin)


@require_POST
def check(request: HttpRequest, pk: int) -> HttpResponse:
    target = get_object_or_404(Target, pk=pk)
    return redirect(services.start_check(target, created_by=request.user.get_username()))


def history(request: HttpRequest, pk: int) -> HttpResponse:
    target = get_object_or_404(Target, pk=pk)
    server = Server.objects.filter(target=target).first()
    context = {"target": target, "server": server, "page": page_of(request, target.history.all())}
    upkeep = target.upkeep_set.first()
    is_news = upkeep and not target.rollout_set.filter(created_at__gt=upkeep.created_at).exists()
    return render(request, "targets/history.html", context | (job_context(upkeep) if upkeep and is_news else {}))


def stop(request: HttpRequest, pk: int) -> HttpResponse:
    target = get_object_or_404(Target, pk=pk)
    if request.method != "POST":
        return render(request, "targets/stop.html", {"target": target, "warnings": outage_warnings(target)})
    with flashing_bad_input(request):
        services.start_upkeep(target, stops=True, created_by=request.user.get_username())
    return redirect("serving", pk)


def delete(request: HttpRequest, pk: int) -> HttpResponse:
    target = get_object_or_404(Target, pk=pk)
    if target.is_privileged and not current_actor().is_admin:
        raise PermissionDenied("Only an admin may remove a target that has a launch command or credentials.")
    with flashing_bad_input(request):
        services.check_removal(target)
        stays = "Its credentials, its proposals and the history of its settings go too. Its runs and studies stay."
        return confirm_delete(request, target, noun="target", back="targets", stays=stays)
    return redirect("serving", pk)
