"""The home page lists every target, worst first, in the same few queries however many there are."""

import time
from collections import defaultdict
from typing import Any, NamedTuple

from django.db import DatabaseError, connection
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.shortcuts import render

from benchmarks.monitoring.compliance import NOW_S
from benchmarks.monitoring.wording import format_budget, format_latency, format_rates
from benchmarks.reports.objectives import INCONCLUSIVE, MET, MISSED
from benchmarks.reports.wording import VERDICT_MARKS
from benchmarks.slo import METRIC_LABELS
from console.alerts.models import Severity
from console.jobs.models import ACTIVE_STATES
from console.jobs.models import State as JobState
from console.jobs.services import job_models
from console.monitoring.models import State, current
from console.runs.models import Run
from console.studies.models import Study
from console.targets.models import Target

_WORST_FIRST = [MISSED, State.NO_DATA, INCONCLUSIVE, State.OWN_LOAD, MET, State.STOPPED]
_MOST_ROWS_WITHOUT_SEARCH = 10


class _ActiveJob(NamedTuple):
    label: str
    url: str
    is_queued: bool


class _FleetRow(NamedTuple):
    pk: int
    name: str
    jobs: list[_ActiveJob]
    assessment: dict[str, Any] | None = None  # None: it is not monitored.
    verdict: str = ""
    tone: str = ""
    alert: str = ""
    budget: str = ""
    p99: str = ""
    p99_of: str = ""
    goodput: str = ""


def home(request: HttpRequest) -> HttpResponse:
    rows, words = fleet(), request.GET.get("q", "").casefold().split()
    context = {
        "has_targets": bool(rows),
        "is_searchable": bool(words) or len(rows) > _MOST_ROWS_WITHOUT_SEARCH,
        "fleet": [each for each in rows if all(word in f"{each.name} {each.verdict}".casefold() for word in words)],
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


def fleet() -> list[_FleetRow]:
    now_s, jobs = time.time(), _active_jobs()
    targets = Target.objects.values_list("pk", "name", "monitor__status__assessment")
    rows = [
        _FleetRow(pk, name, jobs[pk]) if stored is None else _monitored_row(pk, name, jobs[pk], current(stored, now_s))
        for pk, name, stored in targets
    ]
    return sorted(rows, key=_badness)


def _monitored_row(pk: int, name: str, jobs: list[_ActiveJob], assessment: dict[str, Any]) -> _FleetRow:
    now, state = assessment["now"], assessment["state"]
    alerts = sorted(assessment["alerts"], key=lambda each: Severity.values.index(each["severity"]))
    more = f" (and {len(alerts) - 1} more)" if len(alerts) > 1 else ""
    return _FleetRow(
        pk,
        name,
        jobs,
        assessment,
        verdict=f"{VERDICT_MARKS[now['verdict']]} {now['verdict']}" if now else f"? {State(state).label.lower()}",
        tone=now["verdict"] if now else "warning" if state == State.NO_DATA else "",
        alert=f"{alerts[0]['severity'].capitalize()}: {alerts[0]['title']}{more}" if alerts else "",
        budget=format_budget(_budget(assessment)),
        p99=format_latency(now and now["p99_s"]),
        p99_of=f"{METRIC_LABELS[now['metric']]}, last {'5 min' if now['window_s'] == NOW_S else 'hour'}" if now else "",
        goodput=format_rates(now and now["goodput_rps"]),
    )


def _budget(assessment: dict[str, Any]) -> list[float] | None:
    return assessment["period"]["budget_left"] if assessment["period"] else None


def _badness(row: _FleetRow) -> tuple[bool, int, bool, float]:
    if not (assessment := row.assessment):
        return True, len(_WORST_FIRST), not row.jobs, 0
    severities, budget = {each["severity"] for each in assessment["alerts"]}, _budget(assessment)
    place = _WORST_FIRST.index(assessment["now"]["verdict"] if assessment["now"] else assessment["state"])
    return Severity.PAGE not in severities, place, not severities, budget[0] if budget else 1


def _active_jobs() -> defaultdict[int, list[_ActiveJob]]:
    jobs = defaultdict(list)
    models: list[Any] = [each for each in job_models().values() if each.takes_lease]
    for model in models:
        active = model._default_manager.filter(state__in=ACTIVE_STATES, target__isnull=False).order_by("pk")
        if model is Run:  # A study or a rollout stands for its runs.
            active = active.filter(study=None, rollouts=None)
        for pk, target_id, state in active.values_list("pk", "target", "state"):
            url = model(pk=pk, target_id=target_id).get_absolute_url()
            jobs[target_id].append(_ActiveJob(f"{model.kind.capitalize()} {pk}", url, state == JobState.QUEUED))
    return jobs
