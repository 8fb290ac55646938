import contextlib
import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from google.protobuf.json_format import Parse
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.launchers.address import free_port
from gateway.exporters import Outbox, encode_spans
from gateway.settings import Caller, UpstreamSettings, digest_of
from tests.support.commands import wait_for
from tests.support.gateways import CHAT, chat, settings_of
from tests.support.scripted_server import DONE, END, HANG_UP, SSE_HEAD, chunk, event, steady, token, whole_reply

ROLE = chunk(event({"choices": [{"delta": {"role": "assistant", "content": ""}}]}))
ENDLESS = 99
BUSY = {"error": {"message": "The engine is currently busy and cannot accept new requests.", "code": 503}}
BACKLOG = {"error": {"message": "The engine has reached its prefill token backlog limit.", "code": 503}}
IN_TURN = {"router": "round-robin"}


def endless_or_steady(request):
    return [SSE_HEAD, chunk(token()), 99] if request.body["max_tokens"] == ENDLESS else steady()(request)


def stalling(_):
    return [SSE_HEAD, ROLE, 99]


def queued(gateway, count):
    wait_for(lambda: gateway.proxy.sets["main"].dispatcher.queue.length == count)


def test_the_excess_is_shed_with_429_and_counted_and_a_freed_place_is_used_again(gateway_to, serve):
    gateway = gateway_to(serve(endless_or_steady), policies={"limit": 1})
    with gateway.stream(chat(ENDLESS)):
        refused = gateway.post()
        assert gateway.http.get("/v1/models").status_code == 200
    gateway.records(2)
    assert (refused.status_code, refused.headers["retry-after"], gateway.post().status_code) == (429, "1", 200)
    families = text_string_to_metric_families(gateway.http.get("/metrics").text)
    samples = {(each.name, each.labels.get("status")): each.value for family in families for each in family.samples}
    assert [samples["tailtuner_gateway_requests_total", status] for status in ("ok", "shed", "cancelled")] == [1, 1, 1]
    assert samples["tailtuner_gateway_limit", None] == samples["tailtuner_gateway_ttft_seconds_count", None] == 1


@pytest.mark.parametrize(
    ("policies", "order"),
    [
        ({}, [5, 9, 2]),
        ({"queue": "shortest-first"}, [2, 5, 9]),
        ({"queue": "priority", "priorities": {"a": -1}}, [9, 5, 2]),
    ],
)
def test_the_queue_decides_who_is_next_and_a_key_fixes_the_cohort(gateway_to, serve, policies, order):
    callers = tuple(Caller(key_sha256=digest_of(name.encode()), cohort=name) for name in "ab")
    server = serve(endless_or_steady)
    gateway = gateway_to(server, policies=policies | {"limit": 1, "max_queue_s": False}, callers=callers)
    gateway.http.headers.update({"authorization": "Bearer b", "x-tailtuner-cohort": "a"})
    with ThreadPoolExecutor() as pool, gateway.stream(chat(ENDLESS)):
        for count, (tokens, key) in enumerate([(5, "b"), (9, "a"), (2, "b")], 1):
            pool.submit(gateway.post, chat(tokens), headers={"authorization": f"Bearer {key}"})
            queued(gateway, count)
    assert [each.body["max_tokens"] for each in server.requests[1:]] == order


def test_a_hedge_wins_over_a_replica_that_sent_only_its_head_and_the_loser_is_cancelled(gateway_to, serve):
    stalled, healthy = serve(stalling), serve()
    gateway = gateway_to(stalled, healthy, policies=IN_TURN | {"hedge_after_s": 0.05, "hedge_budget": 1})
    body = gateway.post().content
    assert (body.endswith(DONE), b"assistant" in body, len(stalled.requests)) == (True, False, 1)
    assert (gateway.records(1)[0].upstream, gateway.call(gateway.proxy.busy)[stalled.url]) == (healthy.url, 0)


@pytest.mark.parametrize(
    "steps",
    [
        [whole_reply(503, {})],
        [SSE_HEAD, ROLE, 0.01, HANG_UP],
        [SSE_HEAD, chunk(event({"error": {"message": "no"}}) + DONE), END],
        [b"not HTTP\r\n\r\n"],
    ],
)
def test_a_failure_before_the_first_token_is_retried_elsewhere_unseen(gateway_to, serve, steps):
    healthy = serve()
    gateway = gateway_to(serve(lambda _: steps), healthy, policies=IN_TURN)
    assert gateway.post().content == gateway_to(healthy).post().content
    assert (gateway.records(1)[0].status, gateway.records(1)[0].attempts) == ("ok", 2)


