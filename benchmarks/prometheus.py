"""Prometheus's text format, as servers and power meters write it."""

import contextlib
import re
from collections.abc import Iterable, Sequence

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from benchmarks.errors import CannotMeasure
from benchmarks.units import parse_number

_MOST_SAMPLES = 100_000
_RANKS = ("tp_rank", "pp_rank", "moe_ep_rank", "pid")  # The processes that serve one batch together.
_COUNTERS = ("_total", "_count", "_sum")


def samples_named(page: str, names: Iterable[str]) -> list[Sample]:
    """A value that is no number, such as N/A, is NaN. Any other broken line is left out, and costs no other."""
    # Parsing the whole page would take milliseconds from the load, which may share this core.
    wanted = rf"\n({'|'.join(map(re.escape, names))})(?:[ \t]*(\{{.*\}})[ \t]*|[ \t]+)(\S+)"
    samples, lines = [], re.findall(wanted, "\n" + page)
    check_sample_count(len(lines))
    for name, labels, value in lines:
        with contextlib.suppress(ValueError, IndexError):  # It raises either, on broken labels.
            for family in text_string_to_metric_families(f"{name}{labels} {parse_number(value)}"):
                samples += family.samples
    return samples


def check_sample_count(count: int) -> None:
    """Before they are parsed, which would take seconds."""
    if count > _MOST_SAMPLES:
        raise CannotMeasure(f"It gave {count:,} samples, and the limit is {_MOST_SAMPLES:,}. Narrow the labels.")


def per_engine(samples: Sequence[Sample]) -> list[Sample]:
    """Of one name, without repeats. The ranks of an engine each report the same requests, or 0.

    SGLang also breaks a gauge down by priority, beside its total.
    """
    is_gauge = samples and not samples[0].name.endswith(_COUNTERS)
    totals = [each for each in samples if not each.labels.get("priority")] if is_gauge else []
    rising = sorted(totals or samples, key=lambda each: each.value)
    engines = {frozenset(pair for pair in each.labels.items() if pair[0] not in _RANKS): each for each in rising}
    return list(engines.values())
