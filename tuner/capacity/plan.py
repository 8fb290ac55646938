"""A capacity plan, as it is stored and shown."""

from typing import Literal

import msgspec

from benchmarks.reports.footprint import cost_per_million
from benchmarks.reports.summary import Report
from tuner.capacity.spans import lengthened, stretched
from tuner.simulator.scenario import Scenario

# "inconclusive": too few requests to tell. "impossible": no number of replicas meets the SLO.
PlanOutcome = Literal["found", "inconclusive", "impossible", "stopped"]


class TriedFleet(msgspec.Struct, frozen=True, kw_only=True):
    """One simulation of the search."""

    replicas: int
    passes: bool
    verdict: str
    reason: str  # Why it does not pass; empty if it does.
    attainment: float | None
    goodput_rps: float | None
    utilisation: float | None
    values_ms: list[float | None]  # One for each of the plan's objectives.


class FleetCost(msgspec.Struct, frozen=True, kw_only=True):
    """In the currency of the price."""

    price_per_replica_hour: float
    per_hour: float
    output_tokens_per_s: float
    total_tokens_per_s: float  # Prompts and outputs.
    per_million_output_tokens: float | None
    per_million_total_tokens: float | None


class CapacityPlan(msgspec.Struct, frozen=True, kw_only=True):
    outcome: PlanOutcome
    headline: str
    objectives: list[str]  # Their labels, as in "p99 TTFT".
    limits_ms: list[float]
    tried: list[TriedFleet]  # By number of replicas.
    replicas: int | None = None
    offered_rps: float | None = None
    headroom: float | None = None  # 0.25: the SLO is still met with 25% more traffic.
    capacity_rps: float | None = None  # The traffic with that headroom used up.
    headroom_as_simulated: float | None = None  # With no allowance for chance.
    lengthening: float = 1.0  # Of the load, for a second look.
    cost: FleetCost | None = None
    warnings: list[dict[str, str]] = []

    def chosen(self, scenario: Scenario) -> Scenario | None:
        """The scenario that was planned for, as it was simulated on the replicas found."""
        if self.replicas is None:
            return None
        return stretched(lengthened(scenario), self.lengthening).on_replicas(self.replicas)


def fleet_cost(report: Report, rate_rps: float, replicas: int, price_per_replica_hour: float) -> FleetCost:
    """At the traffic that is offered, so the headroom is paid for too."""
    per_hour, sent = replicas * price_per_replica_hour, report["requests"]["sent"]
    output_per_s = rate_rps * report["output_tokens"] / sent
    total_per_s = output_per_s + rate_rps * report["prompt_tokens"] / sent
    return FleetCost(
        price_per_replica_hour=price_per_replica_hour,
        per_hour=per_hour,
        output_tokens_per_s=output_per_s,
        total_tokens_per_s=total_per_s,
        per_million_output_tokens=cost_per_million(output_per_s, price_per_hour=per_hour),
        per_million_total_tokens=cost_per_million(total_per_s, price_per_hour=per_hour),
    )
