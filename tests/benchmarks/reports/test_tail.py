import numpy as np
import pytest

from benchmarks.reports.comparison import compare_reports
from benchmarks.reports.tail import percentile_curves, slowest_requests
from tests.support.measuring import records_of, report_of

SLOW = np.arange(400) % 100 == 0


def tail_of(*, ttft_s=0.1, decode_s=1.0, samples=(), **columns):
    ttft_s = np.broadcast_to(ttft_s, 400)
    return report_of(records_of(ttft_s + decode_s, ttft_s=ttft_s, **columns), server_samples=list(samples))["tail"]


def test_a_late_first_token_at_the_same_length_is_the_queue():
    tail = tail_of(ttft_s=np.where(SLOW, 2.1, 0.1))
    assert tail["stage"] == "queue"
    assert tail["slowest"]["stages_ms"] == pytest.approx({"unsent": 0, "queue": 2000, "prefill": 100, "decode": 1000})


def test_a_first_token_that_follows_the_prompts_length_is_prefill():
    prompt_tokens = np.where(SLOW, 4000, 100 + np.arange(400) % 50)
    tail = tail_of(ttft_s=prompt_tokens / 2000, prompt_tokens=prompt_tokens)
    assert tail["stage"] == "prefill"
    assert "Their prompts are longer: 4,000 tokens" in tail["summary"]


def test_long_replies_are_decode_and_show_in_their_group():
    output_tokens = np.where(np.arange(400) % 4 == 0, 500, 10)
    tail = tail_of(decode_s=output_tokens / 100, output_tokens=output_tokens)
    assert tail["stage"] == "decode"
    groups = [(row["label"], row["count"], row["e2e_ms"]["p99"]) for row in tail["groups"]["output_tokens"]]
    assert groups == [("10 to 10", 300, pytest.approx(200)), ("500 to 500", 100, pytest.approx(5100))]


def test_the_servers_prefill_time_reveals_a_queue_that_never_empties():
    samples = [
        {"time_s": 0, "prefill_s": 1, "prefill_count": 10},
        {"time_s": 99, "prefill_s": 21, "prefill_count": 410},
    ]
    tail = tail_of(ttft_s=3.0, samples=samples)
    assert (tail["stage"], tail["prefill_basis"]) == ("queue", "server")
    assert tail["slowest"]["stages_ms"]["prefill"] == pytest.approx(50)


def test_the_curve_passes_through_p99_and_the_slowest_include_timeouts():
    assert percentile_curves(records_of(np.arange(1000) / 999))["e2e"]["ms"][60] == 990
    slowest = slowest_requests(records_of([1.0, np.nan, 2.0], ended_s=[1.0, 60.1, 2.2]))
    assert [(row["status"], round(row["ended_ms"])) for row in slowest] == [
        ("http_500", 60_000),
        ("ok", 2000),
        ("ok", 1000),
    ]


def test_a_comparison_tells_a_real_change_from_noise_and_from_too_few_requests():
    def report(scale, count, seed):
        return report_of(records_of(scale * np.random.default_rng(seed).lognormal(0, 0.3, count)))

    rows = {
        row["label"]: row
        for row in compare_reports([report(1, 2000, 1), report(1, 2000, 2), report(2, 2000, 3), report(0.5, 50, 4)])
    }
    readings = [cell["reading"].partition(", ")[2] for cell in rows["p99 e2e"]["cells"]]
    assert readings == ["", "within the noise", "beyond the noise", "too few requests to tell"]


@pytest.mark.parametrize("unstreamed", [SLOW, np.ones(400, bool)])
def test_no_stage_is_blamed_for_requests_that_were_not_streamed(unstreamed):
    tail = report_of(records_of(np.where(SLOW, 5.0, 1.0), ttft_s=np.where(unstreamed, np.nan, 0.1)))["tail"]
    assert (tail["stage"], set(tail["slowest"]["stages_ms"].values())) == (None, {None})
    assert "Too few of their replies were streamed" in tail["summary"]


def test_a_few_unstreamed_requests_do_not_hide_the_stage_of_the_others():
    ttft_s = np.where(SLOW, 2.1, 0.1)
    tail = report_of(records_of(ttft_s + 1, ttft_s=np.where(np.arange(400) % 7 == 3, np.nan, ttft_s)))["tail"]
    assert (tail["stage"], tail["typical"]["stages_ms"]["decode"]) == ("queue", pytest.approx(1000))


def test_the_tail_of_e2e_per_token_is_explained_per_token():
    tokens = np.where(SLOW, 3, 100)
    records = records_of(0.5 + tokens * 0.01, ttft_s=0.5, output_tokens=tokens)
    assert report_of(records, "e2e_per_token:p99<=20ms")["tail"]["stage"] == "prefill"
