from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404

from console.core.pages import BY_NAME, Listing, confirm_delete, edit_page
from console.slos.forms import SloForm
from console.slos.models import StoredSlo

_LISTING = Listing(search=("name", "objectives"), sorts=BY_NAME)

index = _LISTING.view("slos/index.html", StoredSlo.objects.all())


def edit(request: HttpRequest, pk: int | None = None) -> HttpResponse:
    return edit_page(request, SloForm, pk, noun="SLO")


def delete(request: HttpRequest, pk: int) -> HttpResponse:
    return confirm_delete(request, get_object_or_404(StoredSlo, pk=pk), noun="SLO", back="slos")