def test_by_default_a_dead_replica_costs_no_request_and_is_soon_left_alone(gateway_to, serve):
    gateway = gateway_to(UpstreamSettings(url=f"http://127.0.0.1:{free_port()}"), serve(steady(0)))
    assert {gateway.post().status_code for _ in range(30)} == {200}
    assert sum(each.attempts for each in gateway.records(30)) <= 37


@pytest.mark.parametrize("retries", [0, 1])  # Without any, a reply is not held back.
@pytest.mark.parametrize(
    ("steps", "status_after"),
    [
        ([whole_reply(503, BUSY)], 200),
        ([whole_reply(503, BACKLOG)], 200),
        ([whole_reply(429, {})], 200),
        ([SSE_HEAD, chunk(event(BUSY) + DONE), END], 200),
        ([whole_reply(503, {"error": "no healthy upstream"})], 503),
        ([whole_reply(500, {})], 503),
    ],
)
def test_a_breaker_opens_for_a_broken_replica_but_not_for_a_full_one(gateway_to, serve, steps, status_after, retries):
    server = serve(lambda _: steps)
    gateway = gateway_to(server, policies={"breaker_failures": 3, "retries": retries, "retry_backoff_s": 0})
    for _ in range(5):
        gateway.post()
    server.script = steady(0)
    assert states(gateway) == ({} if status_after == 200 else {server.url: "failing"})
    assert gateway.post().status_code == status_after


def test_a_full_replica_does_not_draw_the_requests_of_one_with_room(gateway_to, serve):
    gateway = gateway_to(serve(lambda _: [whole_reply(503, BUSY)]), serve(steady(0)), policies=IN_TURN)
    assert {gateway.post().status_code for _ in range(30)} == {200}


def test_what_a_full_replica_refuses_spills_to_the_fallback(gateway_to, serve):
    fallback = UpstreamSettings(url=serve(steady(0)).url, fallback=True)
    gateway = gateway_to(serve(lambda _: [whole_reply(503, BUSY)]), fallback, policies={"spill": True, "retries": 1})
    assert gateway.post().headers["x-tailtuner-degraded"] == "fallback"


def states(gateway):
    return gateway.call(lambda: gateway.proxy.states(time.monotonic()))


def probe_until(gateway, expected):
    wait_for(lambda: gateway.call(lambda: gateway.proxy.probe(time.monotonic() + 9)) or states(gateway) == expected)


def test_without_any_traffic_it_finds_which_replicas_serve(gateway_to, serve, monkeypatch):
    def answering(status):
        return lambda: [whole_reply(status, {})]

    monkeypatch.setattr("gateway.replicas._PROBE_TIMEOUT_S", 0.3)
    expected = {
        serve(routes={"/health": answering(200)}).url: "serving",
        serve().url: "serving",  # It has only /v1/models.
        serve(routes={"/health": answering(503)}).url: "down",
        serve(routes={"/v1/models": answering(502)}).url: "down",
        serve(routes={"/health": lambda: [99]}).url: "down",
        f"http://127.0.0.1:{free_port()}": "down",
    }
    locked = serve(routes={"/v1/models": answering(401)})
    gateway = gateway_to(locked, *(UpstreamSettings(url=url) for url in expected))
    assert states(gateway) == {}
    probe_until(gateway, expected)
    assert gateway.http.get("/healthz").status_code == 200


@pytest.mark.parametrize(
    ("health", "listed_at", "path"),
    [
        (200, "/models", "/chat/completions"),
        (404, "/models", "/chat/completions"),
        (404, "/v1/models", CHAT),
        (200, "/nowhere", CHAT),
    ],
)
def test_requests_go_to_where_a_replica_has_its_api(gateway_to, serve, health, listed_at, path):
    server = serve(routes={"/v2/health": lambda: [whole_reply(health, {})], f"/v2{listed_at}": {"data": []}})
    gateway = gateway_to(UpstreamSettings(url=f"{server.url}/v2"))
    probe_until(gateway, {f"{server.url}/v2": "serving"})
    assert (gateway.post().status_code, server.requests[0].target) == (200, f"/v2{path}")


def test_callers_who_leave_slow_streams_do_not_make_their_replica_failing(gateway_to, serve):
    gateway = gateway_to(server := serve(endless_or_steady), slo=("e2e:p99<=1ms",))
    with contextlib.ExitStack() as streams:
        for _ in range(3):
            streams.enter_context(gateway.stream(chat(ENDLESS)))
        time.sleep(0.01)
    assert ({each.status for each in gateway.records(3)}, states(gateway)) == ({"gave_up"}, {server.url: "serving"})


