from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from console.audit.forms import LISTING, FilterForm, changes_in_words
from console.core.pages import page_of


def index(request: HttpRequest) -> HttpResponse:
    form = FilterForm(request.GET)
    page = page_of(request, LISTING.narrowed(request, form.entries()))
    rows = [(entry, changes_in_words(entry.changes)) for entry in page]
    return render(request, "audit/index.html", {"form": form, "page": page, "rows": rows})
