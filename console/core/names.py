"""The rule for what people call their things."""

from benchmarks.errors import BadInput


def checked_name(text: str, *, longest: int = 100) -> str:
    """Without the spaces around it."""
    if not 0 < len(name := text.strip()) <= longest or not name.isprintable():
        raise BadInput(f"Give a name of 1 to {longest} printable characters.", field="name")
    return name
