"""Bounds as people read them. They are rounded outward, so that a range never claims more than is known."""

import math
from collections.abc import Sequence
from typing import Any

from benchmarks.units import DAY_S, HOUR_S, MINUTE_S, format_digits

NO_DATA = "no data"
_UNITS = ((DAY_S, "d"), (HOUR_S, "h"), (MINUTE_S, "m"), (1, "s"))


def format_window(seconds: float) -> str:
    """As Prometheus writes a duration."""
    whole = round(seconds)
    unit_s, unit = next(each for each in _UNITS if whole % each[0] == 0)
    if whole <= DAY_S and unit == "d":
        return "24h" if whole else "0s"
    return f"{whole // unit_s}{unit}"


def format_seconds(seconds: float | None) -> str:
    if seconds is None:
        return NO_DATA
    return f"{format_digits(seconds, 4)} s" if seconds >= 1 else f"{format_digits(seconds * 1000, 3)} ms"


def format_latency(bounds: Sequence[Any] | None) -> str:
    if not bounds:
        return NO_DATA
    low, high = bounds
    if high is None:
        return f"over {format_seconds(low)}"
    return f"{format_seconds(low)} to {format_seconds(high)}" if low else f"up to {format_seconds(high)}"


def format_failures(count: int | None) -> str:
    """The end of a sentence about latency, whose percentiles leave failures out."""
    return f"; {count:,} failed or lost their caller" if count else ""


def format_shares(bounds: Sequence[float] | None, digits: int = 2) -> str:
    return _outward(bounds and [100 * each for each in bounds], digits, "%")


def format_rates(bounds: Sequence[float] | None) -> str:
    return f"{_outward(bounds, 1 if bounds[1] >= 1 else 3)} req/s" if bounds else NO_DATA


def format_burn(bounds: Sequence[float] | None) -> str:
    return _outward(bounds, 1, "×")


def format_budget(bounds: Sequence[float] | None) -> str:
    if bounds and bounds[1] <= 0:
        return "exhausted"
    return format_shares(bounds and [max(each, 0) for each in bounds], 1)


def _outward(bounds: Sequence[float] | None, digits: int, unit: str = "") -> str:
    if not bounds:
        return NO_DATA
    scale = 10**digits
    low, high = math.floor(bounds[0] * scale + 1e-6) / scale, math.ceil(bounds[1] * scale - 1e-6) / scale
    is_one_figure = (bounds[1] - bounds[0]) * scale < 0.5
    return f"{low:,g}{unit}" if is_one_figure else f"{low:,g}{unit} to {high:,g}{unit}"
