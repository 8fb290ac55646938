from dataclasses import replace

import numpy as np
import pytest
from msgspec.structs import replace as with_fields

from benchmarks.records import Records
from benchmarks.workloads.spec import Load, Workload
from tests.support.engine_suite import LARGE
from tests.support.measuring import measured
from tests.support.simulating import scenario_of, trace_of
from tests.support.twin_runs import observed
from tuner.capacity.planner import plan_capacity
from tuner.capacity.traffic_search import offered_rps, scaled
from tuner.engine.profiles import PROFILES
from tuner.simulator.fleet import Fault
from tuner.simulator.prompts import measured_trace
from tuner.simulator.simulation import simulate
from tuner.twin.fit import fit_twin

DEMO = PROFILES["demo"]
CHAT = Workload(prompt_tokens="400", output_tokens="50", shared_prefix_tokens=100, turns="3", think_time="2s")


def records_of(workload=CHAT, **fields):
    return simulate(scenario_of(workload, **{"profile": DEMO, "places": 64} | fields)).records


def hit_rate(records):
    return records["cached_tokens"].sum() / records["prompt_tokens"].sum()


def test_a_turn_is_due_a_think_time_after_the_reply_before_and_hits_its_history():
    records = records_of(concurrency=1, requests=6)
    assert records.rows[["session", "turn", "turns"]].tolist() == [(n, turn, 3) for n in (1, 2) for turn in (1, 2, 3)]
    assert records["due_s"][1:] - records["ended_s"][:-1] == pytest.approx([2, 2, 0, 2, 2])
    assert records["prompt_tokens"].tolist() == [400, 750, 1100] * 2
    assert records["reusable_tokens"].tolist() == [0, 450, 800, 100, 450, 800]
    assert records["cached_tokens"].tolist() == [0, 448, 784, 96, 448, 784]


def test_a_failed_turn_ends_its_session():
    faults = (Fault(from_s=1, to_s=3, error_chance=1),)
    records = records_of(rate_rps=0.2, arrivals="constant", duration_s=10, faults=faults)
    assert (records["turn"].tolist(), records.failed.tolist()) == ([1, 2, 1, 2, 3], [False, True, False, False, False])


def test_more_sessions_than_the_memory_holds_lose_their_hits():
    load = {"profile": replace(DEMO, kv_tokens=20_000), "warmup_s": 5, "duration_s": 10}
    few, many = (records_of(concurrency=users, **load) for users in (10, 100))
    assert hit_rate(few) > 0.55
    assert hit_rate(many) < 0.2


def test_a_traces_blocks_of_any_size_hit_until_other_prompts_push_them_out():
    ids = [*range(10), *range(6), 20, 21, *range(30, 50), *range(10)]
    blocks = {"block_ids": np.array(ids).tobytes(), "block_ends": np.array([10, 18, 38, 48]).tobytes()}
    trace = trace_of([0, 1, 2, 3], 1, prompts=[640, 512, 1280, 640], block_tokens=64, **blocks)
    roomy, tight = (replace(DEMO, kv_tokens=tokens, context_tokens=1300) for tokens in (3000, 1601))
    assert records_of(trace, profile=roomy)["cached_tokens"].tolist() == [0, 384, 0, 624]
    assert records_of(trace, profile=tight)["cached_tokens"].tolist() == [0, 384, 0, 320]


def test_the_emulator_hits_what_the_simulator_does(emulator_url):
    workload, load = with_fields(CHAT, output_tokens="20", think_time=""), {"concurrency": 3, "requests": 18}
    _, records = measured(emulator_url, workload=workload, **load)
    assert hit_rate(records) == pytest.approx(hit_rate(records_of(workload, **load)), abs=0.03)


def test_a_plan_for_sessions_counts_sessions_and_costs_all_their_turns():
    workload = Workload(prompt_tokens="8", output_tokens="10", turns="2", think_time="1s")
    load = {"rate_rps": 4, "arrivals": "constant", "duration_s": 30, "warmup_s": 2}
    plan = plan_capacity(scenario_of(workload, slo="e2e:p90<=300ms,itl:p50<=20ms", **load), price_per_replica_hour=1)
    assert (plan.outcome, plan.replicas, plan.rate_unit) == ("found", 1, "sessions/s")
    assert "4 sessions/s" in plan.headline
    assert 4.5 < plan.capacity_rps < 5.3
    assert plan.cost["output_tokens_per_s"] == pytest.approx(80, rel=0.02)


def test_more_of_a_traces_sessions_think_for_as_long():
    trace, _ = measured_trace(records_of(concurrency=1, requests=6))
    trace = with_fields(trace, start_s=np.repeat([0.0, 8.0], 3).tobytes())
    scenario = scenario_of(Workload(data=trace), profile=DEMO)
    faster = scaled(scenario, 4)
    assert (offered_rps(scenario), offered_rps(faster)) == (2 / 8, 2 / 2)
    records = simulate(faster).records
    first = records.where(np.flatnonzero(records["session"] == 1))
    assert first["due_s"][1] - first["ended_s"][0] == pytest.approx(2)


def test_measured_sessions_play_again_with_their_lengths_and_reuse_but_not_those_cut_short():
    real = records_of(concurrency=2, requests=12)
    trace, common_tokens = measured_trace(Records.join([real.where(slice(0, -1))]))
    assert (len(trace), common_tokens) == (9, 64)
    scenario = scenario_of(Workload(data=trace), profile=DEMO, concurrency=1, requests=6)
    again = simulate(with_fields(scenario, common_tokens=common_tokens)).records
    assert again["prompt_tokens"].tolist() == [400, 750, 1100] * 2
    assert again["cached_tokens"].tolist() == [0, 448, 784, 64, 448, 784]
    assert again["due_s"][1] - again["ended_s"][0] == pytest.approx(2)


@pytest.mark.parametrize("is_told", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_twin_of_sessions_finds_the_cost_of_the_tokens_that_were_not_cached(is_told):
    workload = Workload(prompt_tokens="200..900", output_tokens="20..80", turns="3..6", think_time="200ms..1s")
    run = observed(LARGE, workload, Load(concurrency=8, requests=80))
    if not is_told:
        run.records.rows["cached_tokens"] = -1
    twin = fit_twin([run])
    assert twin.profile.prefill_token_s == pytest.approx(LARGE.prefill_token_s, rel=0.1)
    errors = {figure.name: abs(figure.error) for figure in twin.fitted[0].figures}
    assert max(errors["e2e_p50"], errors["itl_p50"], errors["max_itl_p50"]) < 0.1
    assert "On the gaps between tokens its worst figure is off" in twin.summary
