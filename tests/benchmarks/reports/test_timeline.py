import numpy as np
import pytest

from benchmarks.reports.timeline import Timeline, whole_timeline
from benchmarks.slo import parse_slo
from tests.support.measuring import records_of


def test_the_steady_points_of_a_short_run_read_its_true_goodput():
    points = whole_timeline(records_of([3.05] * 100, rate_rps=10), parse_slo(["e2e:p99<=5s"]))
    assert np.mean([each["goodput_rps"] or 0 for each in points]) < 8
    assert [each["goodput_rps"] for each in points if each["is_steady"]] == [10] * 6


def test_requests_that_ended_between_two_trials_do_not_raise_the_first_second():
    inherited = records_of([1.0] * 20, due_s=np.arange(20) / 10 - 1.95)
    point = Timeline((), is_filling=False).add(inherited, time_s=1, in_flight=10)
    assert (point["throughput_rps"], point["is_steady"]) == (10, True)


def test_each_objective_has_its_own_percentile_of_its_own_requests():
    records = records_of(np.arange(1, 102) / 100, output_tokens=np.where(np.arange(101) < 11, 5, 50))
    point = Timeline(parse_slo(["e2e:p90<=1s", "e2e:p50<=1s@..10"])).add(records, time_s=1, in_flight=0)
    assert list(point["objectives_ms"].values()) == pytest.approx([910, 60])
