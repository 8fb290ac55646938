"""Form parts that every app uses."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, BinaryIO, ClassVar, cast

from django import forms
from django.core.files.uploadedfile import UploadedFile
from django.db import models
from django.forms.utils import flatatt, pretty_name
from django.utils.html import format_html, format_html_join
from django.utils.safestring import SafeString

from benchmarks.errors import BadInput
from benchmarks.options import Option, Upload, options_of
from benchmarks.units import parse_duration_s
from console.core.flags import NAMED_BY_FLAG, Named, without_flags

_STALE = (
    "This was changed elsewhere while the page was open, so nothing was saved. Check the marked fields, and save again."
)


class _QuickSelect(forms.Select):
    """Django renders a template for each option, and with hundreds of them that is most of a page's time."""

    def render(self, name: str, value: Any, attrs: Any = None, renderer: Any = None) -> SafeString:
        chosen = self.format_value(value) or []
        rows = ((each, " selected" * (str(each) in chosen), label) for each, label in self.choices)
        options = format_html_join("", '<option value="{}"{}>{}</option>', rows)
        return format_html('<select name="{}"{}>{}</select>', name, flatatt(self.attrs | (attrs or {})), options)


class SectionedForm(forms.Form):
    """Lays itself out for templates/ui/_form_fields.html, and refuses an edit that would undo a newer one."""

    sections: ClassVar[Sequence[tuple[str, list[str]]]] = ()  # Of fields' names. One may be a template's instead.
    optional_sections: ClassVar[Sequence[tuple[str, list[str]]]] = ()  # Folded, unless something in them is changed.
    advanced: Sequence[str] = ()
    shown_when: ClassVar[dict[str, list[str]]] = {}  # From "field=value" to the fields that only then apply.
    field_names: ClassVar[dict[str, str]] = {}  # For an option whose field has another name.
    field_aliases: ClassVar[dict[str, str]] = {}  # From other names that services blame to this form's.
    flag_labels: ClassVar[dict[str, str]] = {}  # What to call a flag in a message, if it is not one of its options.
    notice = ""  # Shown above it.
    is_edit = False  # Its initial values are those of a stored row. A ModelForm need not say so.

    def stored_texts(self) -> dict[str, list[str]]:
        if not (self.is_edit or getattr(getattr(self, "instance", None), "pk", None)):
            return {}
        own = (name for name, field in self.fields.items() if name in self.initial or not callable(field.initial))
        return {name: _texts(self.fields[name], self[name].initial) for name in own}

    def as_opened(self) -> str:
        """The page sends this back."""
        return json.dumps(texts) if (texts := self.stored_texts()) else ""

    def edited(self) -> set[str]:
        """The fields that came back otherwise than they open."""
        shown = (each for each in self if self.is_shown(each.name) and not each.field.disabled)
        return {each.name for each in shown if _texts(each.field, each.data) != _texts(each.field, each.initial)}

    def full_clean(self) -> None:
        notes = self._take_newer_values()
        super().full_clean()
        for name, note in ({None: _STALE} | notes).items() if notes else ():
            self.add_error(name, note)

    def _clean_fields(self) -> None:
        """Nobody could correct a hidden field, so one that is wrong counts as untouched."""
        super()._clean_fields()  # type: ignore[misc]
        for name in [name for name in self.errors if not self.is_shown(name)]:
            del self.errors[name]
            self.cleaned_data[name] = None
            with suppress(forms.ValidationError):
                self.cleaned_data[name] = self.fields[name].clean(self[name].initial)

    def add_error(self, field: str | None, error: Any) -> None:
        if isinstance(error, forms.ValidationError) and hasattr(error, "message") and not error.code:
            error = error.messages[0]
        super().add_error(field, without_flags(error, self.named_by_flag()) if isinstance(error, str) else error)

    def named_by_flag(self) -> dict[str, Named]:
        return {flag: Named(label) for flag, label in self.flag_labels.items()}

    def _take_newer_values(self) -> dict[str, str]:
        """What was typed stays, and a field that was left alone takes its newer value. Gives a note for each."""
        try:
            opened, notes = dict(json.loads(self.data["as_opened"])), {}
        except (KeyError, TypeError, ValueError):  # It did not come from a page.
            return {}
        data: Any = cast(Any, self.data).copy()
        for name, stored in self.stored_texts().items():
            sent = _texts(self.fields[name], self[name].data)
            if stored in (opened.get(name, stored), sent):
                continue
            if sent == opened[name]:
                data.setlist(name, stored)
                notes[name] = "Changed elsewhere. This is its new value."
            else:
                labels = {str(value): str(label) for value, label in getattr(self.fields[name], "choices", ())}
                now = ", ".join(labels.get(text, text) for text in stored) or "nothing"
                notes[name] = f"You changed this, and so did someone else. Saving replaces their value: {now}"
        self.data = data
        return notes

    def to_give_again(self) -> list[str]:
        """The labels of secrets and files that a refused form cannot show again. Blank would keep the old ones."""
        hidden = (forms.PasswordInput, Textarea, forms.FileInput)
        lost = (each for each in self if isinstance(each.field.widget, hidden) and each.data)
        return [str(each.label) for each in lost if each.name not in self.errors]

    def given(self, *names: str) -> dict[str, Any]:
        return {name: self.cleaned_data[name] for name in names if self.cleaned_data[name] not in (None, "")}

    def field_blamed(self, name: str) -> str:
        return (self.field_names | self.field_aliases).get(name, name)

    def is_shown(self, name: str) -> bool:
        """As the page's script decides it."""
        conditions = (when.split("=") for when in self._conditions(name))
        return all(str(self[field].value() or "") in values.split("|") for field, values in conditions)

    def when(self, name: str) -> str:
        """For the page's script."""
        return " ".join(map(self.add_prefix, self._conditions(name)))

    def _conditions(self, name: str) -> list[str]:
        return [when for when, names in self.shown_when.items() if name in names and when.split("=")[0] in self.fields]

    def stands_out(self, name: str) -> bool:
        """It is wrong, or not as usual, so it must not be folded away."""
        if not (field := self.fields.get(name)):
            return False
        usual = _texts(field, field.initial() if callable(field.initial) else field.initial)
        return name in self.errors or (self.is_shown(name) and _texts(field, self[name].value()) not in (usual, []))

    def layout(self) -> list[dict[str, Any]]:
        for field in self.fields.values():
            if type(field.widget) is forms.Select:
                field.widget = _QuickSelect(field.widget.attrs, field.widget.choices)
        sections = [(title, names, False) for title, names in self.sections or [("", list(self.fields))]]
        sections += [(title, names, True) for title, names in self.optional_sections]
        return [
            {
                "title": title,
                "folded": folded,
                "open": folded and any(map(self.stands_out, names)),
                "parts": [
                    {"field": self[name], "when": self.when(name)} if name in self.fields else {"template": name}
                    for name in names
                    if name in self.fields or name.endswith(".html")
                ],
            }
            for title, names, folded in [*sections, ("More options", self.advanced, True)]
            if names
        ]


