from itertools import islice
from random import Random

import numpy as np
import pytest

from benchmarks.errors import BadInput
from benchmarks.workloads.lengths import parse_lengths
from benchmarks.workloads.schedule import open_schedule
from benchmarks.workloads.spec import Load, Workload


def due_times_s(**load):
    return np.array([due_s for due_s, _ in open_schedule(Workload(), Load(**load))])


@pytest.mark.parametrize(("arrivals", "variation"), [("constant", 0), ("poisson", 1), ("gamma", 2)])
def test_arrivals_have_the_rate_and_burstiness_asked(arrivals, variation):
    gaps_s = np.diff(due_times_s(rate_rps=50, arrivals=arrivals, requests=20_000))
    assert (1 / gaps_s.mean(), gaps_s.std() / gaps_s.mean()) == pytest.approx((50, variation), rel=0.05, abs=1e-6)


def test_the_seed_decides_the_schedule():
    first, again, other = (due_times_s(rate_rps=5, requests=9, seed=seed).tolist() for seed in (1, 1, 2))
    assert first == again != other


def test_a_number_of_requests_is_counted_after_the_warm_up():
    assert len(due_times_s(rate_rps=10, arrivals="constant", warmup_s=1, requests=5)) == 15


def test_lognormal_lengths_have_their_median_and_never_pass_the_longest():
    lengths, rng = parse_lengths("lognormal:300,2000", field=""), Random(0)
    drawn = list(islice(lengths.drawn(rng), 5000))
    assert (np.median(drawn), max(drawn)) == (pytest.approx(300, rel=0.05), 2000)


@pytest.mark.parametrize(
    "load",
    [
        {"duration_s": 1},
        {"concurrency": 0, "duration_s": 1},
        {"rate_rps": float("nan"), "duration_s": 1},
        {"rate_rps": 10_000, "duration_s": 86_400},
        {"concurrency": 1, "rate_rps": 1, "duration_s": 1},
        {"concurrency": 1, "requests": 1, "duration_s": 1},
    ],
)
def test_an_impossible_load_is_refused(load):
    with pytest.raises(BadInput):
        Load(**load).check(Workload())
