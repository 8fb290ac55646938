import pytest

from benchmarks.endpoint import Endpoint
from benchmarks.servers.discovery import generates, token_problem
from tests.support.scripted_server import whole_reply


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
    assert generates(Endpoint(url=server.url), "m", "completions", timeout_s=10) is works


@pytest.mark.parametrize(
    ("status", "works"), [(200, False), (307, False), (400, False), (401, False), (404, False), (429, True)]
)
def test_a_refusal_is_no_token_unless_the_server_is_only_busy(serve, status, works):
    server = serve(lambda request: [whole_reply(status, {"detail": "no"})])
    assert generates(Endpoint(url=server.url), "m", "completions", timeout_s=10) is works


def test_a_server_with_only_the_chat_api_gives_its_token_there(serve):
    server = serve(routes={"/v1/completions": lambda: [whole_reply(404, {"error": "not for sk-12345"})]})
    endpoint = Endpoint(url=server.url, api_key="sk-12345")
    assert token_problem(endpoint, "m", "completions", timeout_s=10) == "HTTP 404: not for ***"
    assert token_problem(endpoint, "m", "completions", "chat", timeout_s=10) == ""
