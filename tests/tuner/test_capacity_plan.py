import dataclasses
import math

import msgspec
import numpy as np
import pytest

from benchmarks.errors import BadInput
from tests.support.simulating import TEN_MS, scenario_of, trace_of
from tuner.capacity.planner import CapacityPlan, plan_capacity
from tuner.capacity.traffic_search import TrafficSearch, most_per_replica_rps, scaled
from tuner.simulator.fleet import Fault
from tuner.simulator.simulation import simulate

# Each replica serves one request at a time, in 100 ms.
EVEN = {"rate_rps": 25, "arrivals": "constant", "duration_s": 60, "slo": "e2e:p90<=150ms"}
SLOWED_BY_ITS_BATCH = dataclasses.replace(TEN_MS, sequence_s=0.003)


def codes(plan):
    return [warning["code"] for warning in plan.warnings]


def test_a_plan_gives_the_fewest_replicas_their_headroom_and_their_cost():
    plan = plan_capacity(scenario_of(**EVEN), price_per_replica_hour=1.8)
    assert (plan.outcome, plan.replicas) == ("found", 3)
    assert {each["replicas"]: each["passes"] for each in plan.tried} == {2: False, 3: True}
    assert 29 < plan.capacity_rps <= 30.01
    assert plan.headroom == pytest.approx(plan.capacity_rps / 25 - 1)
    assert plan.cost["per_million_output_tokens"] == pytest.approx(3 * 1.8 / (250 * 3600) * 1e6)
    assert plan.cost["per_million_total_tokens"] == pytest.approx(3 * 1.8 / (450 * 3600) * 1e6)
    assert plan.headline.startswith("3 replicas meet the SLO at a mean of 25 req/s")
    assert msgspec.json.decode(msgspec.json.encode(plan), type=CapacityPlan) == plan


@pytest.mark.slow
def test_the_chosen_scenario_meets_the_slo_though_the_load_asked_for_was_too_short():
    scenario = scenario_of("5..15", rate_rps=40, requests=10, slo="e2e:p90<=200ms")
    plan = plan_capacity(scenario)
    chosen = plan.chosen(scenario)
    assert simulate(chosen).report(chosen)["verdict"] == "met"
    assert not next(each for each in plan.tried if each["replicas"] == plan.replicas - 1)["passes"]
    assert "lengthened" in codes(plan)
    assert plan.cost is None


@pytest.mark.slow
def test_a_verdict_that_a_short_run_leaves_open_buys_no_spare_replica():
    scenario = scenario_of(
        "20", profile=SLOWED_BY_ITS_BATCH, places=99, rate_rps=12, duration_s=60, slo="e2e:p90<=2s", seed=3
    )
    report = simulate(scenario).report(scenario)
    assert (report["verdict"], report["attainment"]) == ("inconclusive", 1)
    plan = plan_capacity(scenario)
    chosen = plan.chosen(scenario)
    assert (plan.outcome, plan.replicas, simulate(chosen).report(chosen)["verdict"]) == ("found", 1, "met")
    assert "6 min" in plan.warnings[0]["message"]
    assert plan.headroom <= plan.headroom_as_simulated


def test_a_short_trace_does_not_hide_a_growing_backlog():
    scenario = scenario_of(trace_of(np.arange(300) / 25, 10), slo="e2e:p90<=60s")
    assert simulate(scenario).report(scenario)["within_slo"]
    plan = plan_capacity(scenario)
    assert plan.replicas == 3
    assert plan.tried[0]["reason"].startswith("A backlog grows")
    assert plan.headroom <= 0.2
    assert "short_run" in codes(plan)


def test_too_few_requests_give_no_sure_answer():
    plan = plan_capacity(scenario_of(trace_of(np.arange(50), 10), slo="e2e:p99<=1s"))
    assert (plan.outcome, plan.replicas) == ("inconclusive", 1)
    assert "needs 299 requests, and has 50" in plan.headline


@pytest.mark.parametrize(
    ("fields", "because"),
    [
        ({"slo": "e2e:p90<=50ms"}, "even alone on a replica a request takes too long: p90 e2e is 100 ms"),
        ({"rate_limit_rps": 5}, "mostly as “rate_limited”"),
        ({"limit": 2}, "held back"),
    ],
)
def test_an_slo_that_no_fleet_meets_says_why(fields, because):
    plan = plan_capacity(scenario_of(**EVEN | fields), price_per_replica_hour=1)
    assert (plan.outcome, plan.replicas, plan.cost) == ("impossible", None, None)
    assert because in plan.headline


def test_an_objective_that_covers_no_request_is_not_called_impossible():
    assert plan_capacity(scenario_of(**EVEN | {"slo": "e2e:p90<=1s@500.."})).outcome == "inconclusive"


def test_a_plan_has_at_least_the_replicas_that_a_fault_names():
    faults = (Fault(replicas=5, slowness=1.1),)
    assert plan_capacity(scenario_of(**EVEN, faults=faults)).replicas == 5


@pytest.mark.parametrize(
    ("scenario", "price", "field"),
    [
        (scenario_of(concurrency=4, requests=9, slo="e2e:p99<=1s"), None, "concurrency"),
        (scenario_of(rate_rps=4, requests=9), None, "slo"),
        (scenario_of(trace_of([0, 0], 10), slo="e2e:p99<=1s"), None, "rate_rps"),
        (scenario_of(**EVEN), math.nan, "price_per_replica_hour"),
    ],
)
def test_what_cannot_be_planned_is_refused(scenario, price, field):
    with pytest.raises(BadInput) as error:
        plan_capacity(scenario, price_per_replica_hour=price)
    assert error.value.field == field


def test_a_stopped_plan_names_no_number():
    plan = plan_capacity(scenario_of(**EVEN), on_progress=lambda label, share: "headroom" in label)
    assert (plan.outcome, plan.replicas) == ("stopped", None)
    assert plan.tried


@pytest.mark.parametrize(("batching", "rate_rps"), [("continuous", 4 / 0.105), ("static", 4 / 0.165)])
def test_a_replica_finishes_at_most_a_full_batch_for_each_service_time(batching, rate_rps):
    scenario = scenario_of("1..20", places=4, rate_rps=1, requests=9, batching=batching)
    assert most_per_replica_rps(scenario, simulate) == pytest.approx(rate_rps, rel=0.03)


@pytest.mark.parametrize("start", [0.1, 1, 7])
def test_the_highest_multiple_does_not_depend_on_the_guess(start):
    scenario = scenario_of(trace_of(np.arange(400) / 4, 10), slo="e2e:p90<=101ms")
    search = TrafficSearch(scenario, slos=[scenario.slo], standard="within", run=simulate, per_replica_rps=None)
    passing, failing = search.highest_multiple(scenario.slo, start=start)
    assert 2.5 / 1.031 < passing <= 2.501
    assert passing < failing < 1.031 * passing


def test_a_faster_replay_still_meets_its_fault():
    scenario = scenario_of(trace_of(np.arange(100), 10), faults=(Fault(from_s=80, to_s=90, slowness=2),))
    (fault,) = scaled(scenario, 4).fleet.faults
    assert (fault.from_s, fault.to_s) == (20, 30)
