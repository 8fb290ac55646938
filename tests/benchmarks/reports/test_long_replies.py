"""Rates of a run whose replies outlast its warm-up."""

import numpy as np
import pytest

from benchmarks.records import Records
from benchmarks.reports.conditions import Conditions
from benchmarks.reports.summary import summarise
from benchmarks.slo import parse_slo
from benchmarks.workloads.spec import Load


def report_of(due_s, slo=(), warmup_s=5, **load):
    records = Records.from_columns(due_s=due_s, ttft_s=0.1, e2e_s=20.0, ended_s=due_s + 20, output_tokens=1000)
    return summarise(records, load=Load(warmup_s=warmup_s, **load), slo=parse_slo(slo), conditions=Conditions())


def test_the_wait_for_the_first_replies_does_not_lower_the_rate_of_open_arrivals():
    report = report_of(np.arange(0, 35, 0.25), rate_rps=4, duration_s=30)
    rates = [report[name] for name in ("throughput_rps", "goodput_rps", "output_tokens_per_s")]
    assert rates == pytest.approx([4, 4, 4000], rel=0.02)


def test_a_window_that_ends_before_the_first_reply_has_no_rate():
    report = report_of(np.arange(0, 15, 0.25), rate_rps=4, duration_s=10)
    assert (report["throughput_rps"], report["goodput_rps"], report["requests"]["ok"]) == (None, None, 40)


def test_users_who_finish_in_waves_are_counted_by_the_part_of_each_reply_in_the_window():
    starts_s = np.arange(40) / 8
    report = report_of(np.append(starts_s, starts_s + 20), concurrency=40, duration_s=30)
    low, high = report["throughput_interval_rps"]
    assert report["throughput_rps"] == pytest.approx(40 / 20)
    assert low < 2 < high


@pytest.mark.parametrize(("warmup_s", "verdict"), [(5, "inconclusive"), (25, "met")])
def test_a_server_that_is_still_filling_cannot_meet_an_slo(warmup_s, verdict):
    report = report_of(np.arange(0, warmup_s + 30, 0.05), ["ttft:p99<=1s"], warmup_s, rate_rps=20, duration_s=30)
    assert (report["verdict"], report["within_slo"]) == (verdict, True)
    assert ("warmup_short" in [each["code"] for each in report["warnings"]]) == (verdict != "met")
