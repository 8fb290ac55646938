import numpy as np
import pytest

from benchmarks.reports.comparison import work_difference, workload_work
from benchmarks.workloads.spec import Load, Workload
from tests.support.measuring import codes, records_of, report_of
from tests.support.stalling import session_rates


def sessions(count, turns, **columns):
    """One after the other. Later turns are longer and slower."""
    rows = np.arange(count * turns)
    turn = rows % turns + 1
    usual = {
        "session": rows // turns + 1,
        "turn": turn,
        "turns": turns,
        "ttft_s": turn / 100,
        "prompt_tokens": 100 * turn,
    }
    return records_of([0.5] * len(rows), **usual | columns)


def test_a_failed_turn_ends_its_session_and_counts():
    records = sessions(3, 3, status=[0, 1, 0, 0, 0, 0, 0, 0, 0]).where(np.array([0, 1, 3, 4, 5, 6]))
    report = report_of(records)
    assert [report["sessions"][key] for key in ("started", "completed", "failed")] == [3, 1, 1]
    assert [(each["count"], each["p50_ms"]) for each in report["sessions"]["ttft_by_turn"]] == [
        (3, 10),
        (1, 20),
        (1, 30),
    ]
    assert report["requests"]["failed"] == 1
    assert report_of(records_of([0.5]))["sessions"] is None


def test_late_turns_share_rows():
    by_turn = report_of(sessions(1, 1000))["sessions"]["ttft_by_turn"]
    assert (len(by_turn), by_turn[8]["turn"], by_turn[8]["last_turn"]) == (15, 9, 16)
    assert sum(each["count"] for each in by_turn) == 1000


def test_the_offered_rate_counts_requests_and_the_started_rate_sessions():
    report = report_of(sessions(100, 4), "ttft:p99<=1s", load=Load(rate_rps=2.5, warmup_s=0, duration_s=40))
    assert (report["offered_rps"], report["sessions"]["started_rps"], report["verdict"]) == (10, 2.5, "met")


def test_sessions_that_are_still_building_up_can_miss_and_cannot_meet():
    records = sessions(400, 1)
    records.rows["turns"] = 10
    fast, slow = report_of(records, "ttft:p99<=1s"), report_of(records, "ttft:p99<=1ms")
    assert (fast["verdict"], fast["within_slo"], codes(fast)) == ("inconclusive", True, {"sessions_unsteady"})
    assert slow["verdict"] == "missed"


def test_turns_that_are_alike_count_for_less():
    rates = session_rates(36, 10, 0.9, 100)
    assert max(rates["met"], rates["missed"]) <= 0.05 < 0.2 < rates["naive"]


def test_the_hit_rate_stands_beside_what_the_workload_and_the_blocks_allow():
    records = sessions(2, 2, reusable_tokens=[0, 150] * 2, cached_tokens=[0, 128, 0, 0])
    assert report_of(records, cache_block_tokens=128)["prefix_cache"] == {
        "reusable_share": 0.5,
        "least_reusable_share": 0.5,
        "reachable_share": 256 / 600,
        "block_tokens": 128,
        "hit_rate": 128 / 600,
        "hit_rate_source": "usage",
    }


def test_of_a_users_own_sessions_the_history_is_the_least_that_is_reusable():
    cache = report_of(sessions(2, 2, reusable_tokens=[-1, 150] * 2))["prefix_cache"]
    assert (cache["reusable_share"], cache["least_reusable_share"]) == (None, 0.5)


def test_the_hit_rate_comes_from_the_servers_metrics_unless_every_reply_gave_it():
    records = sessions(2, 2, cached_tokens=[-1, 128] * 2)
    samples = [
        {"time_s": 0, "prefix_hits": 5, "prefix_queries": 10},
        {"time_s": 9, "prefix_hits": 35, "prefix_queries": 110},
    ]
    cache = report_of(records, server_samples=samples)["prefix_cache"]
    assert (cache["hit_rate"], cache["hit_rate_source"], cache["reusable_share"]) == (0.3, "server_metrics", None)
    assert report_of(records)["prefix_cache"] is None


@pytest.mark.parametrize("option", [{"turns": "3"}, {"think_time": "2s"}, {"extra_body": '{"user": "private"}'}])
def test_a_run_from_before_sessions_is_comparable_only_with_one_that_has_none(option):
    plain = workload_work(Workload())
    stored = {key: value for key, value in plain.items() if value is not None}
    assert work_difference("workload", stored, plain) == ""
    difference = work_difference("workload", stored, workload_work(Workload(**option)))
    assert next(iter(option)) in difference
    assert "private" not in difference


def test_the_same_work_spelt_another_way_is_comparable():
    one = Workload(turns="3", think_time="2s", extra_body='{"top_p": 1, "seed": 2}')
    other = Workload(turns="3..3", think_time="2000ms", extra_body='{"seed":2,"top_p":1}')
    assert workload_work(one) == workload_work(other)