def test_it_is_unhealthy_for_as_long_as_every_replica_is_down(gateway_to, serve):
    gateway = gateway_to(server := serve())
    gateway.post()
    assert states(gateway) == {server.url: "serving"}
    for status, state in ((503, "down"), (200, "serving")):
        server.routes["/health"] = lambda status=status: [whole_reply(status, {})]
        probe_until(gateway, {server.url: state})
        assert gateway.http.get("/healthz").status_code == status


def test_a_replica_that_answers_probes_and_gives_no_token_is_failing(gateway_to, serve):
    gateway = gateway_to(server := serve(stalling), policies={"deadline_s": 0.02})
    probe_until(gateway, {server.url: "serving"})
    assert [gateway.post().status_code for _ in range(3)] == [504] * 3
    assert states(gateway) == {server.url: "failing"}


def test_a_deadline_ends_a_silent_stream_but_not_a_reply_that_comes_whole(gateway_to, serve):
    server = serve(lambda request: stalling(request) if request.body["stream"] else [0.3, whole_reply(200, {})])
    gateway = gateway_to(server, policies={"deadline_s": 0.1, "retries": 1, "retry_after_s": 0.2})
    assert (gateway.post().status_code, gateway.post(chat(stream=False)).status_code) == (504, 200)


def test_a_capped_reply_says_so_and_only_the_cap_changes(gateway_to, serve):
    server = serve(endless_or_steady)
    gateway = gateway_to(server, policies={"degrade_above": 1, "degrade_to_tokens": 4})
    with gateway.stream(chat(ENDLESS)) as first:
        replies = [first, gateway.post(chat(9, seed=2**70)), gateway.post(chat(2))]
    assert [each.headers.get("x-tailtuner-degraded") for each in replies] == [None, "max_tokens=4", None]
    assert [each.body for each in server.requests[1:]] == [chat(4, seed=2**70), chat(2)]


@pytest.mark.parametrize("policies", [{"degrade_above": 1}, {"limit": 1, "spill": True}])
def test_a_reply_from_the_fallback_says_so(gateway_to, serve, policies):
    small = serve()
    fallback = UpstreamSettings(url=small.url, fallback=True, model="small")
    gateway = gateway_to(serve(endless_or_steady), fallback, policies=policies)
    with gateway.stream(chat(ENDLESS)):
        assert gateway.post().headers["x-tailtuner-degraded"] == "fallback"
    assert small.requests[0].body == chat(model="small")


def test_bins_are_learnt_from_the_traffic_and_keep_short_replies_apart(gateway_to, serve):
    servers = [serve(steady(0)) for _ in range(3)]
    gateway = gateway_to(*servers, policies=IN_TURN | {"bins": 2})
    for _ in range(2):
        for server in servers:
            server.requests.clear()
        for tokens in (2, 2, 4, 4) * 6:
            gateway.post(chat(tokens))
        gateway.let_pass(0)
    assert [{each.body["max_tokens"] for each in server.requests} for server in servers] == [{2}, {4}, {4}]


def test_new_settings_drop_no_stream_and_count_those_in_flight(gateway_to, serve):
    old, new = serve(lambda request: endless_or_steady(request) if request.number else steady(0, 0.2)(request)), serve()
    gateway = gateway_to(old, policies={"limit": 9})
    with gateway.stream(chat(8)) as first, gateway.stream(chat(ENDLESS)):
        gateway.apply(settings_of(old, policies={"limit": 1}))
        assert gateway.post().status_code == 429
        gateway.apply(settings_of(UpstreamSettings(url=old.url, draining=True), new, policies={"limit": 1}))
        assert (gateway.post().status_code, len(new.requests)) == (200, 1)
        assert first.read().endswith(DONE)
        assert gateway.call(gateway.proxy.busy) == {old.url: 1, new.url: 0}


def test_a_request_that_waits_is_served_under_the_new_settings(gateway_to, serve):
    gateway = gateway_to(server := serve(endless_or_steady), policies={"limit": 1, "max_queue_s": False})
    with ThreadPoolExecutor() as pool, gateway.stream(chat(ENDLESS)):
        waiting = pool.submit(gateway.post)
        queued(gateway, 1)
        gateway.apply(settings_of(server))
        assert waiting.result().status_code == 200


@pytest.mark.parametrize("successor", [None, "main", "green"])
@pytest.mark.parametrize(
    ("policies", "steps"),
    [
        ({"limit": 1, "max_queue_s": False}, None),
        ({"retries": 1, "retry_backoff_s": 0.4}, [whole_reply(503, {})]),
    ],
    ids=["queued", "retried"],
)
def test_a_request_that_waits_never_reaches_a_draining_replica(gateway_to, serve, policies, steps, successor):
    old, new = serve(lambda request: steps or endless_or_steady(request)), serve()
    gateway = gateway_to(old, policies=policies)
    with ThreadPoolExecutor() as pool, contextlib.ExitStack() as stack:
        if not steps:
            stack.enter_context(gateway.stream(chat(ENDLESS)))
        waiting = pool.submit(gateway.post)
        queued(gateway, 0 if steps else 1)
        wait_for(lambda: old.requests)
        successors = [UpstreamSettings(url=new.url, set=successor)] if successor else []
        gateway.apply(settings_of(*successors, policies=policies))
    assert (len(old.requests), waiting.result().status_code) == (1, 200 if successor else 503)


