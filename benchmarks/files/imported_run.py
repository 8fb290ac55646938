"""A run that was measured elsewhere, or exported earlier."""

from dataclasses import dataclass

from benchmarks.engines.knobs import Knobs
from benchmarks.records import Records
from benchmarks.workloads.spec import Load


@dataclass(frozen=True, slots=True, kw_only=True)
class ImportedRun:
    records: Records  # In the order due.
    load: Load
    knobs: Knobs
    model: str  # Empty where the file does not say.
    origin: str
    simulated: bool
    notes: list[str]
    stopped_at_s: float | None = None
