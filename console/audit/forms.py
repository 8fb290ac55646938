import json
from datetime import UTC, datetime, time
from typing import Any

from django import forms
from django.contrib.auth.models import User
from django.db.models import QuerySet

from console.audit.models import Entry
from console.core.pages import BY_AGE, Listing
from console.core.search import Shown
from console.core.templatetags import words

_DAY = forms.DateInput(attrs={"type": "date"})


def changes_in_words(changes: dict[str, list[Any]]) -> list[tuple[str, ...]]:
    """Each field's name, its value before, and its value after."""
    return [(words(name), _as_text(old), _as_text(new)) for name, (old, new) in sorted(changes.items())]


def _as_text(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


LISTING = Listing(
    search=(
        *("actor", "via", "action", "subject"),
        Shown(lambda at: f"{at.isoformat(' ')[:19]} UTC", "at"),
        Shown(lambda address: address and f"from {address}", "address"),
        Shown("{} {}".format, "kind", "subject_id"),
        Shown(lambda changes: (list(changes), changes_in_words(changes)), "changes"),
    ),
    fixed_by="at",
    sorts=BY_AGE,
)


class FilterForm(forms.Form):
    """`q` and `sort` are only shown here. LISTING applies them, as on any list."""

    q = forms.CharField(label="Search", required=False, widget=forms.SearchInput)
    actor = forms.CharField(label="Who", required=False)
    action = forms.ChoiceField(required=False)
    kind = forms.ChoiceField(required=False)
    subject = forms.CharField(label="Name", required=False)
    sort = forms.ChoiceField(required=False, choices=[(name, name) for name in LISTING.sorts])
    start = forms.DateField(label="From (UTC)", required=False, widget=_DAY)
    end = forms.DateField(label="To (UTC)", required=False, widget=_DAY)

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        for name in ("action", "kind"):
            field = self.fields[name]
            assert isinstance(field, forms.ChoiceField)
            words = Entry.objects.order_by(name).values_list(name, flat=True).distinct()
            field.choices = [("", "Any"), *((word, word) for word in words)]

    def entries(self) -> QuerySet[Entry]:
        if not self.is_valid():
            return Entry.objects.none()
        data = self.cleaned_data
        conditions = {
            "actor__iexact" if _is_whole_name(data["actor"]) else "actor__icontains": data["actor"],
            "action": data["action"],
            "kind": data["kind"],
            "subject__icontains": data["subject"],
            "at__gte": data["start"] and datetime.combine(data["start"], time.min, UTC),
            "at__lte": data["end"] and datetime.combine(data["end"], time.max, UTC),
        }
        return Entry.objects.filter(**{lookup: value for lookup, value in conditions.items() if value})


def _is_whole_name(text: str) -> bool:
    """Then it means that person alone: ann, and not joanna too."""
    return User.objects.filter(username__iexact=text).exists() or Entry.objects.filter(actor=text).exists()
