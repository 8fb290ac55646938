"""Kinds of page that several apps have: lists, forms that edit a row or start a job, and confirmations."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from django.contrib import messages
from django.core.paginator import Page, Paginator
from django.db.models import F, Model, OrderBy, Q, QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import reverse

from benchmarks.errors import BadInput
from console.core.flags import without_flags
from console.core.forms import reporting_bad_input
from console.core.removal import removal_warnings
from console.core.search import Part, Shown, Texts, alphabetical, matching
from console.core.start_forms import StartForm

Ordering = str | Shown | OrderBy | tuple[str | OrderBy, ...]
View = Callable[..., HttpResponse]
Remove = Callable[[Any], object]

BY_AGE: dict[str, Ordering] = {"newest": "-pk", "oldest": "pk"}
BY_NAME: dict[str, Ordering] = {"name": "name", **BY_AGE}
SOURCES = {"measured": Q(simulated=False), "simulated": Q(simulated=True)}

_PAGE_SIZE = 50
_LONGEST_NUMBER = 18
_REMEMBERED_FORMS = 50


@dataclass(frozen=True)
class _Picked:
    """Some rows in a given order, of which only the page that is shown is fetched."""

    rows: QuerySet[Any]
    pks: list[int]

    def __len__(self) -> int:
        return len(self.pks)

    def __iter__(self) -> Iterator[Any]:
        return iter(self[:])

    def __getitem__(self, span: Any) -> list[Any]:
        fetched = self.rows.in_bulk(self.pks[span])
        return [fetched[pk] for pk in self.pks[span] if pk in fetched]


def page_of(request: HttpRequest, rows: QuerySet[Any] | _Picked) -> Page[Any]:
    return Paginator(rows, _PAGE_SIZE).get_page(request.GET.get("page"))


def verdicts_in(lookup: str) -> dict[str, Q]:
    return {word: Q((lookup, word)) for word in ("met", "missed", "inconclusive")}


def highest(lookup: str) -> OrderBy:
    return F(lookup).desc(nulls_last=True)


@dataclass(frozen=True, kw_only=True)
class Listing:
    """What a list can be searched, filtered and sorted by, for templates/ui/_finder.html.

    The choices live in the address, so a link shows the same view. The first sort is the default, and one by a
    name goes A to Z.
    """

    search: Sequence[Part]  # All the text that a row shows.
    sorts: Mapping[str, Ordering]
    filters: Mapping[str, Mapping[str, Q]] = field(default_factory=dict)
    fixed_by: str = ""  # For a long list; see Texts.

    @cached_property
    def _texts(self) -> Texts:
        return Texts(self.search, self.fixed_by)

    def narrowed(self, request: HttpRequest, rows: QuerySet[Any]) -> QuerySet[Any] | _Picked:
        kept = rows
        for name, choices in self.filters.items():
            kept = kept.filter(choices.get(request.GET.get(name, ""), Q()))
        order = self.sorts.get(request.GET.get("sort", ""), next(iter(self.sorts.values())))
        names = None
        if isinstance(order, Shown) or (isinstance(order, str) and order.endswith("name")):
            names, order = Texts([order]).of(kept.order_by("-pk")), ()
        kept = kept.order_by(*(order if isinstance(order, tuple) else [order]), "-pk")
        query = request.GET.get("q", "").replace("\0", "").strip()
        if names is None and not query:
            return kept
        pks = matching(query, self._texts.of(kept)) if query else list(names or ())
        return _Picked(rows, sorted(pks, key=lambda pk: alphabetical(names.get(pk, ""))) if names else pks)

    def context(self, request: HttpRequest, rows: QuerySet[Any]) -> dict[str, Any]:
        selects = [(name, ["", *choices]) for name, choices in self.filters.items()] + [("sort", list(self.sorts))]
        finder = {
            "selects": [(name, choices, request.GET.get(name, "")) for name, choices in selects],
            "is_narrowed": any(request.GET.get(name) for name in ("q", *self.filters)),
        }
        return {"page": page_of(request, self.narrowed(request, rows)), "finder": finder}

    def view(self, template: str, rows: QuerySet[Any]) -> View:
        """For a page that shows nothing else."""
        return lambda request: render(request, template, self.context(request, rows))


def edit_page(
    request: HttpRequest, form_class: Any, pk: int | None, *, noun: str, may_delete: bool = True, **options: Any
) -> HttpResponse:
    instance = get_object_or_404(form_class.Meta.model, pk=pk) if pk is not None else None
    title = f"Edit {instance}" if instance else f"New {noun}"  # Before the form changes the instance.
    posted = (request.POST, request.FILES) if request.method == "POST" else ()
    form = form_class(*posted, instance=instance, **options)
    if form.is_valid():
        with reporting_bad_input(form):
            saved = form.save()
            messages.success(request, f"Saved the {noun} {saved}.")
            return redirect(saved)
    delete_url = instance and may_delete and reverse(f"{noun.lower()}-delete", args=[pk])
    return render(request, "ui/edit.html", {"form": form, "title": title, "delete_url": delete_url})


def edit_view(form_class: Any, **page: Any) -> View:
    return lambda request, pk=None: edit_page(request, form_class, pk, **page)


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
            started = form.start(request.user.get_username())
            for remark in form.remarks() if isinstance(form, StartForm) else ():
                messages.warning(request, without_flags(remark))
            return redirect(started)
    return render(request, template, {"form": form, "title": title, "action": action})


def start_view(form_class: Any, **page: Any) -> View:
    return lambda request: start_page(request, form_class, **page)


def confirm_delete(
    request: HttpRequest, row: Model, *, noun: str, back: str, stays: str = "", remove: Remove = Model.delete
) -> HttpResponse:
    if request.method != "POST":
        context = {"instance": row, "noun": noun, "back": back, "stays": stays, "warnings": removal_warnings(row)}
        return render(request, "ui/confirm_delete.html", context)
    with flashing_bad_input(request):
        remove(row)
        messages.success(request, f"Deleted the {noun} {row}.")
    return redirect(back)


def delete_view(model: type[Model], **page: Any) -> View:
    return lambda request, pk: confirm_delete(request, get_object_or_404(model, pk=pk), **page)


def made_once(request: HttpRequest, make: Callable[[], str]) -> str | None:
    """A secret is shown in the answer to a POST, which a reload sends again. That gives None, and makes nothing.

    A form that is opened anew differs in its CSRF token, which Django masks afresh for each page.
    """
    form = hashlib.sha256(ascii([request.path, *sorted(request.POST.lists())]).encode()).hexdigest()[:16]
    if form in (sent := request.session.get("sent_forms", [])):
        messages.warning(request, "That form was sent already, so nothing new was made. A secret is shown only once.")
        return None
    secret = make()
    request.session["sent_forms"] = [*sent, form][-_REMEMBERED_FORMS:]
    return secret


@contextmanager
def flashing_bad_input(request: HttpRequest) -> Iterator[None]:
    """Shows a service's refusal on the next page."""
    try:
        yield
    except BadInput as error:
        messages.error(request, without_flags(str(error)))


def numbers_in_query(request: HttpRequest, name: str) -> list[int]:
    """Cut to what a database's integer holds."""
    return [int(text[:_LONGEST_NUMBER]) for text in request.GET.getlist(name) if text.isdecimal()]
