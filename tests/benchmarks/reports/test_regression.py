import numpy as np

from benchmarks.reports.comparison import regressions
from benchmarks.workloads.spec import Load
from tests.support.measuring import records_of, report_of

SLO = "e2e:p90<=1s"


def failing_one_in(many, count=2000):
    return report_of(records_of(np.where(np.arange(count) % many, 0.5, np.nan)), SLO)


def test_more_failures_are_a_regression_even_within_the_slo():
    before, after = failing_one_in(2000), failing_one_in(25)
    assert after["verdict"] == "met"
    assert regressions(before, after) == ["Failed requests rose from 0.05% to 4%."]
    assert regressions(after, before) == []


def test_a_few_more_failures_are_not():
    assert regressions(failing_one_in(100, count=100), failing_one_in(25, count=100)) == []  # Within the noise.
    assert regressions(failing_one_in(50_000, count=50_000), failing_one_in(200, count=50_000)) == []  # Under a point.


def test_a_run_without_requests_shows_no_regression():
    assert regressions(report_of(records_of([]), SLO, load=Load(rate_rps=1, requests=1)), failing_one_in(25)) == []
