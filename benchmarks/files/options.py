"""What a user says about a file that could be read in more than one way."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal

TIME_UNITS = ("s", "ms", "us", "ns")
DATE_ORDERS = ("dmy", "mdy")
DECIMALS = (".", ",")


@dataclass(frozen=True, slots=True, kw_only=True)
class ReadOptions:
    """None: the file has to settle it."""

    time_unit: Literal["s", "ms", "us", "ns"] | None = None
    date_order: Literal["dmy", "mdy"] | None = None
    decimal: Literal[".", ","] | None = None


NO_OPTIONS = ReadOptions()


def options_among(values: Mapping[str, Any]) -> ReadOptions:
    """From a command's flags or a form's fields, where an empty one says nothing."""
    return ReadOptions(**{option.name: values[option.name] or None for option in fields(ReadOptions)})
