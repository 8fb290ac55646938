"""Real load processes against scripted servers. Times are checked only against what a script itself delays."""

import ssl

import numpy as np
import pytest
import trustme

from benchmarks.errors import BadInput, CannotMeasure
from benchmarks.workloads.spec import Workload
from tests.support.measuring import codes, measured
from tests.support.scripted_server import DONE, END, HANG_UP, SSE_HEAD, chunk, steady, token, usage, whole_reply


def most_at_once(records):
    sent, ended = records["sent_s"], records["ended_s"]
    return max(int(((sent <= moment) & (ended > moment)).sum()) for moment in sent)


def test_it_times_first_and_last_tokens_and_sends_exactly_what_was_asked(serve):
    server = serve(steady(ttft_s=0.1, gap_s=0.05))
    report, records = measured(server.url, concurrency=4, requests=12)
    assert report["requests"] == {"sent": 12, "ok": 12, "failed": 0, "unfinished": 0}
    assert (len(server.requests), report["output_tokens"], most_at_once(records)) == (12, 48, 4)
    assert records["ttft_s"].min() >= 0.099
    assert records["e2e_s"].min() >= 0.247
    assert report["ttft_ms"]["p50"] < report["e2e_ms"]["p50"] - 100


def test_waiting_behind_the_limit_counts_as_latency_and_drops_nothing(serve):
    report, records = measured(serve(steady(0.1)).url, rate_rps=100, arrivals="constant", requests=10, max_in_flight=1)
    assert (report["requests"]["ok"], most_at_once(records)) == (10, 1)
    assert records["e2e_s"][-1] >= 0.9
    assert report["achieved_rps"] < 0.2 * report["offered_rps"]
    assert report["client"]["own_delay_ms"]["p50"] < report["client"]["send_lag_ms"]["p50"] / 2


@pytest.mark.slow
def test_warm_up_is_left_out_and_the_slow_end_is_waited_for(serve):
    server = serve(lambda request: steady(1.2 if request.number == 9 else 0.01)(request))
    report, records = measured(server.url, rate_rps=10, arrivals="constant", warmup_s=0.45, duration_s=0.5)
    assert (len(records), report["requests"]["ok"]) == (10, 5)
    assert report["e2e_ms"]["max"] >= 1199
    assert len(server.requests) == 15  # The load went on meanwhile, for as long as the window at most.


@pytest.mark.slow
def test_users_who_hang_from_the_warm_up_on_keep_a_run_from_passing(serve):
    server = serve(lambda request: steady(60 if request.number < 3 else 0.005, 0.005)(request))
    report, _ = measured(server.url, concurrency=4, warmup_s=0.5, duration_s=1, timeout_s=2, slo=["e2e:p50<=1s"])
    assert (report["verdict"], report["within_slo"], codes(report)) == ("inconclusive", False, {"warmup_failures"})


@pytest.mark.slow
def test_closed_loop_users_start_apart(serve):
    _, records = measured(serve(steady(1.0)).url, concurrency=8, warmup_s=1, duration_s=0.2)
    assert np.diff(records["due_s"][:8]) == pytest.approx(0.1, abs=0.05)


@pytest.mark.parametrize("load", [{"concurrency": 5}, {"rate_rps": 200}])
def test_several_processes_make_one_run(serve, load):
    server = serve()
    report, _ = measured(server.url, **load, requests=41, processes=3)
    assert (report["client"]["processes"], report["requests"]["ok"]) == (3, 41)
    assert len({request.prompt for request in server.requests}) == 41


@pytest.mark.slow
def test_a_stall_in_the_middle_of_a_crowd_of_streams_is_seen(serve):
    flow = [chunk(token()), 0.05] * 5
    steps = [SSE_HEAD, *flow, 0.4, *flow, chunk(token(finish="length") + DONE) + END]
    _, records = measured(serve(lambda _: steps).url, concurrency=150, requests=300, processes=2)
    assert (records.ok.all(), set(records["output_tokens"])) == (True, {11})
    assert records["max_itl_s"].min() >= 0.449 - records["gap_lag_s"].max()
    assert np.median(records["stall_ended_s"]) >= 0.649
    assert 0.5 * 3000 < records.gaps()[1].sum() <= 3000


def test_a_stream_that_hangs_counts_its_open_gap(serve):
    _, records = measured(serve(steady(gap_s=60)).url, concurrency=1, requests=1, timeout_s=0.5)
    assert (records.failed[0], records["gap_bins"][0]) == (True, 0)
    assert records["max_itl_s"][0] == pytest.approx(
        records["ended_s"][0] - records["due_s"][0] - records["ttft_s"][0], abs=0.1
    )