def _texts(field: forms.Field, value: Any) -> list[str]:
    """A value as a browser would send it."""
    if isinstance(field.widget, forms.CheckboxInput):
        return ["on"] if value else []
    shown = field.widget.format_value(field.prepare_value(value))
    texts = shown if isinstance(shown, list) else [shown or ""]
    return sorted(filter(None, ("\n".join(text.splitlines()).strip() for text in texts)))


class OptionsForm(SectionedForm):
    """Has a field for each option of a request. One that no section names goes under "More options"."""

    request_class: ClassVar[Any]
    omits: ClassVar[tuple[str, ...]] = ()  # Options that it asks for in another way, or not at all.
    field_changes: ClassVar[dict[str, dict[str, Any]]] = {}  # Arguments of an option's field, on this form.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._options = self._options_by_field()
        for name, option in self._options.items():
            if name not in self.fields:
                self.fields[name] = field_for(option, **self.field_changes.get(option.name, {}))
        placed = {name for _, names in (*self.sections, *self.optional_sections) for name in names}
        self.advanced = [name for name in dict.fromkeys([*self.advanced, *self._options]) if name not in placed]

    @classmethod
    def _options_by_field(cls) -> dict[str, Option]:
        options = (each for each in options_of(cls.request_class).values() if each.name not in cls.omits)
        return {cls.field_names.get(each.name, each.name): each for each in options}

    @classmethod
    def _named(cls, whose: str = "") -> dict[str, Named]:
        named = {flag: Named(label, whose) for flag, label in cls.flag_labels.items()}
        for name, option in cls._options_by_field().items():
            field = cls.base_fields.get(name) or field_for(option, **cls.field_changes.get(option.name, {}))
            choices = {key: str(label) for key, label in getattr(field, "choices", ())} if option.choices else {}
            named.setdefault(option.flag or "", Named(str(field.label or pretty_name(name)), whose, choices))
        return named

    @classmethod
    def lend_names(cls, whose: str = "") -> None:
        """Other pages then name its fields too, as `whose`."""
        NAMED_BY_FLAG.update(cls._named(whose) | NAMED_BY_FLAG)

    def named_by_flag(self) -> dict[str, Named]:
        return self._named()

    def option_values(self) -> dict[str, Any]:
        """Of the fields that are shown and filled in. A stored row stands for its name."""
        filled = self.given(*filter(self.is_shown, self._options.keys() & self.fields.keys()))
        return {self._options[name].name: _as_option(value) for name, value in filled.items()}