def test_a_hedge_never_reaches_a_draining_replica(gateway_to, serve):
    old, new = [serve(stalling), serve(stalling)], serve()
    policies = {"hedge_after_s": 0.3, "hedge_budget": 1}
    gateway = gateway_to(*old, policies=policies)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(gateway.post, timeout=2)
        wait_for(lambda: any(each.requests for each in old))
        gateway.apply(settings_of(UpstreamSettings(url=new.url, set="green"), policies=policies))
    assert (sum(len(each.requests) for each in old), waiting.result().status_code) == (1, 200)


def test_sets_get_their_shares_and_with_none_left_it_says_so(gateway_to, serve):
    blue, green = (UpstreamSettings(url=serve(steady(0)).url, set=name) for name in ("blue", "green"))
    gateway = gateway_to(blue, green, shares={"blue": 4, "green": 1})
    for _ in range(200):
        gateway.post(chat(1))
    assert 12 < [each.set for each in gateway.records(200)].count("green") < 75
    gateway.apply(settings_of(UpstreamSettings(url=blue.url, draining=True)))
    assert (gateway.post().status_code, gateway.http.get("/healthz").status_code) == (503, 503)


def test_a_caller_that_leaves_counts_against_the_slo_only_if_it_was_kept_waiting(gateway_to, serve):
    for limit, status in (("1ms", "gave_up"), ("99s", "cancelled")):
        gateway = gateway_to(serve(lambda _: [0.01, *stalling(_)]), slo=(f"ttft:p99<={limit}",))
        with gateway.stream():
            pass
        assert (gateway.records(1)[0].status, gateway.records(1)[0].is_judged) == (status, status == "gave_up")


def test_a_buffered_reply_is_recorded_as_such_and_its_tpot_does_not_flatter_the_limit(gateway_to, serve):
    at_once = chunk(token() * 19 + token(finish="length") + DONE) + END
    gateway = gateway_to(serve(lambda _: [SSE_HEAD, 0.04, at_once]), slo=("tpot:p99<=1ms",))
    for _ in range(4):
        gateway.post()
    assert (gateway.records(4)[0].burst_tokens, gateway.call(gateway.proxy.limits)["main"] < 16) == (19, True)


def test_a_span_joins_the_callers_trace_and_is_the_parent_of_the_servers(gateway_to, serve):
    gateway = gateway_to(server := serve())
    gateway.proxy.spans = spans = Outbox("collector")
    trace, parent = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
    for flags in ("01", "00"):
        gateway.post(headers={"traceparent": f"00-{trace}-{parent}-{flags}", "tracestate": "a=b"})
    gateway.records(2)
    encoded = encode_spans(spans.take())
    (span,) = json.loads(encoded)["resourceSpans"][0]["scopeSpans"][0]["spans"]
    assert (span["traceId"], span["parentSpanId"]) == (trace, parent)
    passed = [(each.headers["traceparent"], each.headers["tracestate"]) for each in server.requests]
    assert passed == [(f"00-{trace}-{span['spanId']}-01", "a=b"), (f"00-{trace}-{parent}-00", "a=b")]
    (parsed,) = Parse(encoded, ExportTraceServiceRequest()).resource_spans[0].scope_spans[0].spans
    assert parsed.start_time_unix_nano < parsed.events[1].time_unix_nano <= parsed.end_time_unix_nano


def test_a_full_outbox_drops_the_oldest_and_counts_them():
    outbox = Outbox("console", most=3)
    for number in range(5):
        outbox.add(number)
    assert (outbox.take(), outbox.dropped) == ([2, 3, 4], 2)


@pytest.mark.parametrize(
    "body", [b"", b"[" * 99_999, b'{"messages":7}', b'{"model":"\xff","max_tokens":1e999}'], ids=len
)
def test_a_body_that_cannot_be_read_is_left_for_the_server_to_judge(gateway_to, serve, body):
    server = serve(routes={"/v1/completions": lambda: [whole_reply(400, {"error": "bad"})]})
    gateway = gateway_to(server, policies={"limit": 9, "queue": "shortest-first"})
    with contextlib.closing(gateway.http.post("/v1/completions", content=body)) as response:
        assert (response.status_code, response.json()) == (400, {"error": "bad"})
