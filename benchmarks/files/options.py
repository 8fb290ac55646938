"""What a user says about a file that could be read in more than one way."""

from dataclasses import dataclass
from typing import Literal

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
