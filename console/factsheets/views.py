from collections.abc import Callable
from typing import Any

from django.contrib import messages
from django.db import models
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.utils.text import slugify
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_POST, require_safe

from console.choices.models import Choice
from console.core.forms import reporting_bad_input
from console.core.pages import BY_AGE, SOURCES, Listing, numbers_in_query, verdicts_in
from console.core.search import Shown
from console.core.templatetags import verdict
from console.factsheets import builders, services
from console.factsheets.document import Factsheet, json_schema
from console.factsheets.exports import CONTENT_TYPES, export
from console.factsheets.forms import InputsForm, PeriodForm
from console.factsheets.layout import compared_versions, layout_of
from console.factsheets.models import Link, Version
from console.runs.models import Run
from console.studies.models import Study
from console.targets.models import Target

_LISTING = Listing(
    search=(
        Shown("{}, version {}".format, "title", "number"),
        Shown(lambda word: verdict(word) if word else "no SLO", "verdict"),
        Shown(lambda simulated: simulated and "simulated", "simulated"),
        *("about", "published_at", "published_by"),
    ),
    filters={"verdict": verdicts_in("verdict"), "source": SOURCES},
    sorts=BY_AGE,
)
index = _LISTING.view("factsheets/index.html", services.listed_versions())


def for_run(request: HttpRequest, pk: int) -> HttpResponse:
    run, form = get_object_or_404(Run, pk=pk), InputsForm(_typed(request))
    return _draft(request, run, form, lambda: builders.run_factsheet(run, form.inputs()))


def for_study(request: HttpRequest, pk: int) -> HttpResponse:
    study, form = get_object_or_404(Study, pk=pk), InputsForm(_typed(request))
    return _draft(request, study, form, lambda: builders.study_factsheet(study, form.inputs()))


def for_choice(request: HttpRequest, pk: int) -> HttpResponse:
    choice, form = get_object_or_404(Choice, pk=pk), InputsForm(_typed(request))
    return _draft(request, choice, form, lambda: builders.choice_factsheet(choice, form.inputs()))


def for_target(request: HttpRequest, pk: int) -> HttpResponse:
    target, form = get_object_or_404(Target, pk=pk), PeriodForm(_typed(request))
    return _draft(request, target, form, lambda: builders.period_factsheet(target, *form.period(), form.inputs()))


def published(request: HttpRequest, pk: int) -> HttpResponse:
    version = get_object_or_404(Version, pk=pk)
    links = [(link, request.build_absolute_uri(link.get_absolute_url())) for link in version.links.all()]
    before = Version.objects.filter(series=version.series, number__lt=version.number).only("number").first()
    context = {"version": version, "links": links, "before": before}
    return _shown(request, "published", version.sheet(), context, stored_json=version.document)


def compare(request: HttpRequest) -> HttpResponse:
    versions = list(Version.objects.filter(pk__in=numbers_in_query(request, "version")).order_by("pk"))
    if len(versions) != 2:
        messages.error(request, "Tick exactly two versions to compare.")
        return redirect("factsheets")
    first, second = versions
    is_one_series = first.series == second.series
    names = (f"Version {first.number}", f"Version {second.number}") if is_one_series else (str(first), str(second))
    context = {"versions": versions, "tables": compared_versions(first.sheet(), second.sheet(), names)}
    return render(request, "factsheets/compare.html", context)


@require_POST
def share(request: HttpRequest, pk: int) -> HttpResponse:
    version = get_object_or_404(Version, pk=pk)
    services.share(version, created_by=request.user.get_username())
    return redirect(version)


@require_POST
def revoke(request: HttpRequest, pk: int) -> HttpResponse:
    link = get_object_or_404(Link, pk=pk)
    services.revoke(link)
    messages.success(request, "The link no longer works.")
    return redirect(link.version)


@require_safe
@never_cache
def shared(request: HttpRequest, token: str) -> HttpResponse:
    version = get_object_or_404(Link, token=token, revoked_at=None).version
    response = _shown(request, "shared", version.sheet(shared=True), {}, stored_json=version.shared_document)
    response.headers["Referrer-Policy"], response.headers["X-Robots-Tag"] = "no-referrer", "noindex"
    return response


@require_safe
def schema(request: HttpRequest) -> HttpResponse:
    return JsonResponse(json_schema(), json_dumps_params={"indent": 2})


def _typed(request: HttpRequest) -> dict[str, Any]:
    """Publish posts the form as it stands, whether or not it was applied."""
    return request.GET.dict() | request.POST.dict()


def _draft(
    request: HttpRequest, subject: models.Model, form: InputsForm, build: Callable[[], Factsheet]
) -> HttpResponse:
    context = {"subject": subject, "form": form}
    if form.is_valid():
        with reporting_bad_input(form):
            sheet = build()
            if request.method != "POST":
                return _shown(request, "draft", sheet, context)
            version = services.publish(sheet, published_by=request.user.get_username())
            messages.success(request, f"Published as version {version.number}. It will never change.")
            return redirect(version)
    return render(request, "factsheets/draft.html", context, status=400)


def _shown(
    request: HttpRequest, page: str, sheet: Factsheet, context: dict[str, Any], *, stored_json: str = ""
) -> HttpResponse:
    """The page, or with ?format= the file."""
    if (file_format := request.GET.get("format", "")) not in CONTENT_TYPES:
        return render(request, f"factsheets/{page}.html", context | {"layout": layout_of(sheet)})
    paper = "letter" if request.GET.get("paper") == "letter" else "a4"
    return file_response(sheet, file_format, paper=paper, stored_json=stored_json)


def file_response(sheet: Factsheet, file_format: str, *, paper: str, stored_json: str = "") -> HttpResponse:
    content = export(sheet, file_format, paper=paper, stored_json=stored_json)
    name = slugify(f"factsheet {sheet.about} {f'v{sheet.version}' if sheet.version else ''}")
    disposition = {"Content-Disposition": f'attachment; filename="{name}.{file_format}"'}
    return HttpResponse(content, content_type=CONTENT_TYPES[file_format], headers=disposition)
