"""Parsed TOML into typed values, with errors in the words of someone who edits the file."""

import dataclasses
from collections.abc import Iterable
from difflib import get_close_matches
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

import msgspec

from benchmarks.errors import BadInput

T = TypeVar("T")

_WORDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text in quotes"}
_LONGEST_QUOTE = 60


def convert(value: Any, kind: type[T], *, field: str = "") -> T:
    _check(value, kind, field)
    return msgspec.convert(value, kind)


def suggest(word: str, known: Iterable[str]) -> str:
    known = list(known)
    close = get_close_matches(word, known, n=1)
    return f"Did you mean {close[0]}?" if close else f"Use one of: {', '.join(known)}."


def check_keys(table: dict[str, Any], known: Iterable[str], *, prefix: str = "") -> None:
    known = list(known)
    for key in table:
        if key not in known:
            field = prefix + _shortened(key)
            raise BadInput(f"{field} is not a known field. {suggest(key, known)}", field=field)


def _check(value: Any, kind: Any, field: str) -> None:
    choices = _choices(kind)
    if isinstance(value, dict) and _is_table(choices[0]):
        _check_table(value, choices[0], field)
    elif isinstance(value, list) and get_origin(choices[0]) is tuple:
        for number, item in enumerate(value):
            _check(item, get_args(choices[0])[0], f"{field}[{number}]")
    else:
        try:
            msgspec.convert(value, kind)
        except (msgspec.ValidationError, OverflowError):
            wanted = " or ".join(map(_describe, choices))
            raise BadInput(f"{field} is {quoted(value)}. Give {wanted}.", field=field) from None


def _check_table(table: dict[str, Any], kind: Any, field: str) -> None:
    prefix, hints = field and field + ".", get_type_hints(kind)
    check_keys(table, hints, prefix=prefix)
    for key, value in table.items():
        _check(value, hints[key], prefix + key)
    for each in () if dataclasses.is_dataclass(kind) else msgspec.structs.fields(kind):
        if each.required and each.name not in table:
            missing = prefix + each.name
            raise BadInput(f"{missing} is missing. Add it, as {_describe(each.type)}.", field=missing)


def _choices(kind: Any) -> list[Any]:
    is_union = get_origin(kind) in (Union, UnionType)
    return [each for each in get_args(kind) if each is not NoneType] if is_union else [kind]


def _is_table(kind: Any) -> bool:
    return get_origin(kind) is None and (dataclasses.is_dataclass(kind) or issubclass(kind, msgspec.Struct))


def _describe(kind: Any) -> str:
    origin, parts = get_origin(kind), get_args(kind)
    if origin is Literal:
        return "one of " + ", ".join(f'"{part}"' for part in parts)
    if origin is tuple:
        return "a list of tables, each headed in double brackets" if _is_table(parts[0]) else "a list"
    if origin is dict and parts[1] in _WORDS:
        return f"a table in which each value is {_WORDS[parts[1]]}"
    return _WORDS.get(kind, "a table")


def quoted(value: Any) -> str:
    if isinstance(value, dict | list):
        return "a table" if isinstance(value, dict) else "a list"
    return _shortened(f'"{value}"' if isinstance(value, str) else str(value).lower())


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "…"


def within(error: BadInput, prefix: str, *, field: str = "") -> BadInput:
    """An error from code that does not know where in the file its value stood."""
    name = prefix + (error.field or field)
    return BadInput(f"{name}: {error}", field=name)
