import contextlib
import itertools
import json
import math
import re
import time
from array import array

import httpx
import pytest

from benchmarks.errors import BadInput
from gateway.cache_settings import CacheSettings
from gateway.cache_store import Entry, Query, Store, query_of
from gateway.clients import Incoming
from gateway.records import as_records
from gateway.settings import Caller, UpstreamSettings, digest_of
from gateway.settings_file import read_settings_file
from tests.support.commands import wait_for
from tests.support.embedders import MODEL, Embedder, real_embedder
from tests.support.gateways import CHAT, chat, settings_of
from tests.support.real_vllm import vllm_program
from tests.support.scripted_server import DONE, END, HANG_UP, SSE_HEAD, chunk, event, steady, token, whole_reply

EXACT = CacheSettings(match="exact")
ANGLES = {"hi": 0, "hello": math.acos(0.99), "bye": -math.acos(0.9)}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}


def semantic(url, **more):
    usual = {"embeddings_model": "e", "embeddings_timeout_s": 5, "least_similarity": 0.95}
    return CacheSettings(match="semantic", embeddings_url=url, **usual | more)


def asking(text, *earlier, **more):
    return chat(messages=[*earlier, {"role": "user", "content": text}], **more)


def result(gateway, body=None, **options):
    return gateway.post(body, **options).headers["x-tailtuner-cache"].partition("; age")[0]


def query(body, path=CHAT, **headers):
    lines = [(name.replace("_", "-").encode(), b"", value.encode()) for name, value in headers.items()]
    return query_of(Incoming(b"POST", path.encode(), lines, bytearray(json.dumps(body).encode())), semantic("e"))


@pytest.fixture
def embedder():
    server = Embedder(ANGLES)
    yield server
    server.close()


def test_it_is_off_unless_asked_for(serve, gateway_to):
    gateway = gateway_to(server := serve())
    assert not any("x-tailtuner-cache" in gateway.post().headers for _ in range(2))
    assert len(server.requests) == 2


def test_a_repeat_gets_the_same_stream_and_counts_in_no_figure_of_the_replicas(serve, gateway_to):
    gateway = gateway_to(server := serve(), cache=EXACT)
    first, second = gateway.post(), gateway.post()

    assert first.headers["x-tailtuner-cache"] == "miss"
    assert re.fullmatch(r"hit; age=\d+", second.headers["x-tailtuner-cache"])
    assert (second.content, second.headers["content-type"]) == (first.content, "text/event-stream")
    assert len(server.requests) == gateway.proxy.sets["main"].dispatcher.tally.requests == 1
    records = gateway.records(2)
    assert [(each.cache, each.attempts, each.status) for each in records] == [("miss", 1, "ok"), ("hit", 0, "ok")]
    assert len(as_records(records, start_s=0)) == 1
    metrics = gateway.http.get("/metrics").text
    assert 'cache_total{result="hit"} 1.0' in metrics
    assert 'e2e_seconds_count{set="main"} 1.0' in metrics


def test_a_reply_that_is_not_streamed_is_kept_too(serve, gateway_to):
    reply = whole_reply(200, {"choices": [{"message": {"content": "a", "tool_calls": []}, "finish_reason": "stop"}]})
    typed = reply.replace(b"\r\n", b"\r\nContent-Type: application/json\r\nX-Request-Id: 1\r\n", 1)
    gateway = gateway_to(serve(lambda _: [typed]), cache=EXACT)
    first, second = gateway.post(chat(stream=False)), gateway.post(chat(stream=False))
    assert (second.json(), second.headers["x-tailtuner-cache"][:3]) == (first.json(), "hit")
    assert "x-request-id" not in second.headers


