import pytest

from benchmarks.endpoint import Endpoint
from benchmarks.servers.settling import generates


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
