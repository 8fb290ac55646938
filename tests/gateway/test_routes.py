import json
import threading
import time
from socket import create_connection

import msgspec
import pytest
from prometheus_client.parser import text_string_to_metric_families
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect
from websockets.sync.server import serve as websocket_server

from benchmarks.errors import BadInput
from gateway.messages import EventReply, fault_in, read_body
from gateway.nginx import nginx_configuration
from gateway.records import Record, as_records
from gateway.settings import Caller, UpstreamSettings, digest_of
from tests.support.commands import wait_for
from tests.support.gateways import CHAT, chat, settings_of
from tests.support.scripted_server import DONE, END, SSE_HEAD, chunk, event, token, whole_reply

MESSAGES = "/v1/messages"
PREFIX = {"router": "prefix", "hedge": False}


def typed(kind, **fields):
    return b"event: %s\n%s" % (kind.encode(), event({"type": kind, **fields}))


CACHED = {"input_tokens": 4, "cache_read_input_tokens": 32, "cache_creation_input_tokens": 4, "output_tokens": 2}
DETAILED = {"input_tokens": 40, "input_tokens_details": {"cached_tokens": 32}, "output_tokens": 2}
STREAMS = {  # What comes before the first token, a token, and the ending.
    "anthropic": (
        typed("message_start", message={"usage": {"input_tokens": 40, "output_tokens": 0}})
        + typed("content_block_start", content_block={"type": "text"})
        + typed("ping"),
        typed("content_block_delta", delta={"type": "text_delta", "text": '"output_tokens": 9'}),
        typed("content_block_delta", delta={"type": "signature_delta"})
        + typed("message_delta", delta={"stop_reason": "end_turn"}, usage=CACHED)
        + typed("message_stop"),
    ),
    "responses": (
        typed("response.created", response={"status": "in_progress", "usage": None}),
        typed("response.output_text.delta", delta="a"),
        typed("response.completed", response={"status": "incomplete", "usage": DETAILED}),
    ),
    "cohere": (
        event({"type": "message-start"}),
        event({"type": "content-delta", "delta": {"message": {}}}),
        event({"type": "message-end", "delta": {"usage": {"tokens": DETAILED}}}) + DONE,
    ),
    "token ids": (
        b"",
        event({"choices": [{"index": 0, "token_ids": [7]}]}),
        event({"choices": [], "usage": {"prompt_tokens": 40, "completion_tokens": 2, "cached_tokens": 32}}) + DONE,
    ),
}


def read(*pieces):
    reply = EventReply()
    for at, piece in enumerate(pieces):
        reply.feed(piece[:9], at)
        reply.feed(piece[9:], at)
    return reply, fault_in(reply, is_whole=True)


@pytest.mark.parametrize("api", STREAMS)
def test_every_kind_of_stream_gives_its_first_token_gaps_usage_and_fate(api):
    opening, output, ending = STREAMS[api]
    reply, fault = read(opening, output, b"", b"", output, ending)
    assert (fault, reply.first_at, reply.gaps.longest_s, sum(reply.gaps.counts.values())) == ("", 1, 3, 1)
    assert (reply.prompt_tokens, reply.cached_tokens, reply.usage_tokens) == (40, 32, 2)
    assert read(opening, output)[1] == "truncated"
    for error in (typed("error"), event({"error": {}}).replace(b"{}", b'"x"'), typed("response.failed")):
        assert read(opening, output, error, ending)[1] == "stream_error"


def test_the_name_of_a_tool_is_a_first_token():
    assert read(b"", typed("content_block_start", content_block={"type": "tool_use"}))[0].first_at == 1


def test_anthropics_clients_give_their_key_and_get_errors_in_their_own_way(gateway_to, serve):
    server = serve(routes={MESSAGES: {"usage": CACHED}})
    upstream = UpstreamSettings(url=server.url, api_key="sk-stored")
    callers = (Caller(key_sha256=digest_of(b"sk-caller")),)
    gateway, key = gateway_to(upstream, callers=callers, policies={"rate_limit_rps": 0.01}), {"x-api-key": "sk-caller"}
    stranger, first, second = (gateway.post(path=MESSAGES, headers=each) for each in ({"x-api-key": "x"}, key, key))
    assert [
        (each.json().get("type"), each.json().get("error", {}).get("type")) for each in (stranger, first, second)
    ] == [
        ("error", "authentication_error"),
        (None, None),
        ("error", "rate_limit_error"),
    ]
    assert (gateway.records(2)[0].prompt_tokens, gateway.records(2)[0].cached_tokens) == (40, 32)
    gateway.apply(settings_of(upstream, callers=callers))
    gateway.post(headers=key)
    assert "sk-caller" not in repr((server.requests[0].headers, gateway.records(3)))


