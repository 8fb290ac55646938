from itertools import islice
from random import Random

import numpy as np
import pytest

from benchmarks.errors import BadInput
from benchmarks.workloads.lengths import parse_lengths
from benchmarks.workloads.schedule import open_schedule
from benchmarks.workloads.spec import Load, Workload
from benchmarks.workloads.text import PromptWriter, TokenScale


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


def test_prompts_share_only_the_prefix_and_only_within_a_run():
    def prompt(nonce, shard):
        return PromptWriter(nonce=nonce, shard=shard, scale=TokenScale(), shared_prefix_tokens=20).write(50).split()

    one, sibling, later = prompt("a", 0), prompt("a", 1), prompt("b", 0)
    assert (len(one), one[:20]) == (50, sibling[:20])
    assert one[20:26] != sibling[20:26]
    assert one[:6] != later[:6]


def test_equal_blocks_of_a_trace_are_equal_text():
    writer = PromptWriter(nonce="a", scale=TokenScale())
    one, other = writer.write(1100, [0, 1, 2]).split(), writer.write(1300, [0, 1, 3]).split()
    assert (len(one), one[:1024]) == (1100, other[:1024])
    assert one[1024:1030] != other[1024:1030]
