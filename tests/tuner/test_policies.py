import dataclasses

import numpy as np
import pytest

from benchmarks.workloads.spec import Workload
from tests.support.drawn_traffic import KINDS, Traffic, drawn_traffic
from tests.support.engine_suite import LARGE
from tests.support.simulating import TEN_MS, endings_of, report_of, trace_of
from tuner.engine.profiles import PROFILES
from tuner.policies.lengths import Bins, LengthPredictor
from tuner.simulator.fleet import Fault

DEMO = PROFILES["demo"]
DEAD_REPLICA = (Fault(replicas=1, error_chance=1),)


def test_round_robin_takes_turns_and_least_loaded_avoids_the_busy_replica():
    workload = trace_of([0, 0.1, 0.5], [100, 10, 10])
    assert endings_of(workload, replicas=2, router="round-robin") == [1.0, 0.2, 1.1]
    assert endings_of(workload, replicas=2, router="least-loaded") == [1.0, 0.2, 0.6]


def test_the_latency_router_shuns_a_slow_replica_that_is_never_the_busier():
    def attainment(router):
        load = {"rate_rps": 1, "requests": 2000, "slo": "e2e:p99<=0.3s"}
        return report_of(places=9, replicas=4, faults=(Fault(replicas=1, slowness=5),), router=router, **load)[
            "attainment"
        ]

    assert attainment("least-loaded") < 0.85 < 0.95 < attainment("latency")


def test_what_the_limit_keeps_out_spills_to_the_fallback_pool_while_that_has_room():
    fleet = {"fallback_replicas": 1, "fallback_speed": 0.25}
    assert endings_of(trace_of([0, 0, 0], 10), limit=1, spill=True, **fleet) == [0.1, 0.4, 0.2]


@pytest.mark.parametrize(
    ("policy", "ends_s"),
    [
        ({}, [0.1, 0.6, 0.9, 1.0]),
        ({"queue": "shortest-first"}, [0.1, 1.0, 0.5, 0.2]),
        ({"queue": "priority", "priorities": {"paid": -1}}, [0.1, 0.9, 0.4, 1.0]),
        ({"deadline_s": 0.7}, [0.1, 0.6, 0.9, "deadline"]),
        ({"max_queue_s": 0.3}, [0.1, 0.6, "shed", "shed"]),
    ],
)
def test_the_queue_policy_decides_who_goes_next(policy, ends_s):
    workload = trace_of([0, 0.01, 0.02, 0.03], [10, 50, 30, 10], cohorts=["free", "free", "paid", "free"])
    assert endings_of(workload, limit=1, **policy) == ends_s


def test_shortest_first_starves_no_long_request():
    workload = trace_of([0, 0.001, *np.arange(0.002, 30, 0.09)], [10, 500, *[10] * 334])
    assert 6 < endings_of(workload, limit=1, queue="shortest-first", overtake_s=3)[1] < 5 + 3.5


def test_a_rate_limit_admits_its_rate():
    report = report_of(places=99, rate_rps=50, duration_s=100, rate_limit_rps=20)
    assert (report["throughput_rps"], report["errors"][0]["kind"]) == (pytest.approx(20, rel=0.02), "rate_limited")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("slo", "outputs"), [("e2e:p99<=1.5s", "64"), ("e2e:p99<=4s", "lognormal:50,200"), ("tpot:p95<=12ms", "32..96")]
)
def test_at_twice_the_capacity_the_adaptive_limit_keeps_most_of_the_best_goodput(slo, outputs):
    engine = {"workload": Workload(output_tokens=outputs), "profile": DEMO, "places": 256, "slo": slo, "warmup_s": 30}
    closed = (report_of(**engine, concurrency=round(users), duration_s=15) for users in np.geomspace(20, 200, 14))
    best_rps = max(report["goodput_rps"] for report in closed if report["within_slo"])
    report = report_of(**engine, rate_rps=2 * best_rps, duration_s=40, adaptive_limit=True, max_queue_s=0.1)
    assert report["goodput_rps"] > 0.9 * best_rps
    assert report["goodput_rps"] > report["objectives"][0]["percentile"] / 100 * report["throughput_rps"]


