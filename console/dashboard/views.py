"""The first page: outages, and then every target."""

import time
from collections import defaultdict
from dataclasses import replace
from typing import Any

from django.core.paginator import Paginator
from django.db import DatabaseError, connection
from django.db.models import Q
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.shortcuts import render

from benchmarks.reports.objectives import MISSED
from console.alerts.models import Severity
from console.alerts.services import firing
from console.core.pages import BY_NAME, Listing, highest
from console.dashboard.glances import Glance, glances
from console.dashboard.sparklines import SPAN_S, sparklines
from console.monitoring.models import State
from console.runs.models import Run
from console.studies.models import Study
from console.targets.models import Target
from console.targets.selectors import SERVING

_WORST = "worst first"
_PAGE_SIZE = 25  # Each sparkline decodes 30 rows of totals.
_MOST_ROWS_WITHOUT_SEARCH = 10
_MOST_OUTAGES = 10
_LISTING = Listing(
    search=("name", "url", "command", "model", "gpu_model"),
    filters={"kind": {"attached": Q(command__isnull=True), "managed": Q(command__isnull=False), "serving": SERVING}},
    sorts={_WORST: "pk"} | BY_NAME | {"price": ("currency", highest("price_per_hour"))},
)


def home(request: HttpRequest) -> HttpResponse:
    now_s = time.time()
    rows = glances(lambda status: status.as_shown(now_s))
    found, finder = _found(request, rows)
    page = Paginator(found, _PAGE_SIZE).get_page(request.GET.get("page"))
    outages = _outages(rows)
    drawn = sparklines([*page, *(each["row"] for each in outages[:_MOST_OUTAGES])], now_s)
    context = {
        "has_targets": bool(rows),
        "finder": finder if finder["is_narrowed"] or len(rows) > _MOST_ROWS_WITHOUT_SEARCH else None,
        "page": page,
        "rows": [(each, drawn.get(each.target.pk)) for each in page],
        "span_s": SPAN_S,
        "outages": [each | {"sparkline": drawn.get(each["row"].target.pk)} for each in outages[:_MOST_OUTAGES]],
        "outage_count": len(outages),
        "missed": sum(each.tone == MISSED for each in rows),
        "studies": Study.objects.for_listing()[:5],
        "runs": Run.objects.filter(study=None).for_listing()[:5],
    }
    return render(request, "dashboard/home.html", context)


def health(request: HttpRequest) -> HttpResponse:
    try:
        with connection.cursor() as cursor:
            cursor.execute("SELECT 1")
    except DatabaseError:
        return JsonResponse({"status": "no database"}, status=503)
    return JsonResponse({"status": "ok"})


def _found(request: HttpRequest, rows: list[Glance]) -> tuple[list[Glance], dict[str, Any]]:
    """With the finder's choices. The database knows no verdict, so the order by it is kept from `rows`."""
    by_pk = {each.target.pk: each for each in rows}
    listing = replace(_LISTING, search=(*_LISTING.search, lambda target: by_pk[target.pk].texts))
    targets = Target.objects.filter(pk__lte=max(by_pk, default=0))
    found = {each.pk: by_pk[each.pk] for each in listing.narrowed(request, targets)}
    is_sorted = request.GET.get("sort") in listing.sorts.keys() - {_WORST}
    ordered = [found[pk] for pk in (found if is_sorted else by_pk) if pk in found]
    return ordered, listing.context(request, targets.none())["finder"]


def _outages(rows: list[Glance]) -> list[dict[str, Any]]:
    """Targets that page someone, and then those that have fallen silent and soon will. No search hides them."""
    pages, outages = defaultdict(list), []
    for alert in firing().filter(severity=Severity.PAGE).order_by("pk"):
        pages[alert.target_id].append(alert)
    for row in rows:
        status = row.target.monitor.status if row.assessment else None
        is_unread = row.assessment and row.assessment["state"] == State.NO_DATA and not row.assessment["restarting"]
        is_silent = bool(is_unread and status and (status.read_s or status.problem))
        if is_silent or pages[row.target.pk]:
            outages.append({"row": row, "pages": pages[row.target.pk], "silent": status if is_silent else None})
    return sorted(outages, key=lambda each: not each["pages"])
