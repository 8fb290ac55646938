import contextlib
from datetime import datetime

from django.contrib import messages
from django.db.models import Count, Max, Q
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_POST

from benchmarks.errors import BadInput, TailtunerError
from console.alerts import services
from console.alerts.forms import ReceiverForm, SilenceForm
from console.alerts.models import Alert, Delivery, Format, Progress, Receiver, Severity
from console.alerts.receivers import remove_receiver, send_test
from console.alerts.services import firing
from console.core.pages import BY_AGE, BY_NAME, Listing, delete_view, edit_view, start_view
from console.core.search import Shown
from console.targets.models import Target


def _when_sent(ended_at: datetime | None, attempts: int, due_at: datetime, created_at: datetime) -> object:
    return ended_at or (("again at", due_at) if attempts else ("since", created_at))


_EARLIER = Listing(
    search=(
        *("severity", "title", "target_name", "kind", "fired_at"),
        Shown(lambda is_notice, resolved_at: "a notice" if is_notice else resolved_at, "is_notice", "resolved_at"),
    ),
    fixed_by="resolved_at",
    filters={"severity": {each: Q(severity=each) for each in Severity.values}},
    sorts=BY_AGE | {"target": "target_name"},
)
_RECEIVERS = Listing(
    search=(
        *("name", "shown_address", Receiver.get_format_display),
        lambda each: (f"{each.least_severity} and above", ", ".join(each.target_names) or "every target"),
        lambda each: (not each.is_enabled and "off", each.delivered_at or "none yet", each.waiting),
    ),
    filters={
        "format": {each: Q(format=each) for each in Format.values},
        "state": {"on": Q(is_enabled=True), "off": Q(is_enabled=False)},
    },
    sorts=BY_NAME,
)
_DELIVERIES = Listing(
    search=(
        *("alert__title", "alert__target_name", "receiver__name", "news", "note", "attempts"),
        Shown(lambda progress: Progress(progress).label, "progress"),
        Shown(_when_sent, "ended_at", "attempts", "due_at", "created_at"),
    ),
    filters={"state": {str(each.label): Q(progress=each) for each in Progress}},
    sorts=BY_AGE | {"receiver": "receiver__name"},
)

list_deliveries = _DELIVERIES.view("alerts/deliveries.html", Delivery.objects.select_related("receiver", "alert"))
new_silence = start_view(SilenceForm, title="Silence alerts", action="Silence")
edit_receiver = edit_view(ReceiverForm, noun="receiver")
_LOST = "The history of its deliveries goes too."
delete_receiver = delete_view(Receiver, noun="receiver", back="receivers", stays=_LOST, remove=remove_receiver)


def index(request: HttpRequest) -> HttpResponse:
    in_force = services.silences_in_force()
    worst_first = sorted(firing(), key=lambda alert: Severity.values.index(alert.severity))
    context = {
        "firing": [(alert, services.silence_over(alert, in_force)) for alert in worst_first],
        "silences": in_force,
        **_EARLIER.context(request, Alert.objects.exclude(resolved_at=None)),
        "stuck": Delivery.objects.filter(progress=Progress.WAITING).exclude(note="").select_related("receiver").first(),
    }
    return render(request, "alerts/index.html", context)


def detail(request: HttpRequest, pk: int) -> HttpResponse:
    alert = get_object_or_404(Alert, pk=pk)
    silence = alert.is_firing and services.silence_over(alert, services.silences_in_force())
    deliveries = alert.deliveries.select_related("receiver")
    return render(request, "alerts/detail.html", {"alert": alert, "silence": silence, "deliveries": deliveries})


@require_POST
def end_silence(request: HttpRequest, pk: int) -> HttpResponse:
    with contextlib.suppress(BadInput):  # It is over either way.
        services.end_silence(pk)
    return redirect("alerts")


def list_receivers(request: HttpRequest) -> HttpResponse:
    rows = Receiver.objects.annotate(
        delivered_at=Max("deliveries__ended_at", filter=Q(deliveries__progress=Progress.DELIVERED)),
        waiting=Count("deliveries", filter=Q(deliveries__progress=Progress.WAITING)),
    )
    known = {"known_names": set(Target.objects.values_list("name", flat=True))}
    return render(request, "alerts/receivers.html", _RECEIVERS.context(request, rows) | known)


@require_POST
def try_receiver(request: HttpRequest, pk: int) -> HttpResponse:
    receiver = get_object_or_404(Receiver, pk=pk)
    try:
        send_test(receiver)
        messages.success(request, f"{receiver} accepted the test.")
    except TailtunerError as error:
        messages.error(request, f"The test of {receiver} failed. {error}")
    return redirect("receivers")