@pytest.mark.parametrize(
    "other",
    [
        query(chat(), authorization="Bearer other"),
        query(chat(), x_api_key="other"),
        query(chat(), x_tailtuner_cohort="other"),
        query(chat(), CHAT + "?api-version=2"),
        query(chat(), "/v1/messages"),
        query(asking("hi", {"role": "system", "content": "Be rude."})),
        query(asking("hi", {"role": "developer", "content": "Be rude."})),
        query(asking("hi 2")),
        *(query(chat(**{key: "x"})) for key in ("model", "user", "cache_salt", "system", "instructions", "seed")),
        query(chat(stream=False)),
        query(chat(max_tokens=4)),
    ],
    ids=itertools.count(),
)
def test_nothing_but_the_last_users_words_may_differ(other):
    assert other.key != query(chat()).key
    assert other.scope != query(chat()).scope == query(asking("hello"), traceparent="1", x_request_id="2").scope


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, chat(tools=[{"type": "custom"}])),
        (CHAT, asking("hi", {"role": "assistant", "tool_calls": [CALL]})),
        (CHAT, asking("hi", {"role": "tool", "content": "4"})),
        ("/v1/messages", asking([{"type": "tool_result", "content": "4"}])),
        ("/v1/responses", {"input": "hi"}),
        ("/v1/responses", {"input": "hi", "store": False, "previous_response_id": "r"}),
        ("/v1/responses", {"input": [{"type": "function_call_output", "output": "4"}], "store": False}),
        ("/v1/embeddings", {"input": "hi"}),
        (CHAT, ["no object"]),
    ],
)
def test_tools_and_state_are_skipped(path, body):
    assert query(body, path) is None


def test_only_a_short_last_message_of_text_alone_is_matched_by_meaning():
    part = {"type": "text", "text": 'say "role": "tool"'}
    assert query(asking([part])).text == part["text"]
    assert query({"input": "hi", "store": False}, "/v1/responses").text == "hi"
    assert not query(asking([part, {"type": "image_url"}])).text
    assert not query(asking("é" * 126)).text
    assert not query({"prompt": "hi"}, "/v1/completions").text
    assert not query(chat(messages=[{"role": "assistant", "content": "hi"}])).text


@pytest.mark.parametrize(
    "steps",
    [
        [whole_reply(500, {"finish_reason": "stop"})],
        [SSE_HEAD, chunk(token() + token(finish="abort") + DONE) + END],
        [SSE_HEAD, chunk(token() + token(finish="length") + DONE) + END],
        [SSE_HEAD, chunk(token() + event({"error": {"message": "no"}}) + DONE) + END],
        [SSE_HEAD, chunk(event({"choices": [{"delta": {"tool_calls": [CALL]}}]}) + token(finish="stop") + DONE) + END],
        [SSE_HEAD.replace(b"OK", b"OK\r\ncache-control: no-store"), chunk(token(finish="stop") + DONE) + END],
        [SSE_HEAD, chunk(token()), HANG_UP],
    ],
    ids=["failed", "aborted", "out of context", "error", "tool call", "no-store", "cut"],
)
def test_an_unfit_reply_is_not_kept(serve, gateway_to, steps):
    gateway = gateway_to(serve(lambda _: steps), cache=EXACT)
    with contextlib.suppress(httpx.RemoteProtocolError):
        gateway.post(chat(max_tokens=None))
    assert gateway.records(1)[0].cache == "miss"
    assert gateway.proxy.cache.store.held_bytes == 0


def test_a_reply_that_was_capped_is_not_kept(serve, gateway_to):
    slow = serve(lambda request: [SSE_HEAD, 60] if request.number == 0 else steady()(request))
    gateway = gateway_to(slow, cache=EXACT, policies={"degrade_above": 1, "degrade_to_tokens": 2})
    with gateway.stream(asking("first")):
        assert gateway.post().headers["x-tailtuner-degraded"] == "max_tokens=2"
        assert result(gateway) == "miss"


def test_callers_with_keys_of_the_gateways_own_are_kept_apart(serve, gateway_to):
    gateway = gateway_to(serve(), cache=EXACT, callers=tuple(Caller(key_sha256=digest_of(key)) for key in (b"a", b"b")))
    assert [result(gateway, headers={"authorization": f"Bearer {key}"}) for key in "aba"] == ["miss", "miss", "hit"]


