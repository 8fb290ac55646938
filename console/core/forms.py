"""Form parts that every app uses."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

from django import forms
from django.db import models
from django.forms.utils import flatatt
from django.utils.html import format_html, format_html_join
from django.utils.safestring import SafeString

from benchmarks.errors import BadInput
from benchmarks.units import parse_duration_s


class _QuickSelect(forms.Select):
    """Django renders a template for each option, and with hundreds of them that is most of a page's time."""

    def render(self, name: str, value: Any, attrs: Any = None, renderer: Any = None) -> SafeString:
        chosen = self.format_value(value) or []
        rows = ((each, " selected" * (str(each) in chosen), label) for each, label in self.choices)
        options = format_html_join("", '<option value="{}"{}>{}</option>', rows)
        return format_html('<select name="{}"{}>{}</select>', name, flatatt(self.attrs | (attrs or {})), options)


class SectionedForm(forms.Form):
    """Lays itself out for templates/ui/_form_fields.html."""

    sections: ClassVar[Sequence[tuple[str, list[str]]]] = ()
    optional_sections: ClassVar[Sequence[tuple[str, list[str]]]] = ()  # Folded, unless something in them is set.
    advanced: ClassVar[list[str]] = []
    shown_when: ClassVar[dict[str, list[str]]] = {}  # From "field=value" to the fields that only then apply.
    field_aliases: ClassVar[dict[str, str]] = {}  # From the names that services blame to this form's.

    def given(self, *names: str) -> dict[str, Any]:
        return {name: self.cleaned_data[name] for name in names if self.cleaned_data[name] not in (None, "")}

    def layout(self) -> list[dict[str, Any]]:
        for field in self.fields.values():
            if type(field.widget) is forms.Select:
                field.widget = _QuickSelect(field.widget.attrs, field.widget.choices)
        sections = [(title, names, False) for title, names in self.sections or [("", list(self.fields))]]
        sections += [(title, names, True) for title, names in self.optional_sections]
        in_use = {name for _, names in self.optional_sections for name in names if self[name].value()}
        conditions = {name: when for when, names in self.shown_when.items() for name in names}
        return [
            {
                "title": title,
                "folded": folded,
                "open": any(name in self.errors or name in in_use for name in names),
                "fields": [(self[name], conditions.get(name, "")) for name in names if name in self.fields],
            }
            for title, names, folded in [*sections, ("More options", self.advanced, True)]
            if names
        ]


class ParsedField(forms.CharField):
    """Read as the command line reads it. Blank gives None."""

    def __init__(self, parse: Callable[[str], Any], **options: Any) -> None:
        super().__init__(**options)
        self._parse = parse

    def to_python(self, value: Any) -> Any:
        text = super().to_python(value)
        try:
            return self._parse(text) if text else None
        except BadInput as error:
            raise forms.ValidationError(str(error)) from None


class DurationField(ParsedField):
    def __init__(self, **options: Any) -> None:
        super().__init__(parse_duration_s, **options)


class StoredChoiceField(forms.ModelChoiceField):
    """Starts at the newest row, and links to the page that adds one and comes back."""

    def __init__(self, model: type[models.Model], *, add_route: str, **options: Any) -> None:
        rows = model._default_manager.all()
        newest = rows.order_by("-pk").values_list("pk", flat=True)
        usual: dict[str, Any] = {"empty_label": None, "initial": newest.first}
        super().__init__(rows, **usual | options)
        self.add_route = add_route


def text_area(rows: int) -> forms.Textarea:
    return forms.Textarea(attrs={"rows": rows, "spellcheck": "false"})


@contextmanager
def reporting_bad_input(form: SectionedForm, *, default_field: str = "") -> Iterator[None]:
    """Puts a service's complaint beside the field that it blames."""
    try:
        yield
    except BadInput as error:
        field = form.field_aliases.get(error.field or "", error.field or default_field)
        form.add_error(field if field in form.fields else None, str(error))


@contextmanager
def blaming(field: str) -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        error.field = field
        raise
