from django.db.models import Q
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render

from console.core.pages import BY_NAME, Listing, delete_view, edit_view, flashing_bad_input
from console.workloads.forms import WorkloadForm
from console.workloads.models import StoredFile, StoredWorkload

_LISTING = Listing(
    search=("name", lambda each: each.workload.describe()),
    filters={
        "kind": {"synthetic": Q(file__isnull=True), "trace": Q(file__kind="trace"), "prompts": Q(file__kind="prompts")}
    },
    sorts=BY_NAME,
)
index = _LISTING.view("workloads/index.html", StoredWorkload.objects.all())
edit = edit_view(WorkloadForm, noun="workload")
delete = delete_view(StoredWorkload, noun="workload", back="workloads")


def detail(request: HttpRequest, pk: int) -> HttpResponse:
    stored = get_object_or_404(StoredWorkload, pk=pk, file__isnull=False)
    file = get_object_or_404(StoredFile.objects.defer("data"), digest=(stored.file or {})["digest"])
    with flashing_bad_input(request):
        file.check_format()
        return render(request, "workloads/detail.html", {"stored": stored, "about": file.description})
    return redirect("workloads")
