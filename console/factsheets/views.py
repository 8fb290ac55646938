from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render

from console.factsheets.document import run_factsheet
from console.runs.models import Run


def for_run(request: HttpRequest, pk: int) -> HttpResponse:
    run = get_object_or_404(Run, pk=pk)
    if not run.report:
        messages.error(request, f"{run} has no figures, so it has no factsheet.")
        return redirect(run)
    return render(request, "factsheets/run.html", {"run": run, "sheet": run_factsheet(run)})
