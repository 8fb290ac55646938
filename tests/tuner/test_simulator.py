import dataclasses
import gc
from collections import Counter
from random import Random
from typing import get_args, get_type_hints

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from benchmarks.errors import BadInput
from benchmarks.record_layout import gap_bin
from benchmarks.workloads.schedule import open_schedule
from benchmarks.workloads.spec import Workload
from tests.support.simulating import endings_of, report_of, scenario_of, trace_of
from tuner.engine.profiles import PROFILES, textbook_profile
from tuner.engine.scheduler import Scheduler, Sequence
from tuner.policies.settings import Policies
from tuner.simulator.fleet import Fault
from tuner.simulator.simulation import simulate

ROUTERS, QUEUES = (get_args(get_type_hints(Policies)[name]) for name in ("router", "queue"))

DEMO = PROFILES["demo"]


@pytest.mark.slow
@pytest.mark.parametrize("batching", ["continuous", "static"])
def test_fixed_lengths_on_one_place_are_an_m_d_1_queue(batching):
    report = report_of("10", rate_rps=7, requests=40_000, batching=batching)
    assert report["simulation"]["queue_ms"]["mean"] == pytest.approx(100 * 0.7 / (2 * 0.3), rel=0.06)
    assert report["simulation"]["utilisation"] == pytest.approx(0.7, rel=0.02)


@pytest.mark.slow
def test_exponential_lengths_on_one_place_are_an_m_m_1_queue():
    rng = np.random.default_rng(1)
    workload = trace_of(np.cumsum(rng.exponential(1 / 6, 40_000)), rng.geometric(0.001, 40_000))
    e2e_ms = report_of(workload, profile=textbook_profile(0.0001))["e2e_ms"]
    assert e2e_ms["mean"] == pytest.approx(1000 / (10 - 6), rel=0.05)
    assert e2e_ms["p95"] == pytest.approx(250 * np.log(20), rel=0.06)


