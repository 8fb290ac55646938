import json
from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from console.audit.forms import LISTING, FilterForm
from console.core.pages import page_of


def index(request: HttpRequest) -> HttpResponse:
    form = FilterForm(request.GET)
    page = page_of(request, LISTING.narrowed(request, form.entries()))
    rows = [(entry, [(name, *map(_as_text, pair)) for name, pair in sorted(entry.changes.items())]) for entry in page]
    return render(request, "audit/index.html", {"form": form, "page": page, "rows": rows})


def _as_text(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