def test_the_adaptive_limit_holds_a_ttft_that_is_flat_until_the_batch_is_full():
    engine = {"workload": Workload(output_tokens="32..96"), "profile": DEMO, "places": 24, "slo": "ttft:p99<=300ms"}
    most_rps = report_of(**engine, concurrency=48, warmup_s=5, duration_s=15)["throughput_rps"]
    report = report_of(
        **engine, rate_rps=2 * most_rps, warmup_s=5, duration_s=40, adaptive_limit=True, max_queue_s=0.015
    )
    assert report["goodput_rps"] > max(0.95 * most_rps, 0.99 * report["throughput_rps"])


def test_the_adaptive_limit_opens_for_a_server_with_room_before_any_reply_has_ended():
    load = {"rate_rps": 100, "duration_s": 10, "slo": "e2e:p99<=20s"}
    assert report_of("500", places=9999, adaptive_limit=True, max_queue_s=0.1, **load)["attainment"] > 0.99


def test_replies_too_long_for_any_load_do_not_drive_the_adaptive_limit_to_nothing():
    workload = trace_of(np.arange(6000) / 50, np.where(np.arange(6000) % 20, 20, 500))
    assert report_of(workload, places=99, slo="e2e:p99<=1s", adaptive_limit=True, max_queue_s=0.1)["attainment"] > 0.9


def test_prompts_that_hold_everybody_up_do_not_either():
    workload = trace_of(np.arange(3000) / 30, 100, prompts=np.where(np.arange(3000) % 40, 20, 8000))
    engine = {"profile": dataclasses.replace(DEMO, context_tokens=9999), "places": 99, "max_num_batched_tokens": 128}
    report = report_of(workload, **engine, slo="ttft:p99<=400ms", adaptive_limit=True, max_queue_s=0.02)
    assert report["requests"]["ok"] > 900


@pytest.mark.parametrize("seed", range(200, 204), ids=KINDS)
def test_nothing_is_shed_for_lateness_that_any_load_has(seed):
    traffic = drawn_traffic(seed, requests=1000)
    rate_rps = traffic.capacity_rps(300) / 2
    unshed = traffic.report(rate_rps, adaptive_limit=False)
    assert not unshed["within_slo"]
    assert traffic.report(rate_rps)["goodput_rps"] > 0.95 * unshed["goodput_rps"]


def test_a_ttft_limit_of_twice_the_idle_time_is_in_reach_and_held_under_overload():
    traffic = drawn_traffic(300, is_in_reach=True, requests=2000)
    report = traffic.report(2 * traffic.capacity_rps(400))
    assert report["goodput_rps"] > 0.97 * report["throughput_rps"]


def test_a_rare_long_prompt_is_recognised_on_a_busy_server_too():
    rng, profile = np.random.default_rng(1), dataclasses.replace(LARGE, context_tokens=40_000, kv_tokens=400_000)
    prompts = np.where(np.arange(1500) % 200 == 100, 16_000, rng.integers(100, 400, 1500))
    traffic = Traffic(
        seed=1,
        engine={"profile": profile, "places": 256, "replicas": 1, "max_num_batched_tokens": 2048},
        prompts=prompts,
        outputs=rng.integers(32, 128, 1500),
        slo="ttft:p99<=500ms",
    )
    rate_rps = 0.8 * traffic.capacity_rps()
    unshed = traffic.report(rate_rps, adaptive_limit=False)
    assert traffic.report(rate_rps)["goodput_rps"] > 0.96 * unshed["goodput_rps"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(200, 204), ids=KINDS)
def test_overload_is_shed_although_the_slo_is_out_of_reach(seed):
    traffic = drawn_traffic(seed, requests=3000)
    capacity_rps = traffic.capacity_rps()
    easy, flooded = (traffic.report(load * capacity_rps, adaptive_limit=False)["goodput_rps"] for load in (0.5, 2))
    assert traffic.report(2 * capacity_rps)["goodput_rps"] > max(0.9 * easy, 2 * flooded)


