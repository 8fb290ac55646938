"""A parsed file as typed values, with errors in the words of someone who edits it. It serves TOML and YAML."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints, is_typeddict

import msgspec

from benchmarks.errors import BadInput

T = TypeVar("T")
# For a format whose values have no types of their own: gives one level of a value, as one of these types wants it.
Reader = Callable[[Any, list[Any], str], Any]

_WORDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text in quotes"}
_LONGEST_QUOTE = 60


class Invalid(BadInput):
    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field} {problem}", field=field)
        self.problem = problem


def convert(value: Any, kind: type[T], *, field: str = "", read: Reader | None = None) -> T:
    return msgspec.convert(_checked(value, kind, field, read), kind)


def suggest(word: str, known: Iterable[str]) -> str:
    known = list(known)
    close = get_close_matches(word, known, n=1)
    return f"Did you mean {close[0]}?" if close else f"Use one of: {', '.join(known)}."


def check_keys(table: dict[str, Any], known: Iterable[str], *, prefix: str = "") -> None:
    known = list(known)
    for key in table:
        if key not in known:
            raise Invalid(prefix + _shortened(key), f"is not a known field. {suggest(key, known)}")


def is_table(kind: Any) -> bool:
    """It has fields of its own, unlike a mapping from any names."""
    return isinstance(kind, type) and (
        is_typeddict(kind) or dataclasses.is_dataclass(kind) or issubclass(kind, msgspec.Struct)
    )


def _checked(value: Any, kind: Any, field: str, read: Reader | None) -> Any:
    is_union = get_origin(kind) in (Union, UnionType)
    choices = [each for each in get_args(kind) if each is not NoneType] if is_union else [kind]
    value = read(value, choices, field) if read else value
    for choice in choices:
        origin, parts = get_origin(choice), get_args(choice)
        if isinstance(value, dict) and is_table(choice):
            return _checked_table(value, choice, field and field + ".", read)
        if isinstance(value, dict) and origin is dict:
            return {key: _checked(each, parts[1], f"{field}.{key}", read) for key, each in value.items()}
        if isinstance(value, list) and origin is tuple:
            return [_checked(each, parts[0], f"{field}[{number}]", read) for number, each in enumerate(value)]
    try:
        msgspec.convert(value, kind)
    except (msgspec.ValidationError, OverflowError):
        wanted = " or ".join(dict.fromkeys(map(_describe, choices)))
        raise Invalid(field, f"is {quoted(value)}. Give {wanted}.") from None
    return value


def _checked_table(table: dict[str, Any], kind: Any, prefix: str, read: Reader | None) -> dict[str, Any]:
    hints = get_type_hints(kind)
    check_keys(table, hints, prefix=prefix)
    checked = {key: _checked(value, hints[key], prefix + key, read) for key, value in table.items()}
    if issubclass(kind, msgspec.Struct):
        required = [each.name for each in msgspec.structs.fields(kind) if each.required]
    else:
        required = sorted(getattr(kind, "__required_keys__", ()))
    if missing := next((name for name in required if name not in table), None):
        raise Invalid(prefix + missing, f"is missing. Add it, as {_describe(hints[missing])}.")
    return checked


def _describe(kind: Any) -> str:
    origin, parts = get_origin(kind), get_args(kind)
    if origin is Literal:
        return "one of " + ", ".join(f'"{part}"' for part in parts)
    if origin is tuple:
        return "a list of tables, each headed in double brackets" if is_table(parts[0]) else "a list"
    if origin is dict and parts[1] in _WORDS:
        return f"a table in which each value is {_WORDS[parts[1]]}"
    return _WORDS.get(getattr(kind, "__supertype__", kind), "a table")


def quoted(value: Any) -> str:
    if isinstance(value, dict | list):
        return "a table" if isinstance(value, dict) else "a list"
    return _shortened(f'"{value}"' if isinstance(value, str) else str(value).lower())


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "…"


@contextmanager
def within(prefix: str) -> Iterator[None]:
    """For errors from code that does not know where in the file its value stood."""
    try:
        yield
    except BadInput as error:
        name = prefix + (error.field or "")
        raise BadInput(f"{name}: {error}", field=name) from None
