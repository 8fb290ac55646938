from collections import Counter

import numpy as np
import pytest

from benchmarks.monitoring import compliance
from benchmarks.monitoring.histograms import REPLIES, Histogram, Tally, Window
from benchmarks.record_layout import gap_bin, pack_gaps
from benchmarks.records import Records
from benchmarks.slo import parse_slo
from tests.support.metered_server import Counting, MeteredServer, reading_of
from tuner.guard import traffic_verdict

(ITL,) = parse_slo(["itl:p99<=100ms"])
QUICK, STALLED = (0.01, 0.025), (0.2, 0.3)


def scraped(*, replies, gaps, stalls=0, refused=0, left=0):
    counting = Counting(server := MeteredServer())
    server.serve(replies)
    server.stream(gaps)
    server.stream(stalls, 0.25)
    server.respond(refused, "5xx")
    server.begin(left)
    server.respond(left)
    return counting.read(server, after_s=150) + counting.read(server, after_s=150)


def tally_of(replies, quick, stalled, seen_s=300):
    requests = Histogram({(1.0, 2.0): replies})
    gaps = Histogram({QUICK: quick, STALLED: stalled}, 0.02 * quick + 0.25 * stalled)
    return Tally(histograms={"e2e": requests, REPLIES: requests, "itl": gaps}, seen_s=seen_s)


def recorded(*replies, **columns):
    """Each reply is its gaps."""
    counts = [Counter(map(gap_bin, each)) for each in replies]
    known = {"e2e_s": [0.1 + sum(each) for each in replies], "output_tokens": [len(each) + 1 for each in replies]}
    return Records.from_columns(
        labels=("", "error"),
        due_s=np.zeros(len(replies)),
        ttft_s=0.1,
        max_itl_s=[max(each, default=np.nan) for each in replies],
        gaps=b"".join(map(pack_gaps, counts)),
        gap_bins=list(map(len, counts)),
        **known | columns,
    )


@pytest.mark.parametrize(
    ("traffic", "late_share", "verdict"),
    [
        ({"replies": 400, "gaps": 8000}, 0, "met"),
        ({"replies": 400, "gaps": 8000, "left": 40}, 0, "met"),
        ({"replies": 400, "gaps": 3800, "stalls": 200}, 0.05, "missed"),
        ({"replies": 380, "gaps": 8000, "refused": 20}, 0.05, "missed"),
        ({"replies": 10, "gaps": 8000}, 0, "inconclusive"),
        ({"replies": 0, "gaps": 100, "stalls": 100}, 0.5, "inconclusive"),
    ],
)
def test_the_late_share_is_of_gaps_and_a_failure_weighs_a_whole_reply(traffic, late_share, verdict):
    tally = scraped(**traffic)
    assert compliance.late_share(tally, ITL) == pytest.approx((late_share, late_share))
    assert compliance.verdict(Window(tally, 300), ITL) == verdict


def test_an_older_vllm_has_the_gaps_under_the_name_of_tpot():
    server = MeteredServer()
    server.stream(7)
    page = server.page().replace("vllm:inter_token_latency", "vllm:time_per_output_token")
    assert [each.cumulative[-1] for each in reading_of(page).series.values() if each.key == "itl"] == [7]


def test_late_gaps_make_no_request_bad():
    tally = scraped(replies=90, gaps=100, stalls=900, refused=10)
    assert compliance.attainment(tally, (ITL,)) == pytest.approx((0.9, 0.9))
    assert compliance.attainment(tally, (ITL, *parse_slo(["ttft:p99<=1s"]))) == pytest.approx((0.9, 0.9))


def test_the_stalls_of_a_few_replies_page_nobody():
    def burning(replies):
        long, short = (Window(tally_of(replies, 400 * replies, 100 * replies, s), s) for s in (3600, 300))
        return compliance.is_burning(long, short, ITL, compliance.BURNS[0])

    assert (burning(3), burning(30)) == (False, True)


@pytest.mark.parametrize(("streams", "reply_gaps", "spell_steps"), [(256, 20, 20), (64, 500, 20), (8, 50, 1)])
def test_streams_that_share_their_steps_seldom_pass_by_luck(streams, reply_gaps, spell_steps):
    """Just over 1% of the steps are late, in spells. Counted as independent gaps, half of these windows would pass."""
    steps, rng = 12_000, np.random.default_rng(1)
    late_steps = spell_steps * rng.binomial(steps // spell_steps, 0.0101, 200)
    tallies = (tally_of(streams * steps // reply_gaps, streams * (steps - n), streams * n) for n in late_steps)
    assert np.mean([compliance.verdict(Window(each, 300), ITL) == "met" for each in tallies]) <= 0.05


def test_a_rollouts_slice_keeps_its_stalls_though_no_reply_ended_in_it():
    slices = [tally_of(0, 0, 2000), tally_of(200, 18_000, 0)] * 6
    weighed = compliance.in_requests([compliance.gaps_and_replies(each, ITL) for each in slices])
    assert np.sum(weighed, axis=0).tolist() == pytest.approx([1200, 120, 120])
    assert traffic_verdict(weighed, ITL, 0) != "met"


def test_a_gateways_records_give_both_metrics():
    slo = parse_slo(["itl:p99<=100ms", "max_itl:p99<=1s", "itl:p99<=100ms@..15"])
    records = recorded([0.02] * 10, [0.02] * 18 + [0.5, 3.0], [0.02], [], status=[0, 0, 1, 0])
    tally = Tally.decode(compliance.tally_records(records, slo).encode())
    shares = [compliance.late_share(tally, each)[0] for each in slo]
    assert shares == pytest.approx([(2 * 2 / 30 + 1) / 3, 2 / 3, 1 / 2])
    assert compliance.attainment(tally, slo) == (0.5, 0.5)
    assert compliance.attainment(compliance.tally_records(records, (ITL,)), (ITL,)) == (0.75, 0.75)


def test_gaps_that_a_gateway_did_not_see_or_that_straddle_the_limit_may_be_late():
    unstreamed = recorded([0.02] * 10, [], output_tokens=[11, 50])
    assert compliance.late_share(compliance.tally_records(unstreamed, (ITL,)), ITL) == (0, 0.5)
    assert compliance.late_share(compliance.tally_records(recorded([0.1] * 5), (ITL,)), ITL) == (0, 1)


def test_a_caller_who_left_after_a_stall_was_late():
    slo = parse_slo(["max_itl:p99<=1s"])
    tally = compliance.tally_leavers([(0.1, 9.0, 5.0), (0.1, 9.0, 0.02), (None, 9.0, None)], slo)
    assert compliance.lateness(tally, slo[0]) == (1, 1, 1)
