"""Forms that start a job, and can make the target, workload or SLO that it needs on the way."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any, ClassVar

from django import forms
from django.db import models, transaction
from django.forms.utils import ErrorDict
from django.urls import reverse

from console.core.forms import SectionedForm
from console.core.names import DEMO_NAME, DEMO_TARGET_NAME
from console.core.search import alphabetical

NEW = "new"


class NewRowForm(SectionedForm):
    """Lies inside another form, which saves its row."""

    instance: Any
    noun = ""

    def usual_name(self) -> str:
        return self.noun

    def remarks(self) -> list[str]:
        """What the row's own page would have warned of."""
        return []

    def row(self) -> models.Model:
        """Not yet saved."""
        if not self.instance.name:
            stem, rows = self.usual_name()[:90], type(self.instance).objects
            names = (stem if number == 1 else f"{stem} {number}" for number in count(1))
            self.instance.name = next(name for name in names if not rows.filter(name=name).exists())
        return self.instance


class StoredChoiceField(forms.ModelChoiceField):
    """Starts at the newest row that is not the demo's. In a `StartForm`, its last choice is a new one."""

    new_form: NewRowForm | None = None

    def __init__(self, rows: models.QuerySet[Any], *, new: type[NewRowForm], **options: Any) -> None:
        newest = rows.exclude(name__in=(DEMO_NAME, DEMO_TARGET_NAME)).order_by("-pk").values_list("pk", flat=True)
        usual: dict[str, Any] = {"empty_label": None, "initial": newest.first}
        super().__init__(rows, **usual | options)
        self.new = new

    def to_python(self, value: Any) -> Any:
        if value != NEW or not self.new_form:
            return super().to_python(value)
        if not self.new_form.is_valid():
            raise forms.ValidationError(f"Correct the new {self.new.noun}, below.")
        return self.new_form.row()


class StartForm(SectionedForm):
    """The initial values of a new row go under the name of its field, as in "new_slo"."""

    new_initial: ClassVar[dict[str, dict[str, Any]]] = {}  # By field, what a new row usually starts with.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._stored = {name: field for name, field in self.fields.items() if isinstance(field, StoredChoiceField)}
        for name, field in self._stored.items():
            choices = sorted(field.widget.choices, key=lambda each: (bool(each[0]), alphabetical(each[1])))
            field.widget.choices = [*choices, (NEW, f"New {field.new.noun}…")]
            if not choices or (field.required and callable(field.initial) and not field.initial()):
                field.initial = NEW
            given = self.initial.get(f"new_{name}")  # An address can put only text there.
            initial = self.new_initial.get(name, {}) | (given if type(given) is dict else {})
            data, files = (self.data, self.files) if self.is_bound else (None, None)
            field.new_form = field.new(data, files, prefix=f"new_{name}", initial=initial)
            if self.data.get(name) != NEW:  # It shows what was typed, and checks nothing.
                field.new_form._errors = ErrorDict()  # type: ignore[attr-defined]

    def to_give_again(self) -> list[str]:
        return super().to_give_again() + [label for form in self._new_forms() for label in form.to_give_again()]

    def remarks(self) -> list[str]:
        return [remark for form in self._new_forms() for remark in form.remarks()]

    def missing(self) -> list[tuple[str, str]]:
        """What it needs and cannot make, with the page that can."""
        needed = (field for name, field in self.fields.items() if field.required and name not in self._stored)
        empty = (field.queryset for field in needed if hasattr(field, "queryset") and not field.queryset.exists())
        return [(noun := rows.model._meta.model_name, reverse(f"{noun}-new")) for rows in empty]

    def start(self, created_by: str) -> Any:
        with self.saving_new_rows():
            return self.submit(created_by)

    @contextmanager
    def saving_new_rows(self) -> Iterator[None]:
        """They stay only if what uses them is stored. That may wait for the network, so no transaction spans both."""
        rows = [form.instance for form in self._new_forms() if not form.instance.pk]
        with transaction.atomic():
            for row in rows:
                row.save()
        try:
            yield
        except Exception:
            for row in rows:
                row.delete()
            raise

    def submit(self, created_by: str) -> Any:
        raise NotImplementedError

    def _new_forms(self) -> list[NewRowForm]:
        chosen = (field for name, field in self._stored.items() if self.data.get(name) == NEW and self.is_shown(name))
        return [field.new_form for field in chosen if field.new_form]