@pytest.mark.parametrize("slo", ["ttft:p99<=150ms", "tpot:p99<=5ms", "e2e:p99<=0.5s"])
def test_a_server_with_room_is_not_throttled_by_an_slo_that_every_request_misses(slo):
    engine = {"profile": dataclasses.replace(TEN_MS, overhead_s=0.2), "places": 999}
    load = {"rate_rps": 40, "warmup_s": 30, "duration_s": 15}
    assert not report_of("100", slo=slo, adaptive_limit=True, max_queue_s=0.01, **engine, **load)["errors"]


def test_one_stall_does_not_loosen_the_limit_for_good():
    engine = {"workload": Workload(output_tokens="32..96"), "profile": DEMO, "places": 24, "slo": "ttft:p99<=300ms"}
    load = {"rate_rps": 90, "warmup_s": 40, "duration_s": 20, "faults": (Fault(from_s=5, to_s=6, slowness=200),)}
    report = report_of(**engine, **load, adaptive_limit=True, max_queue_s=0.015)
    assert report["goodput_rps"] > max(40, 0.98 * report["throughput_rps"])


def test_the_adaptive_limit_comes_back_from_a_single_place():
    load = {"rate_rps": 50, "warmup_s": 150, "duration_s": 20, "faults": (Fault(from_s=5, to_s=90, slowness=3),)}
    report = report_of("6", places=99, slo="e2e:p99<=0.15s", adaptive_limit=True, max_queue_s=0.01, **load)
    assert report["attainment"] > 0.95


def test_hedging_cuts_the_tail_within_its_budget():
    stalls = {"faults": (Fault(stall_chance=0.02, stall_s=2),), "rate_rps": 20, "requests": 5000}
    plain, hedged = (report_of(places=9, replicas=4, hedge=hedge, **stalls) for hedge in (False, True))
    assert hedged["e2e_ms"]["p99"] < 200 < 2000 < plain["e2e_ms"]["p99"]
    assert 1.02 < hedged["simulation"]["attempts_per_request"] <= 1.05


def test_hedges_are_not_spent_on_first_tokens_that_take_just_the_usual_time():
    stalls = {"rate_rps": 2, "requests": 3000, "faults": (Fault(stall_chance=0.01, stall_s=2),)}
    report = report_of(places=9, replicas=20, hedge=True, **stalls)
    assert report["simulation"]["attempts_per_request"] < 1.02
    assert report["e2e_ms"]["p99"] < 200


def test_a_stall_still_gets_its_hedge_when_crowds_of_barely_late_calls_want_the_budget():
    stalls = {"rate_rps": 20, "requests": 300, "fan_out": 40, "faults": (Fault(stall_chance=0.005, stall_s=1),)}
    report = report_of("8..16", profile=DEMO, places=64, replicas=10, hedge=True, slo="e2e:p99<=0.9s", **stalls)
    assert report["attainment"] == 1
    assert report["simulation"]["attempts_per_request"] <= 1.05


def test_hedges_stop_at_the_budget_when_everything_is_slow():
    report = report_of(places=9, replicas=2, rate_rps=9, requests=1000, hedge=True, hedge_after_s=0.001)
    assert report["simulation"]["hedges"] in (49, 50)


def test_a_retry_goes_to_another_replica():
    report = report_of(places=9, replicas=2, faults=DEAD_REPLICA, rate_rps=9, requests=200, retries=1)
    assert (report["requests"]["ok"], report["simulation"]["retries"] > 99) == (200, True)


def test_a_retry_budget_bounds_the_extra_load_of_an_outage():
    def attempts(budget):
        outage = {"faults": DEAD_REPLICA, "rate_rps": 50, "requests": 1000}
        return report_of(retries=3, retry_budget=budget, **outage)["simulation"]["attempts"]

    assert (attempts(None), attempts(0.1)) == (4000, pytest.approx(1100, abs=5))


def test_nothing_is_retried_or_hedged_after_its_first_token():
    policies = {"retries": 2, "retry_after_s": 0.05, "hedge": True, "hedge_after_s": 0.05, "hedge_budget": 1}
    assert report_of(trace_of([0], 100), replicas=2, **policies)["simulation"]["attempts"] == 1


def test_a_breaker_takes_a_replica_out_probes_it_and_brings_it_back():
    faults = (Fault(to_s=2.2, error_chance=1),)
    endings = endings_of(trace_of(np.arange(8) / 2, 10), faults=faults, breaker_failures=2, breaker_open_s=0.9)
    assert endings == ["server_error", "server_error", "unavailable", "server_error", "unavailable", 2.6, 3.1, 3.6]


