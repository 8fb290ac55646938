"""Kinds of page that several subjects have."""

from typing import Any

from django.contrib import messages
from django.core.paginator import Page, Paginator
from django.db import models
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import reverse
from django.utils.http import url_has_allowed_host_and_scheme

from console.ui.forms import reporting_bad_input

_PAGE_SIZE = 50


def page_of(request: HttpRequest, rows: models.QuerySet[Any]) -> Page[Any]:
    return Paginator(rows, _PAGE_SIZE).get_page(request.GET.get("page"))


def edit_page(
    request: HttpRequest, form_class: Any, pk: int | None, *, noun: str, may_delete: bool = True, **options: Any
) -> HttpResponse:
    instance = get_object_or_404(form_class._meta.model, pk=pk) if pk is not None else None
    context = {
        "title": f"Edit {instance}" if instance else f"New {noun}",
        "delete_url": instance and may_delete and reverse(f"{noun.lower()}-delete", args=[pk]),
    }
    posted = (request.POST, request.FILES) if request.method == "POST" else ()
    form = form_class(*posted, instance=instance, **options)
    if form.is_valid():
        saved, back = form.save(), request.GET.get("next", "")
        messages.success(request, f"Saved the {noun} {saved}.")
        return redirect(back if back.startswith("/") and url_has_allowed_host_and_scheme(back, None) else saved)
    return render(request, "ui/edit.html", context | {"form": form})


def start_page(
    request: HttpRequest,
    form_class: Any,
    *,
    title: str,
    action: str,
    template: str = "ui/start.html",
    initial: dict[str, Any] | None = None,
) -> HttpResponse:
    """A form that starts a job. The address can fill it in, as in ?target=3."""
    posted = (request.POST, request.FILES) if request.method == "POST" else ()
    form = form_class(*posted, initial=(initial or {}) | request.GET.dict())
    if form.is_valid():
        with reporting_bad_input(form):
            return redirect(form.start(request.user.get_username()))
    missing = [
        {"label": field.label or name, "url": reverse(f"{name}-new")}
        for name, field in form.fields.items()
        if field.required and hasattr(field, "queryset") and not field.queryset.exists()
    ]
    return render(request, template, {"form": form, "missing": missing, "title": title, "action": action})


def confirm_delete(request: HttpRequest, instance: models.Model, *, noun: str, back: str) -> HttpResponse:
    if request.method != "POST":
        return render(request, "ui/confirm_delete.html", {"instance": instance, "noun": noun, "back": back})
    messages.success(request, f"Deleted the {noun} {instance}.")
    instance.delete()
    return redirect(back)
