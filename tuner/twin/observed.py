"""A run that a twin can be fitted to."""

from dataclasses import dataclass
from typing import Any

from benchmarks.engines.knobs import Knobs
from benchmarks.records import Records
from benchmarks.workloads.spec import Load, Workload


@dataclass(frozen=True, slots=True, kw_only=True)
class Observed:
    name: str
    records: Records  # The whole run's, warm-up included, in the order due.
    load: Load
    knobs: Knobs  # All that are known to have been in force.
    server_metrics: dict[str, Any] | None = None  # As in the run's report.
    workload: Workload | None = None  # Only its shared prefix is used, so a snapshot will do.
    simulated: bool = False
