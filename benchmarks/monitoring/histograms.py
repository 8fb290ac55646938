"""Latency histograms as Prometheus exposes them. A bucket says only between which bounds a request fell."""

import contextlib
import math
import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.engines import ENGINES
from benchmarks.engines.metric_names import merged

_NAMES = merged([engine.metrics.histograms for engine in ENGINES.values()])
LATENCY_NAMES = {metric: _NAMES[metric] for metric in ("ttft", "tpot", "e2e")}


class Lateness(NamedTuple):
    """Those in the bucket that the limit cuts may be late or not."""

    requests: float
    surely_late: float
    perhaps_late: float  # The sure ones included.


@dataclass(frozen=True)
class Histogram:
    bounds_s: tuple[float, ...]  # The last is infinite.
    cumulative: tuple[float, ...]

    @property
    def count(self) -> float:
        return self.cumulative[-1]

    def since(self, earlier: "Histogram") -> "Histogram":
        """A count that fell means a restart, and then all that it holds came after."""
        pairs = list(zip(self.cumulative, earlier.cumulative, strict=False))
        if self.bounds_s != earlier.bounds_s or any(now < then for now, then in pairs):
            return self
        return Histogram(self.bounds_s, tuple(now - then for now, then in pairs))

    def lateness(self, limit_s: float) -> Lateness:
        above, below = bisect_left(self.bounds_s, limit_s - 1e-9), bisect_right(self.bounds_s, limit_s + 1e-9)
        surely_in_time = self.cumulative[below - 1] if below else 0.0
        return Lateness(self.count, self.count - self.cumulative[above], self.count - surely_in_time)


def parse_histograms(text: str, names: Mapping[str, Sequence[str]], model: str = "") -> dict[str, Histogram]:
    """Summed over a server's engines. What it does not export is absent."""
    found = {
        key: next(filter(None, (_histogram(text, name, model) for name in each)), None) for key, each in names.items()
    }
    return {key: histogram for key, histogram in found.items() if histogram}


def _histogram(text: str, name: str, model: str) -> Histogram | None:
    own: Counter[float] = Counter()
    every: Counter[float] = Counter()
    for line in re.findall(rf"\n({re.escape(name)}_bucket\{{.*)", "\n" + text):
        with contextlib.suppress(ValueError, KeyError):
            for family in text_string_to_metric_families(line):
                for sample in family.samples:
                    if math.isfinite(sample.value) and not math.isnan(bound_s := float(sample.labels["le"])):
                        every[bound_s] += int(sample.value)
                        if sample.labels.get("model_name") == model:
                            own[bound_s] += int(sample.value)
    counts = own or every
    if math.inf not in counts:
        return None
    return Histogram(tuple(sorted(counts)), tuple(counts[bound_s] for bound_s in sorted(counts)))
