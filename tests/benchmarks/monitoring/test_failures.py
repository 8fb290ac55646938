import random
from types import SimpleNamespace

import pytest

from benchmarks.monitoring.histograms import FAILED, LATENCY_NAMES, REPLIES, Tally
from benchmarks.monitoring.scraping import read_page
from tests.support.metered_server import Counting, MeteredServer

PER_REQUEST = ("ttft", "tpot", "e2e", REPLIES)


def failed(tally):
    return {key: count for key in PER_REQUEST if (count := tally[key].counts.get(FAILED))}


def settled(counting, server):
    return counting.read(server) + counting.read(server)


@pytest.fixture
def server():
    """Busy, with a past that holds failures."""
    server = MeteredServer()
    server.serve(50)
    server.respond(9)
    server.respond(4, "5xx")
    server.begin(200)
    server.running.set(200)
    server.waiting.set(100)
    return server


def test_a_caller_who_leaves_fails_e2e_and_fails_ttft_only_if_it_had_no_token(server):
    counting = Counting(server)
    server.serve(90)
    server.begin(7)
    server.respond(7 + 3)
    tally = settled(counting, server)
    assert (failed(tally), tally.requests, tally["ttft"].count) == ({"e2e": 10, "ttft": 3}, 100, 100)
    assert failed(settled(counting, server)) == {}


def test_a_servers_errors_fail_once_and_a_callers_do_not(server):
    counting = Counting(server)
    server.serve(90)
    server.respond(4, "5xx")
    server.serve(6, reason="error", status="5xx")
    server.respond(30, "4xx")
    server.respond(30, route="/tokenize")
    tally = settled(counting, server)
    assert (failed(tally), tally.requests, tally.rejected) == (dict.fromkeys(PER_REQUEST, 10), 100, 30)


def test_an_error_within_a_stream_is_no_quick_success(server):
    counting = Counting(server)
    server.serve(5, reason="error", decode_s=0)
    assert settled(counting, server)["e2e"].counts == {FAILED: 5}


@pytest.mark.parametrize("has_http_counters", [True, False])
def test_requests_in_flight_are_never_lost(server, has_http_counters):
    if not has_http_counters:
        server.page = lambda page=server.page: page().replace("http_requests", "other")
    counting, total, running, rng = Counting(server), Tally(), 200, random.Random(1)
    for _ in range(25):
        server.begin(begun := rng.randrange(100))
        server.serve(ended := rng.randrange(running + begun + 1), had_token=True)
        running += begun - ended
        preempted = rng.randrange(running + 1)
        server.running.set(running - preempted)
        server.waiting.set(preempted + rng.randrange(50))
        total += counting.read(server)
    assert (failed(total), total.requests > 1000) == ({}, True)


def test_a_reply_that_ends_while_the_page_is_written_is_not_lost(server):
    counting = Counting(server)
    server.respond(3)
    total = counting.read(server)
    server.serve(3, had_token=True, status="none")
    assert failed(total + settled(counting, server)) == {}


def test_a_reply_that_is_still_being_sent_by_an_idle_server_is_not_lost():
    (server := MeteredServer()).serve(5)
    counting, total = Counting(server), Tally()
    for finished, sending in ((1, 1), (200, 3)):
        server.serve(finished - sending)
        server.serve(sending, status="none")
        total += counting.read(server)
        server.respond(sending)
        total += settled(counting, server)
    assert (failed(total), total.requests) == ({}, 201)


def test_without_http_counters_first_tokens_show_who_left():
    counting = Counting(server := MeteredServer())
    server.begin(30)
    server.running.set(8)
    assert failed(settled(counting, server)) == {"e2e": 22}


def test_requests_for_several_replies_do_not_hide_later_losses():
    counting = Counting(server := MeteredServer())
    server.serve(100)
    server.serve(300, status="none")
    total = settled(counting, server)
    server.respond(20)
    assert failed(total + settled(counting, server)) == {"e2e": 20, "ttft": 20}


def test_a_restart_and_a_counter_that_one_page_lacks_lose_nothing(server):
    counting = Counting(server)
    damaged = SimpleNamespace(reading=lambda: server.reading()._replace(counts={}))
    total = counting.read(damaged) + settled(counting, server)
    server.restart(counting.now_s + 1)
    server.serve(10)
    server.respond(2, "5xx")
    assert failed(total + settled(counting, server)) == dict.fromkeys(PER_REQUEST, 2)


@pytest.mark.parametrize(
    ("histogram", "counters", "requests"),
    [
        (
            "sglang:e2e_request_latency_seconds",
            {
                "sglang:num_aborted_requests_total": 3,
                'sglang:http_responses_total{endpoint="/generate",status_code="503"}': 2,
                'sglang:http_responses_total{endpoint="/generate",status_code="400"}': 7,
                'sglang:http_responses_total{endpoint="/health",status_code="503"}': 50,
            },
            102,
        ),
        (
            "tgi_request_duration",
            {'tgi_request_failure{err="dropped"}': 5, 'tgi_request_failure{err="validation"}': 7},
            105,
        ),
    ],
)
def test_other_engines_count_their_own_failures(histogram, counters, requests):
    def after(times):
        values = counters | {f'{histogram}_bucket{{le="+Inf"}}': 100, f"{histogram}_sum": 50}
        page = "".join(f"{name} {value * times}\n" for name, value in values.items())
        return SimpleNamespace(reading=lambda: read_page(page, LATENCY_NAMES, "", origin=""))

    tally = Counting(after(1)).read(after(2))
    assert (tally.failed, tally.rejected, tally.requests) == (5, 7, requests)
