from typing import Any

from django.contrib import messages
from django.db import models
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render

from benchmarks.errors import BadInput
from console.core.pages import BY_AGE, Listing, start_page
from console.core.templatetags import verdict
from console.jobs.views import JOB_SEARCH, JOB_STATES, job_context
from console.runs.models import Run
from console.runs.summaries import scenario_facts
from console.targets.models import Target
from console.whatif import prefills, summaries
from console.whatif.forms import ExperimentForm, WhatIfForm
from console.whatif.models import WhatIf
from console.whatif.question import ScenarioFile
from console.whatif.scenario_files import shipped_scenarios, shipped_text


def _shown(what_if: WhatIf) -> tuple[object, ...]:
    word = summaries.verdict_of(what_if)
    return what_if, word and verdict(word), what_if.title, summaries.summary_of(what_if)


_LISTING = Listing(search=(_shown, *JOB_SEARCH), fixed_by="ended_at", filters={"state": JOB_STATES}, sorts=BY_AGE)


def index(request: HttpRequest) -> HttpResponse:
    listed = _LISTING.context(request, WhatIf.objects.for_listing())
    rows = [(what_if, summaries.verdict_of(what_if), summaries.summary_of(what_if)) for what_if in listed["page"]]
    return render(request, "whatif/index.html", listed | {"rows": rows, "scenarios": shipped_scenarios()})


def new(request: HttpRequest) -> HttpResponse:
    if what_if := _linked(request, "like", WhatIf.objects.all()):
        initial = prefills.for_what_if(what_if)
    elif run := _linked(request, "run", Run.objects.filter(report__isnull=False)):
        initial = prefills.for_run(run)
    else:
        initial = prefills.for_target(_linked(request, "target", Target.objects.all()))
    return _form_page(request, WhatIfForm, title="What if…", action="Simulate", initial=initial)


def new_experiment(request: HttpRequest) -> HttpResponse:
    what_if, name = _linked(request, "like", WhatIf.objects.all()), request.GET.get("scenario")
    try:
        initial = prefills.for_what_if(what_if) if what_if else {"text": name and shipped_text(name)}
    except BadInput:
        raise Http404 from None
    return _form_page(request, ExperimentForm, title="New experiment", action="Run the experiment", initial=initial)


def detail(request: HttpRequest, pk: int) -> HttpResponse:
    what_if = get_object_or_404(WhatIf.objects.defer("fit_file"), pk=pk)
    if what_if.run and not what_if.plan:
        return redirect(what_if.run)
    context: dict[str, Any] = {
        "what_if": what_if,
        "verdict": summaries.verdict_of(what_if),
        "summary": summaries.summary_of(what_if),
        "warnings": summaries.warnings_of(what_if),
        "is_experiment": isinstance(what_if.question, ScenarioFile),
    }
    if findings := what_if.findings:
        context |= {"table": summaries.findings_table(findings), "charts": findings["charts"]}
    elif plan := what_if.plan:
        context |= {
            "table": summaries.plan_table(plan),
            "charts": summaries.plan_charts(plan),
            "tiles": summaries.plan_facts(plan),
            "scenario_facts": what_if.run and scenario_facts(what_if.run.report or {}),
        }
    return render(request, "whatif/detail.html", job_context(what_if) | context)


def _form_page(request: HttpRequest, form_class: Any, *, initial: prefills.Values, **page: Any) -> HttpResponse:
    if request.method == "GET" and "notice" in initial:
        messages.warning(request, initial["notice"])
    return start_page(request, form_class, initial=initial, **page)


def _linked(request: HttpRequest, name: str, rows: models.QuerySet[Any]) -> Any:
    number = request.GET.get(name, "")
    return get_object_or_404(rows, pk=int(number[:18])) if number.isdecimal() else None
