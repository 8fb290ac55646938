from collections.abc import AsyncIterator
from typing import Any, Literal

from asgiref.sync import sync_to_async
from django.http import HttpRequest, HttpResponse, HttpResponseBase, StreamingHttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import reverse

from benchmarks.errors import BadInput
from benchmarks.reports.footprint import footprint_facts
from console.core.pages import SOURCES, Listing, flashing_bad_input, numbers_in_query, start_view, verdicts_in
from console.core.search import Shown, shown_verdict
from console.core.templatetags import ms, rate
from console.jobs.views import JOB_SEARCH, JOB_SORTS, JOB_STATES, job_context
from console.runs import summaries
from console.runs.expiry import expiry_of
from console.runs.forms import BenchmarkForm, ImportForm
from console.runs.models import Run
from console.runs.records import export_run
from console.runs.selectors import compare_runs


def _load_text(load: Any, workload: Any, imported_from: str) -> str:
    return Run(load_snapshot=load, workload_snapshot=workload, imported_from=imported_from).load_text


def _cut_text(state: str, warnings: Any) -> str:
    return "✗ ended early, late" if Run(state=state, report={"warnings": warnings or ()}).was_cut_as_lost else ""


_LISTING = Listing(
    search=(
        Shown("Run {}".format, "id"),
        shown_verdict("report__verdict"),
        Shown(_cut_text, "state", "report__warnings"),
        *JOB_SEARCH,
        Shown(_load_text, "load_snapshot", "workload_snapshot", "imported_from"),
        Shown(lambda e2e: ms(e2e and e2e["p99"]), "report__e2e_ms"),
        Shown(lambda slo, goodput: rate(goodput) if slo else "no SLO", "slo_specs", "report__goodput_rps"),
        "imported_from",
    ),
    fixed_by="ended_at",
    filters={"state": JOB_STATES, "verdict": verdicts_in("report__verdict"), "source": SOURCES},
    sorts=JOB_SORTS,
)

index = _LISTING.view("runs/index.html", Run.objects.filter(study=None).for_listing())
new = start_view(BenchmarkForm, title="New benchmark", action="Start benchmark")
import_file = start_view(ImportForm, title="Import runs", action="Import")


def compare(request: HttpRequest) -> HttpResponse:
    if "ticked" in request.GET:  # The list has the newest first, and a change is read from the oldest.
        return redirect(reverse("run-compare", query={"run": sorted(numbers_in_query(request, "run"))}))
    with flashing_bad_input(request):
        comparison = compare_runs(numbers_in_query(request, "run"))
        curves = [
            {"name": f"{run}{' (simulated)' * run.simulated}", "distribution": (run.charts or {})["distribution"]}
            for run in comparison.runs
        ]
        charts = summaries.chart_settings(comparison.runs[0].slo) | {"compared": curves}
        numbers = [run.pk for run in comparison.runs]
        columns = [(run, [run.pk, *(each for each in numbers if each != run.pk)]) for run in comparison.runs]
        return render(request, "runs/compare.html", {"comparison": comparison, "charts": charts, "columns": columns})
    return redirect("runs")


def export(request: HttpRequest, pk: int, file_format: Literal["csv", "jsonl"]) -> HttpResponseBase:
    run = get_object_or_404(Run, pk=pk)
    try:
        return records_response(run, file_format)
    except BadInput as error:  # Not a redirect, which a script would follow and save as the records.
        return render(request, "runs/no_records.html", {"run": run, "error": error}, status=410)


def records_response(run: Run, file_format: Literal["csv", "jsonl"], *, with_warmup: bool = False) -> HttpResponseBase:
    pieces = export_run(run, file_format, with_warmup=with_warmup)

    async def stream() -> AsyncIterator[bytes]:  # Under ASGI, Django would read a plain iterator whole.
        while (piece := await sync_to_async(lambda: next(pieces, None))()) is not None:
            yield piece

    return StreamingHttpResponse(
        stream(),
        content_type="text/csv; charset=utf-8" if file_format == "csv" else "application/x-ndjson",
        headers={"Content-Disposition": f'attachment; filename="run-{run.pk}.{file_format}"'},
    )


def detail(request: HttpRequest, pk: int) -> HttpResponse:
    run = get_object_or_404(Run, pk=pk)
    if run.study and run.is_active:  # A trial's live chart is its study's.
        return redirect(run.study)
    if run.is_active and (rollout := run.rollouts.first()):
        return redirect(rollout)
    charts: dict[str, Any] = summaries.chart_settings(run.slo) | (run.charts or {}) | {"warmup_s": run.load.warmup_s}
    charts["simulated"] = run.simulated
    context = {"run": run, "charts": charts, "latency_rows": run.report and summaries.latency_rows(run.report)}
    context["records_expire_at"] = expiry_of(run)
    if run.report:
        turns = {"turn_headings": summaries.TURN_HEADINGS, "turn_rows": summaries.turn_rows(run.report.get("sessions"))}
        context |= turns | {"traffic_facts": summaries.traffic_facts(run.report)}
        carbon, cost = summaries.carbon_and_cost(run)
        if run.report["energy"] or cost:
            footprint = footprint_facts(run.report["energy"], carbon, cost)
            context |= {"carbon": carbon, "cost": cost, "footprint": footprint}
    if run.report and run.scenario:
        context["scenario_facts"] = summaries.scenario_facts(run.report)
        context["simulation_facts"] = summaries.simulation_facts(run.report)
    return render(request, "runs/detail.html", job_context(run) | context)
