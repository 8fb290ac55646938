"""What a server's latency histograms can show. A bucket says only between which bounds a request fell."""

from collections.abc import Container, Iterable
from typing import NamedTuple

from benchmarks.engines import ENGINES
from benchmarks.engines.metric_names import MetricNames, merged
from benchmarks.errors import BadInput
from benchmarks.slo import Objective

LATENCIES = ("ttft", "tpot", "e2e")

_NAMES = merged([engine.metrics.histograms for engine in ENGINES.values()])
LATENCY_NAMES = MetricNames(histograms={metric: _NAMES[metric] for metric in LATENCIES})  # Of any engine.


class Lateness(NamedTuple):
    """Those in the bucket that the limit cuts may be late or not."""

    requests: float
    surely_late: float
    perhaps_late: float  # The sure ones included.


def can_show(objective: Objective, histograms: Container[str] = LATENCIES) -> bool:
    return objective.metric in histograms and not objective.output_range


def check_shown(objectives: Iterable[Objective], *, field: str = "slo") -> None:
    if unseen := next((each for each in objectives if not can_show(each)), None):
        raise BadInput(
            f"A server's metrics cannot show {unseen}. Use ttft, tpot or e2e, with no range of lengths.", field=field
        )
