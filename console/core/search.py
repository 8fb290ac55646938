"""Finds rows by the text that a list shows, and puts names in order.

Both are done here and not in SQL: much of that text is worked out, and the two databases differ on case and accents.
"""

import functools
import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any

import msgspec
from django.db.models import Case, F, JSONField, QuerySet, TextField, When
from django.db.models.functions import Cast
from django.utils import timezone

from console.core.templatetags import verdict, when

_ACCENTS = re.compile("[\u0300-\u036f]")
_PLAIN_LETTERS = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "\u0131": "i", "æ": "ae", "œ": "oe"})
_FILLERS = {*"✓✗▲▼◆●·", "by"}  # They come along when a cell is copied from a page.
_TOP_KEYS = msgspec.json.Decoder(dict[str, msgspec.Raw] | None)
_BATCH_ROWS = 2000
_MOST_REMEMBERED_ROWS = 300_000
_SETTLING = timedelta(minutes=1)  # A job whose worker vanished ends first, and gets its figures just after.


class Shown:
    """Text that `write` works out from some columns. A lookup may end in one key of a JSON column."""

    def __init__(self, write: Callable[..., object], *lookups: str) -> None:
        self.write, self.lookups = write, lookups


def shown_verdict(lookup: str) -> Shown:
    return Shown(lambda word: word and verdict(word), lookup)


# A column, or text from columns, or text from the whole row, which is too slow for a long list that changes.
Part = str | Shown | Callable[[Any], object]


def folded(text: str) -> str:
    """Without case or accents."""
    if text.isascii():
        return text.lower()
    return _ACCENTS.sub("", unicodedata.normalize("NFKD", text)).casefold().translate(_PLAIN_LETTERS)


@functools.lru_cache(maxsize=4096)
def alphabetical(name: str) -> list[Any]:
    """A key that sorts A to Z, with "gpu 2" before "gpu 10"."""
    pieces = re.split(r"([0-9]{1,18})", folded(name))
    return [int(piece) if place % 2 else piece for place, piece in enumerate(pieces)]


def matching(query: str, texts: Mapping[int, str]) -> list[int]:
    """Those with every word. But "Run 4" means that run, and not each run with a 4 in it."""
    words = folded(query).split()
    found = list(texts)
    for word in {word for word in words if word not in _FILLERS} or words:
        found = [pk for pk in found if word in texts[pk]]
    if not (words and words[-1].isdecimal()):
        return found
    phrase = " ".join(words)
    if len(words) > 1 and any(map(re.compile(rf"{re.escape(' '.join(words[:-1]))} \d").search, texts.values())):
        found = [pk for pk in found if phrase in texts[pk]]
    exactly = re.compile(rf"(?<![\w.,:-]){re.escape(phrase)}(?!\w|[.,:-]\d)")
    return [pk for pk in found if exactly.search(texts[pk])] or found


class Texts:
    """The folded text of each row of a list, in the list's order.

    `fixed_by` names the time at which a row's text stopped changing. Such a row is read only once in a process.
    """

    def __init__(self, parts: Sequence[Part], fixed_by: str = "") -> None:
        shown = (Shown(lambda value: value, part) if isinstance(part, str) else part for part in parts)
        self._parts, self._fixed_by = list(shown), fixed_by
        self._remembered: dict[tuple[int, str | None], str] = {}

    def of(self, rows: QuerySet[Any]) -> dict[int, str]:
        if not self._fixed_by:
            return self._read(rows)
        if len(self._remembered) > _MOST_REMEMBERED_ROWS:
            self._remembered = {}
        settled = When(**{f"{self._fixed_by}__lt": timezone.now() - _SETTLING}, then=Cast(self._fixed_by, TextField()))
        known, keys = self._remembered, list(rows.values_list("pk", Case(settled)))
        unknown = [key for key in keys if key not in known]
        read: dict[int, str] = {}
        for start in range(0, len(unknown), _BATCH_ROWS):
            read |= self._read(rows.filter(pk__in=[pk for pk, _ in unknown[start : start + _BATCH_ROWS]]))
        known.update({(pk, fixed): read[pk] for pk, fixed in unknown if fixed and pk in read})
        return {key[0]: known.get(key) or read.get(key[0], "") for key in keys}

    def _read(self, rows: QuerySet[Any]) -> dict[int, str]:
        shown = [part for part in self._parts if isinstance(part, Shown)]
        sources = {lookup: _source(rows.model, lookup) for part in shown for lookup in part.lookups}
        columns = {column: key is not None for column, key in sources.values()}
        keyed = {column for column, key in sources.values() if key}
        writers = [(_writer(part, sources), part.lookups) for part in shown]
        selected = (Cast(column, TextField()) if is_json else F(column) for column, is_json in columns.items())
        texts: dict[int, list[str]] = defaultdict(list)
        for pk, *values in rows.prefetch_related(None).values_list("pk", *selected).iterator(_BATCH_ROWS):
            row = dict(zip(columns, values, strict=True))
            for column in keyed:  # Only the keys that are wanted get parsed: a run's report is kilobytes of figures.
                row[column] = _TOP_KEYS.decode(row[column] or "null") or {}
            raw = {
                lookup: bytes(row[column].get(key, b"null")) if key else row[column]
                for lookup, (column, key) in sources.items()
            }
            texts[pk] += [write(*map(raw.get, lookups)) for write, lookups in writers]
        if functions := [part for part in self._parts if not isinstance(part, Shown)]:
            for whole in rows.iterator(_BATCH_ROWS):
                texts[whole.pk] += [folded(_as_text(function(whole))) for function in functions]
        return {pk: "\n".join(parts) for pk, parts in texts.items()}


def _source(model: Any, lookup: str) -> tuple[str, str | None]:
    """The column, and the key within it: "" for the whole of a JSON column, and None for any other column."""
    names = lookup.split("__")
    for depth, name in enumerate(names, 1):
        field = model._meta.get_field(name)
        if isinstance(field, JSONField):
            return "__".join(names[:depth]), "__".join(names[depth:])
        model = field.related_model
    return lookup, None


def _writer(part: Shown, sources: Mapping[str, tuple[str, str | None]]) -> Callable[..., str]:
    are_json = [sources[lookup][1] is not None for lookup in part.lookups]

    @functools.cache  # Most rows share their target and their load with many others.
    def write(*raw: Any) -> str:
        values = (json.loads(each) if is_json and each else each for each, is_json in zip(raw, are_json, strict=True))
        return folded(_as_text(part.write(*values)))

    return write


def _as_text(value: object) -> str:
    """None and False are no text, so that `is_off and "off"` can stand for a tag."""
    if isinstance(value, str):
        return value
    if isinstance(value, datetime):
        return when(value)
    if isinstance(value, Iterable):
        return "\n".join(map(_as_text, value.items() if isinstance(value, dict) else value))
    return "" if value is None or value is False else str(value)
