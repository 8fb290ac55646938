"""How a file is read: how much it may hold, and what its user says where it could be read in two ways."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal

from benchmarks.units import DAY_S

TIME_UNITS = ("s", "ms", "us", "ns")
DATE_ORDERS = ("dmy", "mdy")
DECIMALS = (".", ",")

# Anything beyond these is refused before it can fill the memory.
MAX_FILE_BYTES = 512 * 2**20  # Also after gunzip.
MAX_LINE_BYTES = 8 * 2**20
MAX_ROWS = 5_000_000
MAX_PROMPTS = 1_000_000
MAX_COLUMNS = 1_000
MAX_COHORTS = 1_000
MAX_COHORT_CHARS = 200
MAX_RUNS = 1_000
MAX_SPAN_S = 400 * DAY_S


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
