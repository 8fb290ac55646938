import time
from functools import partial
from typing import Any

import msgspec
from django.contrib import messages
from django.db.models import Count, Q
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import reverse
from django.views.decorators.cache import never_cache
from django.views.decorators.csrf import csrf_exempt
from django.views.decorators.http import require_POST

from benchmarks.errors import BadInput
from console.core.flags import without_flags
from console.core.pages import (
    BY_NAME,
    Listing,
    confirm_delete,
    edit_view,
    flashing_bad_input,
    made_once,
    start_page,
    start_view,
)
from console.core.removal import removal_warnings
from console.gateways import captures, previews, services, summaries, sync
from console.gateways.forms import CacheForm, CallerKeyForm, GatewayForm, PreviewForm, ShiftForm
from console.gateways.models import SILENCE_S, CallerKey, Gateway, Preview, Shift
from console.gateways.signals import token_warnings
from console.jobs.views import job_context
from console.rollouts.summaries import VERDICTS
from gateway import records

_HOURS = {"1": "hour", "6": "6 hours", "24": "24 hours"}


def _shown(gateway: Any) -> tuple[object, ...]:
    replicas = [f"{each.target}{' (fallback)' * each.is_fallback}" for each in gateway.members.all()]
    return replicas, ", ".join(map(str, gateway.slo)) or "none", f"{gateway.running} of {gateway.instance_count}"


_LISTING = Listing(search=("name", _shown), sorts=BY_NAME)
edit = edit_view(GatewayForm, noun="gateway")
new_preview = start_view(PreviewForm, title="Preview a response cache", action="Send the prompts twice")
new_shift = start_view(ShiftForm, title="Shift traffic to new replicas", action="Start the shift")


def index(request: HttpRequest) -> HttpResponse:
    is_live = Q(instances__seen_s__gt=time.time() - SILENCE_S, instances__has_left=False)
    gateways = Gateway.objects.select_related("stored_slo").prefetch_related("members__target")
    context = _LISTING.context(request, gateways.annotate(running=Count("instances", filter=is_live)))
    return render(request, "gateways/index.html", context | {"previews": Preview.objects.order_by("-pk")[:10]})


def delete(request: HttpRequest, pk: int) -> HttpResponse:
    gateway = get_object_or_404(Gateway, pk=pk)
    with flashing_bad_input(request):
        services.require_no_shift(gateway)
        stays = "Its token, callers' keys, records and shifts go with it. Its targets and saved runs stay."
        return confirm_delete(request, gateway, noun="gateway", back="gateways", stays=stays)
    return redirect(gateway)


def detail(request: HttpRequest, pk: int) -> HttpResponse:
    gateway = get_object_or_404(Gateway, pk=pk)
    shifts = [(each, summaries.shift_outcome(each)) for each in gateway.shifts.all()[:10]]
    context = {"gateway": gateway, "hours": _HOURS, "shifts": shifts}
    with flashing_bad_input(request):
        context |= summaries.gateway_context(gateway)
    return render(request, "gateways/detail.html", context)


@never_cache
def token(request: HttpRequest, pk: int) -> HttpResponse:
    gateway, console = get_object_or_404(Gateway, pk=pk), request.build_absolute_uri("/").rstrip("/")
    if request.method != "POST":
        return render(request, "gateways/confirm_token.html", {"gateway": gateway, "warnings": token_warnings(gateway)})
    if not (secret := made_once(request, lambda: services.new_token(gateway))):
        return redirect(gateway)
    command = f"TAILTUNER_TOKEN_GATEWAY={secret} tailtuner gateway --console {console} --port 8080"
    return render(request, "gateways/secret.html", {"gateway": gateway, "title": "Its new token", "text": command})


