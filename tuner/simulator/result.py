"""What a simulation gives: a measurement's records, and what only a simulator can see."""

from dataclasses import dataclass
from typing import Any

from benchmarks.records import Records
from benchmarks.reports.conditions import Conditions
from benchmarks.reports.summary import Report, summarise
from tuner.simulator.scenario import Scenario


@dataclass(frozen=True, kw_only=True)
class Progress:
    time_s: float  # Virtual.
    ended: int
    share: float  # Of the load, from 0 to 1.


@dataclass(frozen=True, kw_only=True)
class Result:
    records: Records  # In the order due, warm-up included.
    conditions: Conditions  # Its server samples are means over the main pool's replicas.
    inside: dict[str, Any]  # The report's "simulation": see docs/simulation.md.
    warnings: list[dict[str, str]]

    def added_to(self, report: Report) -> Report:
        return report | {"simulation": self.inside, "warnings": [*report["warnings"], *self.warnings]}

    def report(self, scenario: Scenario) -> Report:
        return self.added_to(summarise(self.records, load=scenario.load, slo=scenario.slo, conditions=self.conditions))
