"""The little of Prometheus's text format that a meter's page needs."""

import re
from collections.abc import Iterator

_LABEL = re.compile(r'(\w+)="([^"\\]*(?:\\.[^"\\]*)*)"')


def samples(text: str, names: str) -> Iterator[tuple[str, dict[str, str], str]]:
    """The name, labels and value of each series whose name matches the pattern `names`."""
    # Parsing the whole page would take milliseconds from the load, which may share this core.
    for name, labels, value in re.findall(rf"\n({names})(?:_total)?(\{{.*\}})?[ \t]+(\S+)", "\n" + text):
        yield name, {label.lower(): said for label, said in _LABEL.findall(labels)}, value


def number(text: str, *, below: float) -> float | None:
    try:
        value = float(text)
    except ValueError:
        return None
    return value if 0 <= value < below else None