@pytest.mark.parametrize("way", [{"degrade_to_tokens": 20}, {"fallback_replicas": 1, "fallback_speed": 5}])
def test_only_requests_that_come_under_stress_are_degraded_and_the_report_says_so(way):
    arguments = {"workload": trace_of([0, 0, 0, 5], 100), "places": 9, "degrade_above": 2, **way}
    assert endings_of(**arguments) == [1.0, 1.0, 0.2, 6.0]
    assert "1 replies were cut short" in report_of(**arguments)["warnings"][-1]["message"]


def test_bins_have_equal_mass_and_replicas_follow_their_work():
    bins = Bins(range(1, 1001), 4)
    assert np.bincount([bins.of(tokens) for tokens in range(1, 1001)]).tolist() == [250] * 4
    assert [len(each) for each in bins.reserve(160)] == pytest.approx([10, 30, 50, 70], abs=2)
    assert Bins([7] * 99, 4).reserve(2) == [range(2)]


def test_the_predictor_follows_the_prompt():
    predictor = LengthPredictor([10] * 60 + [900] * 60, [5] * 60 + [300] * 60)
    assert (predictor.predict(3), predictor.predict(5000)) == (5, 300)


def test_bins_gain_nothing_from_lengths_that_the_prompt_does_not_predict():
    def throughput_rps(**policies):
        workload = Workload(prompt_tokens="1..999", output_tokens="10..200")
        return report_of(workload, places=16, batching="static", concurrency=200, duration_s=600, **policies)[
            "throughput_rps"
        ]

    assert throughput_rps(bins=8, lengths="predicted") == pytest.approx(throughput_rps(), rel=0.03)
    assert throughput_rps(bins=8) > 1.5 * throughput_rps()


def test_a_static_batch_ends_with_its_longest_and_bins_keep_the_short_apart():
    mixed = {"workload": trace_of([0] * 4, [10, 100, 10, 100]), "places": 2, "batching": "static", "seed": 1}
    assert endings_of(**mixed) == [1.0, 1.0, 2.0, 2.0]
    assert endings_of(**mixed, bins=4) == [0.1, 1.1, 0.1, 1.1]


def test_an_idle_replica_waits_for_its_batch_to_fill_but_not_for_ever():
    assert endings_of(trace_of([0, 0.2, 1], 10), places=2, batching="static", batch_wait_s=0.5) == [0.3, 0.3, 1.6]


def test_adaptive_bins_merge_when_the_backlog_cannot_fill_them():
    few = {"workload": trace_of([0] * 4, [10, 20, 30, 40]), "places": 4, "batching": "static", "bins": 8}
    assert (max(endings_of(**few)), max(endings_of(**few, adaptive_bins=True))) == (1.0, 0.4)


def test_reserved_replicas_keep_short_requests_from_waiting_for_long_ones():
    workload = trace_of([0, 0.01, 0.02, *[9] * 20], [100, 100, 10, *[10] * 20])
    shared = {"workload": workload, "replicas": 2, "batching": "static", "bins": 2}
    assert (endings_of(**shared)[2], endings_of(**shared, reserve_replicas=True)[2]) == (1.1, 0.12)


def test_a_straggler_moves_to_the_slow_queue_and_keeps_its_tokens():
    batch = {
        "workload": trace_of([0] * 4, [10, 10, 10, 100]),
        "places": 4,
        "batching": "static",
        "lengths": "predicted",
    }
    assert endings_of(**batch, straggler_factor=2) == [0.2, 0.2, 0.2, 1.0]


def test_the_batch_size_adapts_to_the_slo():
    def attainment(adaptive_batch):
        profile, bursts = dataclasses.replace(DEMO, sequence_s=0.002), trace_of(np.arange(3200) // 32 * 2.0, 20)
        fleet = {"replicas": 4, "batching": "static", "places": 32}
        return report_of(bursts, profile=profile, slo="e2e:p99<=0.8s", adaptive_batch=adaptive_batch, **fleet)[
            "attainment"
        ]

    assert attainment(False) == 0
    assert attainment(True) > 0.9
