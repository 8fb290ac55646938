"""The figures that a scenario can show, and how they and other values read in its sentences and labels."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.errors import BadInput
from benchmarks.slo import METRIC_LABELS
from tuner.validation import suggest

SLO_FIGURES = ("violations", "goodput", "capacity")
STATISTICS = ("mean", "p50", "p95", "p99", "max")

_LATENCIES = {
    f"{metric}_{statistic}": (f"{statistic} {label}", "ms")
    for metric, label in (METRIC_LABELS | {"queue": "queue delay"}).items()
    for statistic in STATISTICS
}
_COUNTED = {
    "violations": ("violations", "%"),
    "failed": ("failures", "%"),
    "throughput": ("throughput", "req/s"),
    "goodput": ("goodput", "req/s"),
}
_OF_THE_RUN = {
    "capacity": ("capacity", "req/s"),
    "offered": ("offered load", "req/s"),
    "batch_size": ("mean batch size", ""),
    "utilisation": ("utilisation", "%"),
    "attempts": ("attempts per request", ""),
    "hedges": ("hedges", ""),
    "retries": ("retries", ""),
    "spilled": ("spilled requests", ""),
    "degraded": ("degraded requests", ""),
    "stragglers": ("stragglers", ""),
    "final_limit": ("final limit", ""),
}
_KINDS = _COUNTED | _OF_THE_RUN | _LATENCIES


@dataclass(frozen=True, slots=True)
class Figure:
    kind: str
    scope: str = ""  # A named SLO, or for a latency or failures a cohort.

    @property
    def name(self) -> str:
        return f"{self.kind}@{self.scope}" if self.scope else self.kind

    @property
    def label(self) -> str:
        return _KINDS[self.kind][0] + (f" ({self.scope})" if self.scope else "")

    @property
    def heading(self) -> str:
        return self.label if re.match(r"p\d", self.label) else self.label[0].upper() + self.label[1:]

    @property
    def unit(self) -> str:
        return _KINDS[self.kind][1]

    @property
    def latency(self) -> tuple[str, str] | None:
        """A metric, or "queue", and a statistic of it."""
        metric, _, statistic = self.kind.rpartition("_")
        return (metric, statistic) if self.kind in _LATENCIES else None

    @property
    def is_from_records(self) -> bool:
        """Then it has a value for any part of a run."""
        return self.kind not in _OF_THE_RUN and not self.kind.startswith("queue")

    def format(self, value: float | None) -> str:
        if value is None:
            return "no data"
        if self.unit == "%" and 99.9 < value < 100:  # Nearly all must not read as all.
            value = 99.9
        number = f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
        return number + (self.unit if self.unit in ("", "%") else f" {self.unit}")


def find_figure(name: str, *, field: str | None = None) -> Figure:
    kind, _, scope = (part.strip() for part in name.partition("@"))
    if kind not in _KINDS:
        raise BadInput(f"{field}: {kind[:60]!r} is not a figure. {suggest(kind, _KINDS)}", field=field)
    figure = Figure(kind, scope)
    if scope and not figure.is_from_records and kind not in SLO_FIGURES:
        raise BadInput(f"{field}: {kind} is known only for the whole run. Drop @{scope[:60]}.", field=field)
    return figure


def listed(parts: Sequence[str]) -> str:
    return " and ".join(parts) if len(parts) < 3 else f"{', '.join(parts[:-1])} and {parts[-1]}"


def format_position(position: bool | float | str) -> str:
    return f"{position:g}" if isinstance(position, float) else str(position).lower()