def test_a_new_version_starts_empty(serve, gateway_to):
    gateway = gateway_to(server := serve(), cache=EXACT)
    gateway.post()
    gateway.apply(settings_of(server, cache=EXACT, timeout_s=5))
    assert result(gateway) == "hit"
    gateway.apply(settings_of(UpstreamSettings(url=server.url, version="2"), cache=EXACT))
    assert result(gateway) == "miss"


def test_a_replica_that_was_away_may_have_another_model(serve, gateway_to):
    health = [200]
    gateway = gateway_to(server := serve(routes={"/health": lambda: [whole_reply(health[0], {})]}), cache=EXACT)
    assert [result(gateway), result(gateway)] == ["miss", "hit"]
    for health[0], state in [(503, "down"), (200, "serving")]:
        later_s, wanted = time.monotonic() + 99, {server.url: state}
        wait_for(lambda: gateway.call(lambda: gateway.proxy.probe(later_s) or gateway.proxy.states(0)) == wanted)  # noqa: B023
    assert [result(gateway), result(gateway)] == ["miss", "hit"]
    gateway.apply(settings_of(cache=EXACT))  # As the console drains it for a restart.
    gateway.let_pass(9)
    gateway.apply(settings_of(server, cache=EXACT))
    assert result(gateway) == "miss"


def test_the_winner_of_a_hedge_is_kept_and_a_reply_of_the_fallback_is_not(serve, gateway_to):
    stuck = serve(lambda _: [SSE_HEAD, chunk(event({"choices": [{"delta": {"role": "loser"}}]})), 60])
    policies = {"router": "round-robin", "hedge_after_s": 0.02, "hedge_budget": 1}
    gateway = gateway_to(stuck, serve(), cache=EXACT, policies=policies)
    first, second = gateway.post(), gateway.post()
    assert (second.content, b"loser" in first.content) == (first.content, False)
    assert [each.attempts for each in gateway.records(2)] == [2, 0]

    full, fallback = serve(lambda _: [whole_reply(429, {})]), UpstreamSettings(url=serve().url, fallback=True)
    gateway = gateway_to(full, fallback, cache=EXACT, policies={"spill": True, "retries": 1})
    assert [result(gateway), result(gateway)] == ["miss", "miss"]
    assert [each.degraded for each in gateway.records(2)] == ["fallback"] * 2


def test_while_traffic_is_split_a_prompt_hits_only_once_both_sets_have_answered_it(serve, gateway_to, monkeypatch):
    sets = [UpstreamSettings(url=serve().url, set=name) for name in ("old", "new")]
    gateway, draws = gateway_to(*sets, shares={"old": 50, "new": 50}, cache=EXACT), iter([0, 0, 1, 0, 1])
    monkeypatch.setattr("gateway.proxy.choices", lambda among, _: [among[next(draws)]])
    assert [result(gateway) for _ in range(5)] == ["miss", "miss", "miss", "hit", "hit"]


def test_no_store_passes_it_by_and_no_cache_renews_the_reply(serve, gateway_to):
    server = serve(lambda request: [SSE_HEAD, chunk(token(f"reply {request.number}", "stop") + DONE) + END])
    gateway = gateway_to(server, cache=EXACT)
    controls = ["no-store", "max-age=9", "No-Store", "no-cache"]
    assert [result(gateway, headers={"cache-control": each}) for each in controls] == ["skip", "miss", "skip", "miss"]
    assert "reply 3" in gateway.post().text


def test_the_oldest_replies_go_for_size_and_for_age():
    store = Store(CacheSettings(cache_bytes=25_000, cache_age_s=10))
    queries = [Query(bytes([n]), b"", "", array("f", [n == k for k in range(4)]).tobytes()) for n in range(4)]
    for number, each in enumerate(queries):
        store.add("v", Entry(each, number, 10**6 if number == 3 else 10_000, number))

    def found(now_s):
        matches = (store.find("v", each._replace(key=b"other"), now_s) for each in queries)
        return [each and each[0].reply for each in matches]

    assert found(3) == [None, 1, 2, None]
    assert found(11) == [None, None, 2, None]
    assert (found(12), store.held_bytes) == ([None] * 4, 0)