@never_cache
@require_POST
def add_key(request: HttpRequest, pk: int) -> HttpResponse:
    gateway, form = get_object_or_404(Gateway, pk=pk), CallerKeyForm(request.POST)
    if not form.is_valid():
        messages.error(request, "Give the caller a name, and perhaps a cohort, of up to 100 characters.")
        return redirect(gateway)
    if not (key := made_once(request, lambda: services.new_caller_key(gateway, **form.cleaned_data))):
        return redirect(gateway)
    title = f"The key of {form.cleaned_data['name']}"
    return render(request, "gateways/secret.html", {"gateway": gateway, "title": title, "text": key})


@require_POST
def remove_key(request: HttpRequest, pk: int) -> HttpResponse:
    key = get_object_or_404(CallerKey, pk=pk)
    messages.warning(request, " ".join(removal_warnings(key)))
    key.delete()
    return redirect(key.gateway)


@require_POST
def save_traffic(request: HttpRequest, pk: int) -> HttpResponse:
    gateway, asked = get_object_or_404(Gateway, pk=pk), request.POST.get("hours", "")
    hours = int(asked) if asked in _HOURS else 1
    with flashing_bad_input(request):
        if "workload" in request.POST:
            return redirect(captures.save_as_workload(gateway, hours=hours))
        return redirect(captures.save_as_run(gateway, hours=hours, created_by=request.user.get_username()))
    return redirect(gateway)


@require_POST
def tune(request: HttpRequest, pk: int) -> HttpResponse:
    gateway, workload = get_object_or_404(Gateway, pk=pk), None
    try:
        workload = captures.yesterdays_workload(gateway)
        return redirect(captures.tune_staging(gateway, workload, created_by=request.user.get_username()))
    except BadInput as error:
        messages.warning(request, without_flags(error))
    if workload:
        return redirect(f"{reverse('study-new')}?workload={workload.pk}&slo={gateway.stored_slo_id or ''}")
    return redirect(gateway)


def cache(request: HttpRequest, pk: int) -> HttpResponse:
    gateway = get_object_or_404(Gateway, pk=pk)
    return start_page(request, partial(CacheForm, gateway), title=f"The response cache of {gateway}", action="Save")


def preview(request: HttpRequest, pk: int) -> HttpResponse:
    job = get_object_or_404(Preview, pk=pk)
    words = previews.in_words(job.result) if job.result else {}
    return render(request, "gateways/preview.html", job_context(job) | words)


def shift(request: HttpRequest, pk: int) -> HttpResponse:
    shown = get_object_or_404(Shift, pk=pk)
    if request.method == "POST":
        with flashing_bad_input(request):
            services.decide(shown, to_new="promote" in request.POST, by=request.user.get_username())
        return redirect(shown)
    context = {
        "shift": shown,
        "headline": summaries.shift_headline(shown),
        "tone": VERDICTS.get(summaries.shift_outcome(shown), ""),
        "is_latest": services.is_latest(shown),
        "simulated": summaries.is_simulated(shown),
    }
    return render(request, "gateways/shift.html", job_context(shown) | context)


@csrf_exempt
@never_cache
@require_POST
def sync_instance(request: HttpRequest) -> HttpResponse:
    """A gateway's own token opens this, and nothing else."""
    scheme, _, given = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() != "bearer":
        return JsonResponse({"error": "Send the gateway's token as a bearer token."}, status=400)
    if not (gateway := services.gateway_with(given)):
        return JsonResponse({"error": "No gateway has this token. Its page makes a new one."}, status=401)
    try:
        report = msgspec.json.decode(request.body, type=records.InstanceReport)
    except (ValueError, RecursionError) as error:
        return JsonResponse({"error": f"The report cannot be read: {error}"}, status=400)
    try:
        if report.format > records.FORMAT:
            raise BadInput("This gateway is newer than the console. Upgrade the console.")
        return HttpResponse(msgspec.json.encode(sync.sync(gateway, report)), content_type="application/json")
    except BadInput as error:
        return JsonResponse({"error": str(error)}, status=409)