def test_each_failure_has_its_cause(serve):
    scripts = [
        [whole_reply(503, {"error": {"message": "queue full"}})],
        [SSE_HEAD, chunk(token()), 0.01, HANG_UP],
        [SSE_HEAD, chunk(DONE), END],
        [SSE_HEAD, 30],
        [0.01, HANG_UP],
        [b"SSH-2.0\r\n"],
    ]
    server = serve(lambda request: scripts[request.number - 1] if 0 < request.number <= 6 else steady()(request))
    report, _ = measured(server.url, concurrency=1, requests=8, timeout_s=1)
    examples = {error["kind"]: error["example"] for error in report["errors"]}
    assert examples.keys() == {"http_503", "truncated", "empty", "timeout", "connection", "malformed"}
    assert (examples["http_503"], report["requests"]["ok"], len(server.requests)) == ("queue full", 2, 8)


@pytest.mark.parametrize(
    "script",
    [
        lambda request: [*steady(0)(request), HANG_UP],
        lambda request: [*steady(0)(request), 0.002, HANG_UP],
        lambda request: [b"HTTP/1.0 200 OK\r\n\r\n", token(finish="length"), usage(4), HANG_UP],
        lambda request: [SSE_HEAD, chunk(token(finish="length") + usage(4) + DONE), 30],
    ],
    ids=["closes unannounced", "closes a moment later", "no framing", "stays open after DONE"],
)
def test_our_connection_handling_is_not_the_servers_failure(serve, script):
    report, _ = measured(serve(script).url, concurrency=4, requests=24)
    assert report["errors"] == []


@pytest.mark.slow
def test_https_with_a_private_ca_a_key_and_headers(serve):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    server = serve(tls=tls)
    with pytest.raises(CannotMeasure, match="certificate is not trusted"):
        measured(server.url, concurrency=1, requests=1)
    access = {"ca_pem": authority.cert_pem.bytes().decode(), "api_key": "k", "headers": {"X-Team": "sre"}}
    huge = Workload(prompt_tokens="900000", output_tokens="4")
    report, _ = measured(server.url, endpoint=access, workload=huge, concurrency=2, requests=4)
    assert (report["requests"]["ok"], report["prompt_tokens"]) == (4, 3_600_000)
    assert {(each.headers["authorization"], each.headers["x-team"]) for each in server.requests} == {
        ("Bearer k", "sre")
    }


def test_replies_without_usage_or_cut_short_are_flagged(serve):
    report, _ = measured(serve(lambda _: [SSE_HEAD, chunk(token() * 2 + DONE), END]).url, concurrency=1, requests=3)
    assert report["output_tokens"] == 6
    assert {"estimated_tokens", "short_replies"} <= codes(report)


def test_a_server_that_turns_everything_away_ends_a_long_run_at_once(serve):
    server = serve(lambda _: [whole_reply(400, {"error": {"message": "no chat template"}})])
    with pytest.raises(CannotMeasure, match=r"no chat template.*completions API"):
        measured(server.url, concurrency=2, duration_s=3600)


def test_a_slowly_refused_key_ends_an_open_run_early_and_is_never_quoted(serve):
    key = "".join(f"{number}k" for number in range(200))
    server = serve(lambda _: [0.3, whole_reply(403, {"error": f"bad key {key}"})])
    with pytest.raises(CannotMeasure, match="refused the API key"):
        measured(server.url, endpoint={"api_key": key}, rate_rps=30, duration_s=3600)
    server.script = lambda _: [whole_reply(500, {"error": f"bad key {key}"})]
    report, _ = measured(server.url, endpoint={"api_key": key}, concurrency=1, requests=1)
    assert report["errors"][0]["example"] == "bad key ***"


def test_stopping_keeps_what_ended_and_gives_no_verdict(serve):
    server = serve(lambda request: steady(0 if request.number < 3 else 60)(request))
    stop = {"should_stop": lambda: len(server.requests) > 3}
    report, _ = measured(server.url, concurrency=1, duration_s=3600, slo=["e2e:p99<=1s"], **stop)
    assert (report["requests"]["ok"], report["requests"]["unfinished"], report["verdict"]) == (3, 1, "inconclusive")


def test_the_same_seed_never_repeats_a_prompt(serve):
    server = serve()
    for _ in range(2):
        measured(server.url, concurrency=1, requests=5, seed=7)
    assert len({" ".join(request.prompt.split()[:6]) for request in server.requests}) == 10


def test_the_chat_template_counts_towards_the_prompt(emulator_url):
    _, records = measured(
        emulator_url, workload=Workload(prompt_tokens="50", output_tokens="2"), concurrency=1, requests=3
    )
    assert records["prompt_tokens"].tolist() == [50, 50, 50]


def test_a_prompt_longer_than_the_context_is_refused_or_clipped(emulator_url):
    long = {"workload": Workload(prompt_tokens="3000", output_tokens="2"), "concurrency": 1, "requests": 1}
    with pytest.raises(BadInput, match=r"3,002 tokens.*2,048.*--max-model-len 3002"):
        measured(emulator_url, **long)
    assert measured(emulator_url, **long, clip_to_context=True)[0]["prompt_tokens"] == 2046
