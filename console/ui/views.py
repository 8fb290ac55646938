from django.db import DatabaseError, connection
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.shortcuts import render

from benchmarks.reports.objectives import MISSED
from console.monitoring.fleet import fleet
from console.runs.models import Run
from console.studies.models import Study

_SEEN_AT_A_GLANCE = 10


def home(request: HttpRequest) -> HttpResponse:
    glances, words = fleet(), request.GET.get("q", "").casefold().split()
    context = {
        "has_targets": bool(glances),
        "is_searchable": bool(words) or len(glances) > _SEEN_AT_A_GLANCE,
        "fleet": [each for each in glances if all(word in f"{each.name} {each.verdict}".casefold() for word in words)],
        "missed": sum(each.tone == MISSED for each in glances),
        "studies": Study.objects.for_listing()[:5],
        "runs": Run.objects.filter(study=None).for_listing()[:5],
    }
    return render(request, "ui/home.html", context)


def health(request: HttpRequest) -> HttpResponse:
    try:
        with connection.cursor() as cursor:
            cursor.execute("SELECT 1")
    except DatabaseError:
        return JsonResponse({"status": "no database"}, status=503)
    return JsonResponse({"status": "ok"})
