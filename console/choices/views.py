from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, render

from console.choices import summaries
from console.choices.forms import ChoiceForm
from console.choices.models import Choice
from console.core.pages import SOURCES, Listing, start_view, verdicts_in
from console.core.search import Shown, shown_verdict
from console.jobs.views import JOB_SEARCH, JOB_SORTS, JOB_STATES, job_context

_LISTING = Listing(
    search=(
        Shown("Choice {}".format, "id"),
        shown_verdict("verdict"),
        *JOB_SEARCH,
        Shown(lambda name, tried: (name or "none", len(tried or ())), "result__choice", "result__candidates"),
        Shown(", ".join, "slo_specs"),
    ),
    fixed_by="ended_at",
    filters={"state": JOB_STATES, "verdict": verdicts_in("verdict"), "source": SOURCES},
    sorts=JOB_SORTS,
)

index = _LISTING.view("choices/index.html", Choice.objects.all())
new = start_view(ChoiceForm, title="Which deployment is cheapest, and is it safe?", action="Find out")


def detail(request: HttpRequest, pk: int) -> HttpResponse:
    choice = get_object_or_404(Choice, pk=pk)
    table = summaries.table(choice)
    frontiers = [{"name": row["name"], **row["frontier"]} for row in table["rows"] if row["frontier"]]
    context = {
        "choice": choice,
        "table": table,
        "headline": summaries.headline(choice),
        "verdict": summaries.verdict_of(choice),
        "basis": summaries.basis(choice),
        "command": next((row["command"] for row in table["rows"] if row["name"] == str(choice.winner or "")), None),
        "charts": {"frontiers": frontiers},
    }
    return render(request, "choices/detail.html", job_context(choice) | context)


def candidates(request: HttpRequest, pk: int) -> HttpResponse:
    """The table alone, which a live page fetches again."""
    choice = get_object_or_404(Choice, pk=pk)
    return render(request, "choices/_candidates.html", {"choice": choice, "table": summaries.table(choice)})
