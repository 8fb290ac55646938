"""One number of replicas, simulated and judged."""

from dataclasses import dataclass

import numpy as np

from benchmarks.reports.summary import Report
from benchmarks.units import format_share
from tuner.capacity.plan import TriedFleet
from tuner.capacity.traffic_search import (
    Standard,
    backlog,
    holds,
)
from tuner.simulator.result import Result
from tuner.simulator.scenario import MAX_REPLICAS, Scenario


@dataclass(frozen=True, kw_only=True)
class FleetRun:
    scenario: Scenario
    report: Report
    backlog: str
    plenty: int  # So many replicas would give every call one to itself.

    def passes(self, standard: Standard) -> bool:
        return holds(self.report, standard) and not self.backlog

    @classmethod
    def of(cls, scenario: Scenario, result: Result, per_replica_rps: float | None) -> "FleetRun":
        report = result.report(scenario)
        return cls(
            scenario=scenario,
            report=report,
            backlog=backlog(scenario, report, per_replica_rps),
            plenty=_plenty(scenario, result),
        )

    def as_tried(self) -> TriedFleet:
        report, reason = self.report, self._why_it_fails()
        return TriedFleet(
            replicas=self.scenario.fleet.replicas,
            passes=not reason,
            verdict=report["verdict"],
            reason=reason,
            attainment=report["attainment"],
            goodput_rps=report["goodput_rps"],
            utilisation=report["simulation"]["utilisation"],
            values_ms=[objective["value_ms"] for objective in report["objectives"]],
        )

    def _why_it_fails(self) -> str:
        if self.passes("met"):
            return ""
        if missed := next((each for each in self.report["objectives"] if not each["within"]), None):
            share = format_share(missed["misses"] / missed["count"])
            return f"{share} of requests failed or were over the limit of {missed['label']}."
        return self.backlog or short_of_requests(self.report) or "Within the SLO, but not at 95% confidence."


def short_of_requests(report: Report) -> str:
    short = next((each for each in report["objectives"] if each["count"] < each["needed"]), None)
    if short is None:
        return ""
    return f"That proves little: {short['label']} needs {short['needed']:,} requests, and has {short['count']:,}."


def _plenty(scenario: Scenario, result: Result) -> int:
    if any(fault.replicas for fault in scenario.fleet.faults):
        return MAX_REPLICAS  # Every healthy replica dilutes the faulty ones further.
    due_s, ended_s, policies = result.records["due_s"], result.records["ended_s"], scenario.policies
    overlap = int((np.searchsorted(due_s, ended_s, side="right") - np.arange(len(due_s))).max(initial=1))
    return min(overlap * scenario.fan_out * policies.bins * (1 + policies.hedge), MAX_REPLICAS)