def test_inference_routes_pass_and_those_that_change_a_server_do_not(gateway_to, serve):
    passing = "/tokenize /v1/messages/count_tokens /pooling /classify /v2/rerank /invocations /v1/audio/transcriptions"
    passing += " /cohere/v2/chat/render"
    barred = "/collective_rpc /reset_prefix_cache /start_profile /abort_requests /tailtuner/knobs /v1/responses/../x"
    server = serve(routes={path: {} for path in f"{passing} {barred}".split()})
    gateway = gateway_to(server)
    for path in f"{passing} {barred}".split():
        gateway.http.post(path, files={"file": b"\xff\x00"})
    assert (server.targets, len(gateway.records(5))) == (passing.split(), 5)


def test_a_route_that_vllm_leaves_unguarded_is_no_way_round_its_key(gateway_to, serve):
    routes = {"/health": {}, "/v1/models": lambda: [whole_reply(401, {})], "/invocations": {}}
    gateway = gateway_to(serve(routes=routes))
    gateway.call(lambda: gateway.proxy.probe(time.monotonic()))
    wait_for(lambda: gateway.proxy.states(time.monotonic()))
    assert (gateway.post(path="/invocations").status_code, gateway.post().status_code) == (403, 200)


def test_what_generates_nothing_is_judged_only_where_nothing_is_generated(gateway_to, serve):
    routes = {"/v1/embeddings": {}, "/score": lambda: [whole_reply(501, {})]}
    gateway = gateway_to(serve(routes=routes), policies={"breaker_failures": 1})
    for path in ("/v1/embeddings", "/score", CHAT, "/v1/embeddings"):
        gateway.post(path=path)
    assert [each.is_judged for each in gateway.records(4)] == [True, False, True, False]


def test_a_stored_response_is_found_on_its_replica_and_then_remembered(gateway_to, serve):
    paths = ("/v1/responses", "/v1/responses/resp_1", "/v1/responses/resp_1/cancel")
    others, home = [serve(), serve()], serve(routes={path: {"id": "resp_1"} for path in paths})
    gateway = gateway_to(*others, home)
    assert gateway.post({"previous_response_id": "resp_1"}, paths[0]).json() == {"id": "resp_1"}
    assert (gateway.http.get(paths[1]).status_code, gateway.http.post(paths[2]).status_code) == (200, 200)
    assert [len(each.targets) for each in (*others, home)] == [1, 1, 3]
    assert (gateway.http.get("/v1/responses/resp_2").status_code, len(gateway.records(1))) == (404, 1)


def test_a_stall_is_in_the_record_and_the_metrics(gateway_to, serve):
    steps = [SSE_HEAD, chunk(token()), 0.02, chunk(token()), 0.15, chunk(token() + DONE) + END]
    gateway = gateway_to(serve(lambda _: steps))
    gateway.post()
    record = msgspec.json.decode(msgspec.json.encode(gateway.records(1)[0]), type=Record)
    assert 0.1 < record.max_itl_s < record.stall_ended_s <= record.e2e_s
    assert as_records([record], start_s=0).gaps()[1].sum() == 2
    families = text_string_to_metric_families(gateway.http.get("/metrics").text)
    values = {
        each.name.removeprefix("tailtuner_gateway_"): each.value for family in families for each in family.samples
    }
    assert (values["itl_seconds_count"], values["max_itl_seconds_sum"]) == (2, record.max_itl_s)


def test_a_stream_that_has_frozen_is_overdue_and_its_caller_gives_up(gateway_to, serve):
    gateway = gateway_to(serve(lambda _: [SSE_HEAD, chunk(token()), 99]), slo=("max_itl:p99<=50ms",))
    with gateway.stream():
        wait_for(lambda: gateway.call(lambda: gateway.proxy.overdue(time.monotonic())))
    (record,) = gateway.records(1)
    assert (record.status, record.max_itl_s > 0.05) == ("gave_up", True)


def test_a_record_of_an_earlier_release_has_gaps_that_were_not_measured():
    old = {"start_s": 0, "ttft_s": 0.1, "e2e_s": 1, "prompt_tokens": 9, "output_tokens": 9}
    records = as_records([msgspec.convert(old, Record)], start_s=0)
    assert (records.unmeasured("itl").all(), records.unmeasured("max_itl").all()) == (True, True)
    with pytest.raises(msgspec.ValidationError):
        msgspec.convert(old | {"itl_histogram": b"abc"}, Record)


def conversation(name, turns, **more):
    said = [
        {"role": role, "content": f"{name} {turn} " * 400} for turn in range(turns) for role in ("user", "assistant")
    ]
    return chat(messages=[{"role": "system", "content": "Be kind. " * 300}, *said[:-1]], **more)


