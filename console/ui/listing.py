"""Lists that can be searched, filtered and sorted. The choices live in the address, so a link shows the same view."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from django.db.models import F, OrderBy, Q, QuerySet
from django.http import HttpRequest

from console.jobs.models import ACTIVE_STATES, State
from console.ui.pages import page_of

Ordering = str | OrderBy

BY_AGE: dict[str, Ordering] = {"newest": "-pk", "oldest": "pk"}
BY_NAME: dict[str, Ordering] = {"name": "name", **BY_AGE}
JOB_SEARCH = ("target_snapshot__name", "target_snapshot__url", "created_by")
JOB_SORTS: dict[str, Ordering] = {**BY_AGE, "target": "target_snapshot__name"}
JOB_STATES = {
    "active": Q(state__in=ACTIVE_STATES),
    "completed": Q(state=State.COMPLETED),
    "stopped or paused": Q(state__in=(State.STOPPED, State.PAUSED)),
    "failed": Q(state__in=(State.FAILED, State.ERRORED)),
}
SOURCES = {"measured": Q(simulated=False), "simulated": Q(simulated=True)}

_MOST_WORDS = 8
_LONGEST_NUMBER = 18


def verdicts_in(lookup: str) -> dict[str, Q]:
    return {word: Q((lookup, word)) for word in ("met", "missed", "inconclusive")}


def highest(lookup: str) -> OrderBy:
    return F(lookup).desc(nulls_last=True)


@dataclass(frozen=True, kw_only=True)
class Listing:
    """For templates/ui/_finder.html. The first sort is the usual one."""

    search: Sequence[str]
    sorts: Mapping[str, Ordering]
    filters: Mapping[str, Mapping[str, Q]] = field(default_factory=dict)

    def narrowed(self, request: HttpRequest, rows: QuerySet[Any]) -> QuerySet[Any]:
        for word in request.GET.get("q", "").replace("\0", "").split()[:_MOST_WORDS]:
            matches = Q(*((f"{name}__icontains", word) for name in self.search), _connector=Q.OR)
            is_number = word.isdecimal() and len(word) <= _LONGEST_NUMBER
            rows = rows.filter(matches | Q(pk=int(word)) if is_number else matches)
        for name, choices in self.filters.items():
            rows = rows.filter(choices.get(request.GET.get(name, ""), Q()))
        return rows.order_by(self.sorts.get(request.GET.get("sort", ""), next(iter(self.sorts.values()))), "-pk")

    def finder(self, request: HttpRequest) -> dict[str, Any]:
        selects = [(name, ["", *choices]) for name, choices in self.filters.items()] + [("sort", list(self.sorts))]
        return {
            "selects": [(name, choices, request.GET.get(name, "")) for name, choices in selects],
            "is_narrowed": any(request.GET.get(name) for name in ("q", *self.filters)),
        }

    def context(self, request: HttpRequest, rows: QuerySet[Any]) -> dict[str, Any]:
        return {"page": page_of(request, self.narrowed(request, rows)), "finder": self.finder(request)}
