"""Checks of settings that a user wrote, with errors that name the field."""

from collections.abc import Mapping

from benchmarks.errors import BadInput


def check_ranges(settings: object, ranges: Mapping[str, tuple[float, float]], *, prefix: str = "") -> None:
    """None is in every range: it means "not set"."""
    for name, (low, high) in ranges.items():
        value = getattr(settings, name)
        if value is not None and not low <= value <= high:
            raise BadInput(f"{prefix}{name} is {value:,}. Give a value from {low:,} to {high:,}.", field=prefix + name)
