"""Names and values as an experiment's sentences and labels show them."""

from collections.abc import Sequence


def listed(parts: Sequence[str]) -> str:
    return " and ".join(parts) if len(parts) < 3 else f"{', '.join(parts[:-1])} and {parts[-1]}"


def format_position(position: bool | float | str) -> str:
    return f"{position:g}" if isinstance(position, float) else str(position).lower()
