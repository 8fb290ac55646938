"""Prometheus's text format, as servers and power meters write it."""

import contextlib
import math
import re
from collections.abc import Iterable

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample


def samples_named(page: str, names: Iterable[str]) -> list[Sample]:
    """A value that is no number, such as N/A, is NaN. Any other broken line is left out, and costs no other."""
    # Parsing the whole page would take milliseconds from the load, which may share this core.
    wanted = rf"\n({'|'.join(map(re.escape, names))})(?:[ \t]*(\{{.*\}})[ \t]*|[ \t]+)(\S+)"
    samples = []
    for name, labels, value in re.findall(wanted, "\n" + page):
        with contextlib.suppress(ValueError, IndexError):  # It raises either, on broken labels.
            for family in text_string_to_metric_families(f"{name}{labels} {parse_number(value)}"):
                samples += family.samples
    return samples


def parse_number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
