"""The rules for what people call their things, and for a choice among names."""

from collections.abc import Sequence

from benchmarks.errors import BadInput

DEMO_NAME, DEMO_TARGET_NAME = "Demo", "Demo (simulated)"


def checked_name(text: str, *, longest: int = 100) -> str:
    """Without the spaces around it."""
    if not 0 < len(name := text.strip()) <= longest or not name.isprintable():
        raise BadInput(f"Give a name of 1 to {longest} printable characters.", field="name")
    return name


def check_choice(value: str, known: Sequence[str], *, field: str) -> None:
    if value not in known:
        raise BadInput(f"{value!r} is not known. Use one of: {', '.join(known)}.", field=field)
