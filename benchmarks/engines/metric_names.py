"""What an engine calls its metrics. Each quantity has its names, the newest first."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

Names = Mapping[str, Sequence[str]]


@dataclass(frozen=True, kw_only=True)
class MetricNames:
    histograms: Names = field(default_factory=dict)  # One observation a request.
    gauges: Names = field(default_factory=dict)  # Requests that are running, and waiting.
    details: Names = field(default_factory=dict)  # The other gauges and counters that a run's report shows.
    usual_bounds: Mapping[str, Sequence[float]] = field(default_factory=dict)  # Until a server has shown its own.

    @property
    def sampled(self) -> Names:
        """What a run reads, with the sums and counts that give a stage's mean."""
        stages = {
            f"{stage}_{part}": [f"{name}_{ending}" for name in self.histograms.get(stage, ())]
            for stage in ("queue", "prefill")
            for part, ending in (("s", "sum"), ("count", "count"))
        }
        return {**self.gauges, **self.details, **stages}


def merged(tables: Sequence[Names]) -> dict[str, list[str]]:
    """Engines prefix their names, so one table can serve a server of any."""
    quantities = dict.fromkeys(quantity for table in tables for quantity in table)
    return {each: list(dict.fromkeys(name for table in tables for name in table.get(each, ()))) for each in quantities}
