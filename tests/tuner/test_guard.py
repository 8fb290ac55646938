import math
from collections import Counter

import numpy as np
import pytest

from benchmarks.monitoring.histograms import Lateness
from benchmarks.records import Records
from benchmarks.reports.comparison import regressions
from benchmarks.reports.conditions import Conditions
from benchmarks.reports.summary import summarise
from benchmarks.slo import parse_slo
from benchmarks.workloads.spec import Load
from tuner.guard import LOOK_LENGTHS, compare_turns, probe_verdict, traffic_got_worse, traffic_verdict

SLO = parse_slo(["e2e:p99<=1s"])


def requests(e2e_s, rate_rps=50):
    count = len(e2e_s)
    tokens = {"prompt_tokens": np.full(count, 8), "output_tokens": np.full(count, 8)}
    return Records.from_columns(due_s=np.arange(count) / rate_rps, ttft_s=e2e_s / 2, e2e_s=e2e_s, **tokens)


def watched(rng, p99_s, count):
    seen = []
    for look, length in enumerate(LOOK_LENGTHS):
        seen.append(requests(rng.exponential(p99_s / math.log(100), count * length)))
        if (verdict := probe_verdict(seen, SLO, look)) != "inconclusive":
            break
    return verdict


def test_three_looks_pass_a_setting_at_its_limit_at_most_one_time_in_twenty():
    rng = np.random.default_rng(1)
    assert sum(watched(rng, 1.0, 500) == "met" for _ in range(400)) <= 20


@pytest.mark.parametrize(
    ("p99_s", "count", "verdict"), [(0.3, 200, "met"), (3, 200, "missed"), (0.3, 20, "inconclusive")]
)
def test_looks_add_up_to_a_verdict_where_there_are_requests_enough(p99_s, count, verdict):
    assert watched(np.random.default_rng(2), p99_s, count) == verdict


def report(median_s, rate_rps=50, seed=0):
    records = requests(np.random.default_rng(seed).lognormal(math.log(median_s), 0.2, 1000), rate_rps)
    return summarise(
        records, load=Load(rate_rps=rate_rps, requests=1000), slo=SLO, conditions=Conditions(source="measured")
    )


def test_a_regression_is_beyond_the_noise_and_large_enough_to_matter():
    assert not regressions(report(0.3), report(0.3, seed=1))
    assert not regressions(report(0.01), report(0.02, seed=1))  # Twice as slow, and a hundredth of the limit.
    assert "p99 e2e rose" in regressions(report(0.2), report(0.4, seed=1))[0]
    assert "Goodput fell" in regressions(report(0.3), report(0.3, rate_rps=30, seed=1))[0]
    assert not regressions(report(0.2), report(0.4, rate_rps=80, seed=1))  # It bought goodput, within the SLO.


def looks_worse(rng, slowness, *, alternates):
    """`slowness` gives the machine's in each turn, and the new settings' on top. None: it was never told."""

    def turn(number):
        machine, new = slowness(number)
        return report(0.3 * machine * (new if number % 2 else 1), seed=rng.integers(2**32))

    turns = [turn(number) for number in range(5 if alternates else 2)]
    if not alternates:
        return bool(regressions(*turns))
    while (found := compare_turns(turns[::2], turns[1::2]))[1] and len(turns) < 9:
        turns += [turn(len(turns)), turn(len(turns) + 1)]
    return None if found[1] else bool(found[0])


def machines(rng):
    spell, step, walk = rng.integers(5), rng.integers(1, 5), np.exp(np.cumsum(rng.normal(0, 0.1, 9)))
    return {
        "steady": lambda turn: 1,
        "slowing": lambda turn: 1 + 0.25 * turn,
        "quickening": lambda turn: 1 / (1 + 0.25 * turn),
        "spell": lambda turn: 1.5 if turn == spell else 1,
        "step": lambda turn: 1.5 if turn >= step else 1,
        "walk": lambda turn: walk[turn],
    }


def outcomes(machine, new, count, *, alternates=True):
    rng = np.random.default_rng(3)
    drawn = (machines(rng)[machine] for _ in range(count))
    return Counter(looks_worse(rng, lambda turn, at=at: (at(turn), new), alternates=alternates) for at in drawn)


@pytest.mark.parametrize("machine", ["steady", "slowing", "quickening", "spell", "step"])
def test_turns_tell_a_regression_from_drift(machine):
    assert not outcomes(machine, 1.0, 6)[True]
    assert outcomes(machine, 1.5, 6)[True] == 6


def test_one_watch_before_and_one_after_cannot():
    assert outcomes("slowing", 1.0, 3, alternates=False)[True] == 3


def test_real_traffic_passes_only_if_even_the_bucket_that_the_limit_cuts_fits():
    assert traffic_verdict([Lateness(100, 0, 0)] * 12, SLO[0], 0) == "met"
    assert traffic_verdict([Lateness(100, 0, 9)] * 12, SLO[0], 0) == "inconclusive"
    assert traffic_verdict([Lateness(100, 9, 9)] * 12, SLO[0], 0) == "missed"
    assert traffic_verdict([], SLO[0], 0) == traffic_verdict([Lateness(0, 0, 0)], SLO[0], 0) == "inconclusive"


def test_late_requests_in_one_spell_count_for_less_than_scattered_ones():
    scattered, spell = [Lateness(1000, 5, 5)] * 12, [Lateness(1000, 60, 60), *[Lateness(1000, 0, 0)] * 11]
    assert [traffic_verdict(each, SLO[0], 0) for each in (scattered, spell)] == ["met", "inconclusive"]
    assert traffic_got_worse([Lateness(1000, 0, 0)] * 12, scattered)
    assert not traffic_got_worse(scattered, scattered)


if __name__ == "__main__":  # The table in docs/reference/rollouts.md.
    for name in machines(np.random.default_rng()):
        for new, alternates in ((1.0, False), (1.0, True), (1.3, False), (1.3, True)):
            found = outcomes(name, new, 100, alternates=alternates)
            way = "in turns" if alternates else "once each"
            print(f"{name}, new x{new}, {way}: {found[True]}% worse, {found[None]}% undecided")