def test_littles_law_holds_for_users_and_for_the_batch():
    report = report_of("16..128", profile=DEMO, places=8, concurrency=20, duration_s=100, warmup_s=5)
    inside, mean_s = report["simulation"], report["e2e_ms"]["mean"] / 1000
    assert report["throughput_rps"] * mean_s == pytest.approx(20, rel=0.01)
    served_s = mean_s - inside["queue_ms"]["mean"] / 1000
    assert report["throughput_rps"] * served_s == pytest.approx(inside["batch_size_mean"], rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(("bins", "closed_form_rps"), [(1, 6.45), (2, 8.43), (8, 10.97), (32, 11.86)])
def test_saturated_bins_match_the_closed_form(bins, closed_form_rps):
    load = {"concurrency": 128 * (bins + 2), "duration_s": 4000, "warmup_s": 1000, "timeout_s": 9000}
    report = report_of("100..2000", places=128, batching="static", bins=bins, **load)
    assert report["throughput_rps"] == pytest.approx(closed_form_rps, rel=0.02)


def histograms_of(records):
    bins, counts = records.gaps()
    ends = np.cumsum(records["gap_bins"])[:-1]
    return [dict(zip(*each, strict=True)) for each in zip(np.split(bins, ends), np.split(counts, ends), strict=True)]


def assert_gaps_are_those_of(records, chunks_s):
    gaps_s = list(map(np.diff, chunks_s))
    assert histograms_of(records) == [Counter(map(gap_bin, each)) for each in gaps_s]
    assert records["max_itl_s"] == pytest.approx([max(each, default=np.nan) for each in gaps_s], nan_ok=True)
    for row, times_s in zip(records.rows, chunks_s, strict=True):
        if len(times_s) > 1:
            after = np.abs(np.array(times_s) - row["due_s"] - row["stall_ended_s"]).argmin()
            assert times_s[after] - times_s[after - 1] == pytest.approx(row["max_itl_s"])


def chunks_step_by_step(scenario, slowness=lambda now_s: 1):
    """When each request's chunks came, and the scheduler."""
    scheduler, now_s, chunks_s, tokens = Scheduler(scenario.profile, scenario.settings), 0.0, {}, Counter()
    arrivals = list(open_schedule(scenario.workload, scenario.load))[::-1]
    while arrivals or not scheduler.is_idle:
        if scheduler.is_idle:
            now_s = max(now_s, arrivals[-1][0])
        else:
            step = scheduler.advance()
            now_s += step.duration_s * slowness(now_s)
            for sequence in (*scheduler.running, *step.finished):
                if scheduler.generated(sequence) > tokens[sequence]:
                    tokens[sequence] = scheduler.generated(sequence)
                    chunks_s[sequence].append(now_s)
        while arrivals and arrivals[-1][0] <= now_s:
            _, shape = arrivals.pop()
            scheduler.add(sequence := Sequence(shape.prompt_tokens, shape.output_tokens))
            chunks_s[sequence] = []
    return list(chunks_s.values()), scheduler


@pytest.mark.parametrize(("plans_ahead", "spec_width"), [(False, 0), (True, 0), (False, 2)])
def test_jumping_between_events_gives_the_times_and_gaps_of_stepping_token_by_token(plans_ahead, spec_width):
    profile = dataclasses.replace(DEMO, kv_tokens=700, context_tokens=500, cached_token_s=3e-6, plans_ahead=plans_ahead)
    workload = Workload(prompt_tokens="20..200", output_tokens="1..200")
    engine = {"profile": profile, "places": 6, "max_num_batched_tokens": 64, "spec_width": spec_width}
    scenario = scenario_of(workload, rate_rps=6, requests=200, faults=(Fault(from_s=9, to_s=12, slowness=3),), **engine)
    chunks_s, scheduler = chunks_step_by_step(scenario, lambda now_s: 3 if 9 <= now_s < 12 else 1)
    records = simulate(scenario).records
    assert scheduler.counters.preemptions > 5
    assert records["ended_s"] == pytest.approx([each[-1] for each in chunks_s])
    assert_gaps_are_those_of(records, chunks_s)


def test_a_reply_that_times_out_keeps_the_gaps_that_had_ended():
    profile = dataclasses.replace(DEMO, cached_token_s=3e-6)
    scenario = scenario_of("1..300", profile=profile, places=64, rate_rps=9, requests=60, timeout_s=0.7, cancels=False)
    records = simulate(scenario).records
    pairs = zip(chunks_step_by_step(scenario)[0], records["ended_s"] + 1e-9, strict=True)
    assert 10 < records.failed.sum() < 50
    assert_gaps_are_those_of(records, [[each for each in times_s if each <= ended_s] for times_s, ended_s in pairs])


def test_in_a_static_batch_a_short_replys_last_token_waits_for_the_longest():
    records = simulate(scenario_of(trace_of([0] * 3, [4, 9, 50]), places=3, batching="static")).records
    chunks = [[1, 2, 3, 50], [*range(1, 9), 50], range(1, 51)]
    assert_gaps_are_those_of(records, [0.01 * np.array(each) for each in chunks])
    cut = simulate(scenario_of(trace_of([0] * 2, [4, 50]), places=2, batching="static", timeout_s=0.105)).records
    assert histograms_of(cut) == [{gap_bin(0.01): 2}, {gap_bin(0.01): 9}]


def test_ended_requests_leave_no_cycles_and_the_collector_is_left_as_it_was():
    thresholds = gc.get_threshold()
    gc.collect()
    simulate(scenario_of("1..20", rate_rps=15, requests=5000, replicas=2, hedge=True, deadline_s=0.2))
    assert gc.collect() < 2000
    assert gc.get_threshold() == thresholds


def test_a_seed_decides_the_result():
    def rows(seed):
        faults = (Fault(stall_chance=0.1, stall_s=1, error_chance=0.1),)
        policies = {"router": "latency", "hedge": True, "retries": 2}
        scenario = scenario_of("1..50", replicas=3, faults=faults, rate_rps=8, requests=300, seed=seed, **policies)
        return simulate(scenario).records.rows.tobytes()

    assert rows(1) == rows(1) != rows(2)


def test_requests_with_a_common_prefix_share_its_memory_and_its_prefill():
    def report(prefix_caching):
        workload = Workload(prompt_tokens="4000", output_tokens="50", shared_prefix_tokens=3900)
        profile = dataclasses.replace(DEMO, kv_tokens=9000)
        return report_of(
            workload, profile=profile, places=16, prefix_caching=prefix_caching, concurrency=16, requests=99
        )

    with_cache, without = report(True)["server_metrics"], report(False)["server_metrics"]
    assert (with_cache["running_max"], without["running_max"]) == (16, 2)
    assert with_cache["prefix_hit_rate"] == pytest.approx(0.97, abs=0.01)


def test_a_traces_blocks_hit_only_behind_the_same_text():
    blocks = {"block_ids": np.array([1, 2, 1, 2, 3, 2], "<i8").tobytes(), "block_ends": np.array([2, 4, 6]).tobytes()}
    profile = dataclasses.replace(textbook_profile(0.01), prefill_token_s=0.001)
    assert endings_of(trace_of([0, 2, 4], 1, prompts=1030, **blocks), profile=profile) == [1.04, 2.016, 5.04]


def test_a_fanned_out_request_is_late_if_any_call_is():
    faults = (Fault(stall_chance=0.02, stall_s=1),)
    load = {"rate_rps": 1, "requests": 2000, "slo": "e2e:p99<=0.5s"}
    report = report_of("2", places=9, replicas=20, fan_out=20, faults=faults, **load)
    assert report["attainment"] == pytest.approx(0.98**20, abs=0.03)


def test_a_timeout_frees_the_place_unless_the_replica_does_not_cancel():
    workload = trace_of([0, 0.5], [1000, 10])
    assert endings_of(workload, timeout_s=0.995) == ["timeout", 1.1]
    assert endings_of(workload, timeout_s=0.995, cancels=False) == ["timeout", "timeout"]


def test_max_in_flight_makes_requests_wait_and_drops_none():
    assert endings_of(trace_of([0, 0, 0], 10), places=9, max_in_flight=1, timeout_s=0.15) == [0.1, 0.2, 0.3]


def test_a_fault_slows_only_its_replicas_and_only_for_its_time():
    faults = (Fault(replicas=1, from_s=0.495, to_s=0.995, slowness=5),)
    assert endings_of(trace_of([0, 0], 100), replicas=2, faults=faults) == [1.4, 1.0]


def test_a_stopped_simulation_keeps_what_it_has_and_gives_no_verdict():
    scenario, shares = scenario_of("10", places=4, rate_rps=39, requests=50_000, slo="e2e:p99<=60s"), []
    report = simulate(scenario, on_progress=lambda _, share: shares.append(share) or len(shares) == 2).report(scenario)
    assert shares == pytest.approx([0.04, 0.08], abs=0.001)
    assert (report["verdict"], report["requests"]["ok"]) == ("inconclusive", pytest.approx(4000, abs=4))


def test_a_window_with_no_request_ends():
    assert report_of(rate_rps=0.001, duration_s=1)["requests"]["sent"] == 0


@pytest.mark.parametrize(
    ("fields", "blamed"),
    [
        ({"replicas": 0}, "fleet.replicas"),
        ({"faults": (Fault(error_chance=2),)}, "fleet.faults[0].error_chance"),
        ({"queue": "shortest-first"}, "policies.queue"),
        ({"hedge": True, "batching": "static"}, "policies.hedge"),
        ({"adaptive_limit": True}, "policies.adaptive_limit"),
        ({"limit": 4, "spill": True}, "fleet.fallback_replicas"),
        ({"retry_backoff_s": float("nan")}, "policies.retry_backoff_s"),
    ],
)
def test_a_bad_scenario_names_its_field(fields, blamed):
    with pytest.raises(BadInput, match=blamed.replace("[", r"\[")) as caught:
        report_of(rate_rps=1, requests=1, **fields)
    assert caught.value.field == blamed


def test_a_request_beyond_the_context_is_refused_or_clipped():
    workload = trace_of([0], 100, prompts=9000)
    with pytest.raises(BadInput, match="9,100 tokens"):
        report_of(workload, profile=DEMO)
    assert report_of(workload, profile=DEMO, clip_to_context=True)["prompt_tokens"] == 8092


def drawn_mix(rng):
    groups = [
        {"limit": rng.randint(1, 9), "queue": rng.choice(QUEUES[::2])},
        {"limit": 3, "queue": "priority", "priorities": {"a": 1}},
        {"adaptive_limit": True, "max_queue_s": rng.choice([0, 0.05])},
        {"limit": 4, "spill": True, "fallback_replicas": 1},
        {"rate_limit_rps": 30},
        {"deadline_s": 0.2},
        {"retries": 2, "retry_after_s": rng.choice([None, 0.1]), "retry_budget": rng.choice([None, 0.2])},
        {"degrade_above": 4, **rng.choice([{"degrade_to_tokens": 3}, {"fallback_replicas": 2}])},
        {"bins": 3, "lengths": "predicted", "prediction_error": rng.choice([None, 1])},
        {"cancels": False},
        {"timeout_s": 0.6},
        {"max_in_flight": 7},
        {"fan_out": 3},
        {"faults": (Fault(replicas=1, to_s=1, error_chance=1), Fault(stall_chance=0.2, stall_s=0.3, error_chance=0.1))},
    ]
    if rng.random() < 0.5:
        groups += [{"hedge": True, "hedge_after_s": 0.03, "hedge_budget": 0.5}, {"router": rng.choice(ROUTERS)}]
        mix, groups = {}, [*groups, {"breaker_failures": 2, "breaker_open_s": 0.2}]
    else:
        groups += [{"bins": 4, rng.choice(["adaptive_bins", "reserve_replicas"]): True}, {"adaptive_batch": True}]
        mix, groups = {"batching": "static"}, [*groups, {"batch_wait_s": 0.1}, {"straggler_factor": 1}]
    return mix | {name: value for group in groups if rng.random() < 0.4 for name, value in group.items()}


@pytest.mark.slow
@given(st.integers(0, 10**6))
def test_no_request_is_lost_or_duplicated_under_any_mix_of_policies(seed):
    rng, count = Random(seed), 120
    starts_s, outputs = sorted(round(rng.uniform(0, 2), 1) for _ in range(count)), rng.choices(range(1, 60), k=count)
    workload = trace_of(starts_s, outputs, prompts=np.arange(1, count + 1), cohorts=rng.choices("ab", k=count))
    mix = drawn_mix(rng)
    records = simulate(scenario_of(workload, profile=DEMO, places=3, replicas=3, slo="e2e:p90<=0.4s", **mix)).records
    assert sorted(records["prompt_tokens"]) == list(range(1, count + 1))
    assert (records["ttft_s"] <= records["e2e_s"])[records.ok].all()
    assert records["ended_s"].max() < 100  # None was left for its timeout to find.
    assume("degrade_to_tokens" not in mix)
    assert (records["output_tokens"] == records["asked_output_tokens"])[records.ok].all()
