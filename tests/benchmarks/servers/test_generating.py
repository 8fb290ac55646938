import pytest

from benchmarks import http_client
from benchmarks.endpoint import Endpoint
from benchmarks.errors import CannotMeasure
from benchmarks.servers.discovery import discover, served_model, token_problem
from benchmarks.servers.preflight import plan_load
from benchmarks.workloads.spec import Load, Workload
from benchmarks.workloads.text import TokenScale
from tests.support.scripted_server import HANG_UP, steady, whole_reply

BUSY = [
    whole_reply(503, {"error": {"message": "The engine is currently busy and cannot accept new requests."}}),
    whole_reply(503, {"error": {"message": "The engine has reached its prefill token backlog limit."}}),
    whole_reply(429, {"error": "Slow down"}),
]


@pytest.fixture(autouse=True)
def _short_patience(monkeypatch):
    monkeypatch.setattr(http_client, "_BUSY_PATIENCE_S", 0.5)
    monkeypatch.setattr(http_client, "_FIRST_PAUSE_S", 0.01)


def problem_of(server):
    return token_problem(Endpoint(url=server.url), "m", "completions", timeout_s=10)


def in_turn(*replies):
    """A route that gives the last reply ever after."""
    waiting = list(replies)
    return lambda: [waiting.pop(0) if len(waiting) > 1 else waiting[0]]


@pytest.mark.parametrize(
    ("event", "works"),
    [
        (b'data: {"choices": [{"text": "error: x"}], "error": null}', True),
        (b'data: {"error": {"message": "EngineCore encountered an issue", "code": 500}}', False),
        (b'data: {"object":"error","message":"Out of memory"}', False),
        (b'error: {"message": "Out of memory"}', False),
        (b'data: {"error":"Model is overloaded"}', True),
    ],
)
def test_a_stream_that_says_200_and_then_fails_gives_no_token(serve, event, works):
    body = event + b"\n\ndata: [DONE]\n\n"
    reply = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
    server = serve(routes={"/v1/completions": lambda: [reply]})
    assert (not problem_of(server)) is works


@pytest.mark.parametrize(
    ("status", "works"), [(200, False), (307, False), (400, False), (401, False), (404, False), (429, True)]
)
def test_a_refusal_is_no_token_unless_the_server_is_only_busy(serve, status, works):
    server = serve(lambda request: [whole_reply(status, {"detail": "no"})])
    assert (not problem_of(server)) is works


def test_a_server_with_only_the_chat_api_gives_its_token_there(serve):
    server = serve(routes={"/v1/completions": lambda: [whole_reply(404, {"error": "not for sk-12345"})]})
    endpoint = Endpoint(url=server.url, api_key="sk-12345")
    assert token_problem(endpoint, "m", "completions", timeout_s=10) == "HTTP 404: not for ***"
    assert token_problem(endpoint, "m", "completions", "chat", timeout_s=10) == ""


@pytest.mark.parametrize("busy", BUSY)
def test_a_busy_server_is_asked_again_and_is_alive_if_it_stays_busy(serve, busy):
    server = serve(lambda request: [busy] if request.number < 2 else steady()(request))
    assert (problem_of(server), len(server.requests)) == ("", 3)
    assert problem_of(serve(lambda _: [busy])) == ""


def test_a_failure_behind_a_busy_spell_is_still_found(serve):
    server = serve(routes={"/v1/completions": in_turn(BUSY[0], whole_reply(500, {"error": "Engine is dead"}))})
    assert problem_of(server) == "HTTP 500: Engine is dead"


@pytest.mark.parametrize("words", ["no healthy upstream", "Loading model"])
def test_not_every_503_is_a_busy_server(serve, words):
    assert problem_of(serve(lambda _: [whole_reply(503, {"error": words})])) == f"HTTP 503: {words}"


@pytest.mark.parametrize("stray", [whole_reply(500, {"error": "oops"}), HANG_UP], ids=["500", "hang-up"])
def test_one_stray_failure_is_not_a_server_that_stopped_answering(serve, stray):
    assert problem_of(serve(lambda request: steady()(request) if request.number else [stray])) == ""


@pytest.mark.parametrize("busy", BUSY)
def test_discovery_and_preflight_outwait_a_busy_spell(serve, busy):
    models = whole_reply(200, {"data": [{"id": "m", "owned_by": "vllm", "max_model_len": 416}]})
    counts = [whole_reply(200, {"usage": {"prompt_tokens": count}}) for count in (18, 218)]  # Of 4 and 104 words.
    routes = {"/v1/models": in_turn(busy, models), "/v1/chat/completions": in_turn(busy, counts[0], busy, counts[1])}
    endpoint = Endpoint(url=serve(routes=routes).url)
    plan = plan_load(endpoint, discover(endpoint), Workload(), Load(concurrency=1, requests=1))
    assert plan.scale == TokenScale(10, 2)


def test_a_list_of_models_that_stays_busy_is_needed_only_for_the_name(serve):
    endpoint = Endpoint(url=serve(routes={"/v1/models": in_turn(BUSY[2])}).url)
    assert served_model(endpoint, "m", "vllm") == "m"
    with pytest.raises(CannotMeasure, match=r"HTTP 429: Slow down\. Try again when it is less busy"):
        served_model(endpoint, "", "vllm")