def field_for(option: Option, **changes: Any) -> forms.Field:
    initial = (option.default or None) if option.initial is None else option.initial
    if isinstance(initial, float):
        initial = as_duration(initial) if option.is_duration else f"{initial:g}"
    common: dict[str, Any] = {"label": option.label, "help_text": option.hint, "initial": initial, "required": False}
    if option.rows or option.is_secret:
        is_hidden = option.is_secret and option.container is None
        common["widget"] = secret_input(option.rows) if is_hidden else text_area(option.rows)
    common |= changes
    if option.choices:
        labels = option.choices if isinstance(option.choices, Mapping) else {each: each for each in option.choices}
        return forms.ChoiceField(choices=[*common.pop("blank", ()), *labels.items()], **common)
    if option.is_duration:
        return DurationField(**common)
    fields = {bool: forms.BooleanField, int: forms.IntegerField, float: forms.FloatField, Upload: forms.FileField}
    return fields.get(option.type, forms.CharField)(**common)


def _as_option(value: Any) -> Any:
    if isinstance(value, UploadedFile):
        return Upload(value.name or "", cast(BinaryIO, value.file))
    return str(value) if isinstance(value, models.Model) else value


class Textarea(forms.Textarea):
    """It never shows its value. Pages style a widget by the name of its class."""

    def format_value(self, value: Any) -> None:
        return None


def secret_input(rows: int = 0) -> forms.Widget:
    if rows:
        return Textarea(attrs={"rows": rows, "spellcheck": "false", "autocomplete": "off"})
    return forms.PasswordInput(attrs={"autocomplete": "new-password"})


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


DurationField = partial(ParsedField, parse_duration_s)


def as_duration(seconds: float | None) -> str:
    """As a `DurationField` reads it, with nothing rounded."""
    if seconds is None:
        return ""
    return f"{seconds // 60:.0f}m" if seconds and not seconds % 60 else f"{seconds:.12g}s"


def text_area(rows: int) -> forms.Textarea:
    return forms.Textarea(attrs={"rows": rows, "spellcheck": "false"})


@contextmanager
def reporting_bad_input(form: SectionedForm, *, default_field: str = "") -> Iterator[None]:
    """Puts a service's complaint beside the field that it blames."""
    try:
        yield
    except BadInput as error:
        field = form.field_blamed(error.field or default_field)
        form.add_error(field if field in form.fields else None, str(error))
