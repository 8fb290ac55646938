"""Policies as people type them. It needs no Django, since the gateway's command uses it too."""

import re
from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec import inspect

from benchmarks.engines.base import split_assignment
from benchmarks.engines.knobs import Knob
from benchmarks.errors import BadInput
from benchmarks.units import parse_duration_s
from tuner.policies.settings import Policies

_INFO = inspect.type_info(Policies)
assert isinstance(_INFO, inspect.StructType)
# Each field's type, less the None that means "not set".
TYPES = {
    field.name: field.type.types[0] if isinstance(field.type, inspect.UnionType) else field.type
    for field in _INFO.fields
}


def parse_policy(name: str, text: str) -> Any:
    """Reads a value; `Policies.check` judges it."""
    if name not in TYPES:
        raise BadInput(f"There is no policy setting called {name!r}. Use one of {', '.join(TYPES)}.")
    kind = TYPES[name]
    if isinstance(kind, inspect.LiteralType):
        if (word := text.lower().replace("_", "-")) not in kind.values:
            raise BadInput(f"{text!r} is not a value for {name}. Give one of {', '.join(map(str, kind.values))}.")
        return word
    if isinstance(kind, inspect.DictType):
        return _parse_priorities(text)
    if isinstance(kind, inspect.BoolType):
        return Knob(name=name, kind="switch").parse(text)
    if name.endswith("_s"):
        return parse_duration_s(text)
    return Knob(name=name, kind="int" if isinstance(kind, inspect.IntType) else "float", low=0).parse(text)


def parse_policies(assignments: Iterable[str]) -> Policies:
    pairs = (split_assignment(text, example="limit=64") for text in assignments)
    return msgspec.convert({name: parse_policy(name, text) for name, text in pairs}, Policies)


def parse_chosen(assignments: Iterable[str]) -> dict[str, Any]:
    """Unlike a simulation, a gateway has some policies on by default, so any can be set to off."""
    pairs = (split_assignment(text, example="limit=64") for text in assignments)
    return {
        name: False if text.lower() == "off" and name in Policies.__struct_fields__ else parse_policy(name, text)
        for name, text in pairs
    }


def written(value: object) -> str:
    """As `parse_policy` reads it."""
    if isinstance(value, dict):
        return ",".join(f"{cohort}:{rank}" for cohort, rank in value.items())
    if isinstance(value, bool):
        return "on" if value else "off"
    return f"{value:.12g}" if isinstance(value, float) else str(value)


def changed_in(settings: msgspec.Struct) -> dict[str, Any]:
    defaults = msgspec.structs.asdict(type(settings)())
    return {name: value for name, value in msgspec.structs.asdict(settings).items() if value != defaults[name]}


def _parse_priorities(text: str) -> dict[str, int]:
    matches = [re.fullmatch(r"\s*(.+?)\s*[:=]\s*(-?\d{1,9})\s*", part) for part in text.split(",")]
    if not all(matches):
        raise BadInput(f"{text!r} is not a value for priorities. Write it like chat:0,batch:1; lower goes first.")
    return {match[1]: int(match[2]) for match in matches if match}