def test_a_similar_message_hits_and_says_how_similar(serve, gateway_to, embedder):
    gateway = gateway_to(serve(), cache=semantic(embedder.url + "/v1/embeddings", embeddings_key="secret"))
    assert [result(gateway, asking(text)) for text in ("hi", "hi", "bye")] == ["miss", "hit", "miss"]
    assert gateway.post(asking("hello")).headers["x-tailtuner-cache"].endswith("; similarity=0.9900")
    assert [asked for _, _, asked in embedder.asked] == [
        {"model": "e", "input": text} for text in ("hi", "bye", "hello")
    ]
    assert (embedder.asked[0][0], embedder.asked[0][1]["authorization"]) == ("/v1/embeddings", "Bearer secret")


@pytest.mark.parametrize(
    "steps",
    [[60], [HANG_UP], [whole_reply(401, {})]]
    + [[whole_reply(200, {"data": [{"embedding": [each, 0]}]})] for each in (0, None)],
    ids=["slow", "hangs up", "refuses", "zeros", "not a number"],
)
def test_an_embeddings_server_that_fails_leaves_exact_matching(serve, gateway_to, embedder, steps, monkeypatch):
    monkeypatch.setattr("gateway.replicas._PROBE_TIMEOUT_S", 0.1)
    embedder.steps, cache = steps, semantic(embedder.url, embeddings_timeout_s=0.05)
    gateway = gateway_to(serve(), cache=cache, policies={"limit": 1, "max_queue_s": 0.001})
    assert [result(gateway), result(gateway)] == ["miss; embeddings=failed", "hit"]
    record = gateway.records(2)[0]
    assert record.status == "ok"
    assert steps != [60] or record.ttft_s > record.queue_s > 0.04
    wait_for(lambda: not gateway.proxy.cache._tasks)


def test_a_caller_who_leaves_during_the_embedding_costs_no_request(serve, gateway_to, embedder):
    embedder.steps, body = [0.2, HANG_UP], json.dumps(chat()).encode()
    gateway = gateway_to(server := serve(), cache=semantic(embedder.url))
    with gateway.connect() as connection:
        connection.sendall(b"POST %s HTTP/1.1\r\ncontent-length: %d\r\n\r\n%s" % (CHAT.encode(), len(body), body))
        wait_for(lambda: embedder.asked)
    wait_for(lambda: not gateway.proxy.cache._tasks)
    assert (gateway.records(1)[0].status, server.requests) == ("cancelled", [])


def test_a_settings_file_has_a_table_for_it(tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", "secret")
    (path := tmp_path / "g.toml").write_text('format = 1\n[cache]\nmatch = "semantic"\nembeddings_key = "${KEY}"')
    settings = read_settings_file(path)
    assert settings.cache.embeddings_key == "secret"
    with pytest.raises(BadInput, match="Give its URL and its model"):
        settings.checked()


@pytest.mark.slow
@pytest.mark.skipif(not vllm_program(), reason="TAILTUNER_TEST_VLLM names no vLLM")
def test_a_real_model_matches_a_rewording_and_nothing_that_it_cannot_tell_apart(serve, gateway_to):
    long = "Please read the following notes with care. " * 40
    parcel = "The shoes that I ordered last week came in the wrong size. I {} opened the box. Can I still return them?"
    pairs = {
        ("How do I reset my password?", "How can I reset my password?"): "hit",
        ("What is the capital of France?", "What is the capital of Spain?"): "miss",
        ("Where is my order 48213907?", "Where is my order 48213970?"): "miss",
        ("Find flights from London to Paris.", "Find flights from Paris to London."): "miss",
        (parcel.format("have"), parcel.format("have not")): "miss",
        ("What does 🙂 mean?", "What does 💀 mean?"): "miss",
        (long + "Answer in French.", long + "Who wrote them?"): "miss",
    }
    with real_embedder() as url:
        cache = CacheSettings(match="semantic", embeddings_url=url, embeddings_model=MODEL, embeddings_timeout_s=5)
        gateway = gateway_to(serve(), cache=cache)
        seen = {pair: [result(gateway, asking(text)) for text in pair] for pair in pairs}
    assert seen == {pair: ["miss", second] for pair, second in pairs.items()}
