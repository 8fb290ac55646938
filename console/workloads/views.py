from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, render

from console.ui.pages import confirm_delete, edit_page
from console.workloads.forms import WorkloadForm
from console.workloads.models import StoredWorkload


def index(request: HttpRequest) -> HttpResponse:
    return render(request, "workloads/index.html", {"workloads": StoredWorkload.objects.all()})


def edit(request: HttpRequest, pk: int | None = None) -> HttpResponse:
    return edit_page(request, WorkloadForm, pk, noun="workload")


def delete(request: HttpRequest, pk: int) -> HttpResponse:
    return confirm_delete(request, get_object_or_404(StoredWorkload, pk=pk), noun="workload", back="workloads")
