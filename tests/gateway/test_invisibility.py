import json
import socket
import ssl
import threading
import time

import httpx
import msgspec
import pytest
import trustme

from gateway.settings import Caller, UpstreamSettings, digest_of
from tests.support.commands import wait_for
from tests.support.gateways import CHAT, chat
from tests.support.scripted_server import DONE, END, HANG_UP, SSE_HEAD, chunk, event, token, usage, whole_reply

ROLE = event({"choices": [{"delta": {"role": "assistant", "content": ""}}]})
BODY = json.dumps(chat()).encode()
CALLERS = (Caller(key_sha256=digest_of(b"sk-caller")),)


def request(headers=b"connection: close\r\n", version=b"1.1"):
    return b"POST %s HTTP/%s\r\n%scontent-length: %d\r\n\r\n%s" % (CHAT.encode(), version, headers, len(BODY), BODY)


@pytest.fixture
def listener():
    """An upstream whose socket the test holds."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(30)
        yield server, UpstreamSettings(url=f"http://127.0.0.1:{server.getsockname()[1]}")


def test_each_piece_passes_unchanged_before_the_next_is_sent_and_leaving_cancels(gateway_to, listener):
    server, upstream = listener
    gateway = gateway_to(upstream)
    with gateway.connect() as caller:
        caller.sendall(request(b"X-Mine: 1\r\nConnection: x-hop\r\nX-Hop: 2\r\ntraceparent: 00-ab\r\n"))
        replica, _ = server.accept()
        got = replica.recv(9999)
        assert got.endswith(b"\r\n\r\n" + BODY)
        assert (b"X-Mine: 1\r\ntraceparent: 00-ab" in got, b"Hop" in got) == (True, False)
        for piece in (SSE_HEAD, chunk(ROLE), chunk(b": \xff odd\r\n\r\n"), chunk(token()[:9]), chunk(token()[9:])):
            replica.sendall(piece)
            assert caller.recv(9999) == piece
    with replica:
        assert replica.recv(1) == b""
    assert gateway.records(1)[0].status == "cancelled"


@pytest.mark.parametrize("policies", [{}, {"retries": 1, "retry_backoff_s": 0}])
@pytest.mark.parametrize("status", [200, 400, 429, 500])
def test_a_whole_reply_passes_unchanged_whatever_its_status(gateway_to, serve, status, policies):
    reply = whole_reply(status, {"text": "é", "usage": {"prompt_tokens": 7, "completion_tokens": 9}})
    reply = reply.replace(b"\r\n", b"\r\nX-Theirs: a\r\nX-Theirs: b\r\n", 1)
    gateway = gateway_to(
        server := serve(lambda _: [reply[:30], 0.01, reply[30:-9], 0.01, reply[-9:]]), policies=policies
    )
    assert gateway.raw(request()).replace(b"connection: close\r\n", b"") == reply
    (record,) = gateway.records(1)
    assert len(server.requests) == record.attempts == 1 + (bool(policies) and status > 400)
    assert (record.status, record.output_tokens) == (("ok", 9) if status == 200 else (f"http_{status}", 0))


def test_a_stream_that_breaks_after_a_token_is_cut_and_never_retried(gateway_to, serve):
    server = serve(lambda _: [SSE_HEAD, chunk(token()), 0.02, HANG_UP])
    gateway = gateway_to(server, policies={"retries": 3})
    with pytest.raises(httpx.RemoteProtocolError):
        gateway.post()
    assert (gateway.records(1)[0].status, len(server.requests)) == ("truncated", 1)


def test_a_reply_that_ends_with_its_connection_is_whole(gateway_to, serve):
    head = b"HTTP/1.0 200 OK\r\ncontent-type: text/event-stream\r\n\r\n"
    gateway = gateway_to(serve(lambda _: [head, token(), 0.01, DONE, HANG_UP]))
    assert (gateway.post().content, gateway.records(1)[0].status) == (token() + DONE, "ok")


def test_the_record_times_the_first_token_and_not_the_head_and_holds_no_text(gateway_to, serve):
    steps = [SSE_HEAD, chunk(ROLE), 0.1, chunk(token("secret")), 0.1, chunk(token() + usage(2, 40) + DONE) + END]
    gateway = gateway_to(UpstreamSettings(url=serve(lambda _: steps).url, version="r7"))
    for system, user in (("secret A", "secret 1"), ("secret A", "secret 2"), ("secret B", "secret 1")):
        messages = [{"role": "system", "content": system}, {"role": "user", "content": user}]
        gateway.post(chat(messages=messages), headers={"x-tailtuner-cohort": "paid"})
    first, second, third = gateway.records(3)
    assert 0.1 <= first.ttft_s < first.e2e_s >= 0.2
    assert (first.context_tokens, first.cohort, first.model, first.version) == (42, "paid", "m", "r7")
    assert first.template == second.template != third.template
    assert b"secret" not in msgspec.json.encode(gateway.records(3))


def test_a_slow_reader_holds_the_server_back_and_is_dropped_in_the_end(gateway_to, listener):
    server, upstream = listener
    gateway, piece, sent = gateway_to(upstream), chunk(token("x" * 60_000)), 0
    with gateway.connect() as caller:
        caller.sendall(request())
        with server.accept()[0] as replica:
            replica.recv(9999)  # A reply that came before its request would end the connection.
            replica.sendall(SSE_HEAD)
            replica.settimeout(1)
            with pytest.raises(TimeoutError):  # noqa: PT012
                while sent < 2**28:
                    replica.sendall(piece)
                    sent += len(piece)
            (client,) = gateway.proxy.clients
            assert gateway.call(client._transport.get_write_buffer_size) < 2**20
            gateway.let_pass(61)
            assert gateway.records(1)[0].status == "cancelled"


def test_a_reader_that_catches_up_gets_everything(gateway_to, serve):
    body = token("x" * 60_000) * 300 + DONE
    gateway = gateway_to(serve(lambda _: [SSE_HEAD, chunk(body), END]))
    with gateway.stream() as response:
        wait_for(lambda: any(client.paused_since_s for client in list(gateway.proxy.clients)))
        assert response.read() == body
    assert gateway.post().content == body


@pytest.mark.parametrize(
    ("start", "status"),
    [
        (b"POST /sleep HTTP/1.1\r\n", 404),
        (b"POST /v1/load_lora_adapter HTTP/1.1\r\n", 404),
        (b"GET /v1/models/../../server_info HTTP/1.1\r\n", 404),
        (b"GET /v1/models/%2e%2e/x HTTP/1.1\r\n", 404),
        (b"GET http://localhost/v1/models HTTP/1.1\r\n", 404),
        (b"DELETE /v1/models/m HTTP/1.1\r\n", 405),
        (b"POST /v1/completions HTTP/1.1\r\ncontent-length: 2000\r\n", 413),
        (b"POST /v1/completions HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n800\r\n" + b"x" * 2048, 413),
        (b"POST /v1/completions HTTP/1.1\r\ncontent-length: 2\r\ntransfer-encoding: chunked\r\n", 400),
        (b"POST /v1/completions HTTP/1.1\r\n" + b"a: b\r\n" * 200, 431),
        (b"POST /v1/completions HTTP/1.1\r\na: " + b"b" * 2**21, 431),
        (b"\x16\x03\x01 not HTTP\r\n", 400),
    ],
    ids=lambda value: str(value)[:50],
)
def test_what_is_outside_the_routes_or_the_limits_is_refused_and_reaches_no_server(gateway_to, listener, start, status):
    server, upstream = listener
    head, _, body = gateway_to(upstream, max_body_bytes=1024).raw(start + b"\r\n").partition(b"\r\n\r\n")
    assert (int(head.split()[1]), bool(json.loads(body)["error"]["message"])) == (status, True)
    server.settimeout(0)
    with pytest.raises(BlockingIOError):
        server.accept()


def test_a_head_that_never_ends_and_a_silent_server_time_out(gateway_to, serve):
    gateway = gateway_to(server := serve(lambda _: [99]), timeout_s=20)
    with gateway.connect() as dawdler, gateway.connect() as waiter:
        dawdler.sendall(b"POST /v1/completions HTTP/1.1\r\n")
        waiter.sendall(request())
        wait_for(lambda: server.requests)
        gateway.let_pass(31)
        assert (dawdler.recv(12), waiter.recv(12)) == (b"HTTP/1.1 408", b"HTTP/1.1 504")


@pytest.mark.parametrize(
    ("data", "replies"),
    [
        (request(b"") * 2 + request(), 3),
        (request(b"", b"1.0"), 1),
        (request(b"connection: upgrade, close\r\nupgrade: h2c\r\n"), 1),
        (request(b"connection: close\r\nexpect: 100-continue\r\n"), 1),
        (request().partition(b"content-length")[0] + b"transfer-encoding: chunked\r\n\r\n" + chunk(BODY) + END, 1),
    ],
    ids=["pipelined", "HTTP/1.0", "offer of HTTP/2", "100-continue", "chunked"],
)
def test_the_ways_in_which_clients_speak_http(gateway_to, serve, data, replies):
    answer = gateway_to(server := serve()).raw(data)
    assert (answer.count(DONE), [each.body for each in server.requests]) == (replies, [chat()] * replies)
    assert (b"chunked" in answer) == (b"HTTP/1.0" not in data)


def test_a_connection_is_kept_and_one_that_closes_under_a_request_is_replaced(gateway_to, listener):
    server, upstream = listener

    def answer_two_on_each():
        for _ in range(2):
            with server.accept()[0] as replica:
                for _ in range(2):
                    replica.recv(9999)
                    replica.sendall(whole_reply(200, {}))
                replica.recv(1)

    gateway = gateway_to(upstream)
    threading.Thread(target=answer_two_on_each, daemon=True).start()
    assert [gateway.post().status_code for _ in range(4)] == [200] * 4


def test_a_stored_key_is_lent_only_to_a_known_caller_whose_own_key_goes_no_further(gateway_to, serve):
    server = serve()
    gateway = gateway_to(UpstreamSettings(url=server.url, api_key="sk-stored"), callers=CALLERS)
    for headers in ({}, {"authorization": "Bearer sk-stored"}, {"authorization": "Basic sk-caller"}):
        assert gateway.post(headers=headers).status_code == 401
        assert gateway.http.get("/v1/models", headers=headers).status_code == 401
    assert gateway.post(headers={"authorization": "Bearer sk-caller"}).status_code == 200
    assert [each.headers["authorization"] for each in server.requests] == ["Bearer sk-stored"]
    assert "sk-" not in gateway.http.get("/metrics").text


def test_without_callers_keys_each_callers_own_is_passed_on(gateway_to, serve):
    gateway = gateway_to(server := serve())
    gateway.post(headers={"authorization": "Bearer sk-own"})
    assert server.requests[0].headers["authorization"] == "Bearer sk-own"
    assert gateway.http.get("/v1/models").json() == {"data": [{"id": "scripted"}]}


def test_a_tls_upstream_is_verified(gateway_to, serve):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    server = serve(tls=context)
    trusting = gateway_to(UpstreamSettings(url=server.url, ca_pem=authority.cert_pem.bytes().decode()))
    assert (trusting.post().content.endswith(DONE), gateway_to(server).post().status_code) == (True, 502)


def test_a_name_that_comes_to_mean_a_forbidden_address_is_not_called(gateway_to, serve, monkeypatch):
    server = serve()
    gateway = gateway_to(server)
    monkeypatch.setattr("benchmarks.addresses.is_forbidden", lambda text: text == "127.0.0.1")
    assert (gateway.post().status_code, server.requests) == (502, [])


def test_a_stream_of_the_responses_api_is_timed_too(gateway_to, serve):
    delta = chunk(b'event: response.output_text.delta\ndata: {"delta":"a"}\n\n')
    done = chunk(b'event: response.completed\ndata: {"response":{"usage":{"input_tokens":5,"output_tokens":2}}}\n\n')
    steps = [SSE_HEAD, chunk(b"event: response.created\ndata: {}\n\n"), 0.05, delta, delta, done, END]
    gateway, began_s = gateway_to(serve(routes={"/v1/responses": lambda: steps})), time.time()
    gateway.post({"input": "hi", "stream": True}, "/v1/responses")
    (record,) = gateway.records(1)
    assert (record.status, record.prompt_tokens, record.output_tokens, record.ttft_s >= 0.05) == ("ok", 5, 2, True)
    assert began_s <= record.start_s <= time.time()