def keys_of(body):
    return [key for key, _ in read_body(b"/", json.dumps(body).encode(), with_prefix=True).prefix]


def test_a_turn_has_the_keys_of_the_one_before_unless_its_model_or_salt_differs():
    first = keys_of(conversation("a", 1))
    assert keys_of(conversation("a", 2))[: len(first)] == first
    assert not set(first) & {
        *keys_of(conversation("a", 2, model="lora")),
        *keys_of(conversation("a", 2, cache_salt="s")),
    }
    for name in ("prompt", "input"):
        assert keys_of({name: "doc " * 999 + "why?"})[:3] == keys_of({name: "doc " * 999 + "how so?"})[:3]
    billed = [keys_of({"system": [{"text": f"x-anthropic-billing-header: {each}"}]}) for each in (1, 2)]
    assert billed[0] == billed[1]


@pytest.mark.parametrize("sets", [["main"] * 4, ["old", "old", "new", "new"]])
def test_sessions_stay_on_their_replicas_through_a_change_of_settings_and_use_them_all(gateway_to, serve, sets):
    upstreams = [UpstreamSettings(url=serve().url, set=name) for name in sets]
    shares = dict.fromkeys(sets, 50)
    gateway = gateway_to(*upstreams, policies=PREFIX, shares=shares)
    for turn in (1, 2, 3):
        for name in range(20):
            gateway.post(conversation(name, turn, max_tokens=1))
        gateway.apply(settings_of(*upstreams, policies=PREFIX | {"limit": 9 + turn}, shares=shares))
    homes = [each.upstream for each in gateway.records(60)]
    assert (homes, len(set(homes))) == (homes[:20] * 3, 4)


def test_a_shift_keeps_a_conversation_with_one_set_under_any_router(gateway_to, serve):
    upstreams = [UpstreamSettings(url=serve().url, set=name) for name in ("old", "new")]
    gateway = gateway_to(*upstreams, shares={"old": 50, "new": 50})
    for turn in (2, 3):
        for name in range(12):
            gateway.post(conversation(name, turn, max_tokens=1))
    sets = [each.set for each in gateway.records(24)]
    assert (sets, len(set(sets))) == (sets[:12] * 2, 2)


def test_nginx_is_not_passed_off_as_routing_by_prefix():
    settings = settings_of(UpstreamSettings(url="http://127.0.0.1:1"), policies=PREFIX | {"limit": 8})
    with pytest.raises(BadInput, match="prefix"):
        nginx_configuration(settings, host="127.0.0.1", port=8080)


def test_a_websocket_is_relayed_under_the_replicas_key_until_either_end_closes(gateway_to):
    heard = []

    def echo(socket):
        for message in socket:
            socket.send(message)
            if message == "bye":
                break
        heard.append((socket.request.path, socket.request.headers["authorization"]))

    with websocket_server(echo, "127.0.0.1", 0, max_size=None) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        upstream = UpstreamSettings(url=f"http://127.0.0.1:{server.socket.getsockname()[1]}", api_key="theirs")
        gateway = gateway_to(upstream, callers=[Caller(key_sha256=digest_of(b"ours"))])
        url, key = f"{gateway.url.replace('http', 'ws')}/v1/realtime?model=m", {"authorization": "Bearer ours"}
        with pytest.raises(InvalidStatus, match="401"):
            connect(url, proxy=None)
        with connect(url, proxy=None, additional_headers=key, max_size=None, compression=None) as socket:
            for message in ("hello", bytes(8 * 2**20)):
                socket.send(message)
                assert socket.recv(30) == message
        with connect(url, proxy=None, additional_headers=key) as socket:
            socket.send("bye")
            assert list(socket) == ["bye"]
        wait_for(lambda: len(heard) == 2 and not any(gateway.proxy.busy().values()))
    assert set(heard) == {("/v1/realtime?model=m", "Bearer theirs")}


def test_a_refused_websocket_is_no_way_to_another_route(serve, gateway_to):
    server = serve(routes={"/v1/realtime": lambda: [0.3, whole_reply(404, {})]})
    with create_connection(("127.0.0.1", gateway_to(server).port), timeout=10) as socket:
        socket.sendall(b"GET /v1/realtime HTTP/1.1\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n")
        wait_for(lambda: "/v1/realtime" in server.targets)
        socket.sendall(b"POST /sleep HTTP/1.1\r\ncontent-length: 0\r\n\r\n")
        answers = socket.makefile("rb").read()
    assert (answers.count(b"HTTP/1.1"), b"refused the WebSocket" in answers) == (1, True)
    assert "/sleep" not in server.targets
