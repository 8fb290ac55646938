"""The fewest replicas that meet an SLO, what they cost, and how much more they take."""

from collections.abc import Callable
from typing import Literal

import msgspec

from tuner.simulator.scenario import Scenario


class Attempt(msgspec.Struct, frozen=True, kw_only=True):
    """One simulation of the search."""

    replicas: int
    passes: bool
    verdict: str
    reason: str  # Why it does not pass; empty if it does.
    attainment: float | None
    goodput_rps: float | None
    utilisation: float | None
    values_ms: list[float | None]  # One for each of the plan's objectives.


class Cost(msgspec.Struct, frozen=True, kw_only=True):
    """In the currency of the price."""

    price_per_replica_hour: float
    per_hour: float
    output_tokens_per_s: float
    total_tokens_per_s: float  # Prompts and outputs.
    per_million_output_tokens: float
    per_million_total_tokens: float


class CapacityPlan(msgspec.Struct, frozen=True, kw_only=True):
    # "inconclusive": too few requests to tell. "impossible": no number of replicas meets the SLO.
    outcome: Literal["found", "inconclusive", "impossible", "stopped"]
    headline: str
    objectives: list[str]  # Their labels, as in "p99 TTFT".
    limits_ms: list[float]
    tried: list[Attempt]  # By number of replicas.
    replicas: int | None = None
    offered_rps: float | None = None
    headroom: float | None = None  # 0.25: the SLO is still met with 25% more traffic.
    capacity_rps: float | None = None  # The traffic with that headroom used up.
    cost: Cost | None = None
    warnings: list[dict[str, str]] = []

    def chosen(self, scenario: Scenario) -> Scenario | None:
        """The scenario that was planned for, on the replicas found."""
        raise NotImplementedError


def check_plan(scenario: Scenario, *, price_per_replica_hour: float | None = None) -> None:
    """Raises BadInput for whatever `plan_capacity` would refuse."""
    raise NotImplementedError


def plan_capacity(
    scenario: Scenario,
    *,
    price_per_replica_hour: float | None = None,
    on_progress: Callable[[str, float], bool] | None = None,
) -> CapacityPlan:
    raise NotImplementedError
