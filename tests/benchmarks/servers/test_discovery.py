import os
import time
from types import SimpleNamespace

import pytest

from benchmarks import http_client
from benchmarks.endpoint import Endpoint, normalise_url, parse_headers
from benchmarks.errors import BadInput, CannotMeasure, Stopped
from benchmarks.http_client import unless_stopped
from benchmarks.launchers.address import free_port
from benchmarks.servers import discovery
from benchmarks.servers.discovery import discover
from benchmarks.workloads.spec import Workload
from tests.support.measuring import codes, measured
from tests.support.scripted_server import SSE_HEAD, chunk, whole_reply


@pytest.mark.parametrize("text", ["GPU:8000", "http://gpu:8000/", "http://gpu:8000/v1", "gpu:8000/v1/chat/completions"])
def test_any_url_of_a_server_means_its_root(text):
    assert normalise_url(text) == "http://gpu:8000"


@pytest.mark.parametrize(
    "text", ["ftp://gpu", "http://", "http://gpu:port", "http://me:pw@gpu", "http://g pu", "http://[x", "a..b"]
)
def test_a_bad_url_is_refused(text):
    with pytest.raises(BadInput):
        normalise_url(text)


@pytest.mark.parametrize("line", ["no colon", "X: a\r\nY: b", "Content-Length: 1"])
def test_a_header_cannot_break_the_request(line):
    with pytest.raises(BadInput):
        parse_headers([line])


def test_a_dead_url_names_cause_and_remedy():
    with pytest.raises(CannotMeasure, match=r"Connection refused\. Check that the server is running"):
        discover(Endpoint(url=f"http://127.0.0.1:{free_port()}"))


def test_a_failed_connection_says_that_a_proxy_was_ignored_and_never_quotes_it(monkeypatch):
    endpoint = Endpoint(url=f"http://127.0.0.1:{free_port()}")
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)

    def message():
        with pytest.raises(CannotMeasure, match="Connection refused") as raised:
            discover(endpoint)
        return str(raised.value)

    assert "ignored" not in message()
    monkeypatch.setenv("HTTP_PROXY", f"http://me:hush@127.0.0.1:{free_port()}")
    assert "ignored HTTP_PROXY" in message()
    assert "hush" not in message()
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    assert "ignored" not in message()


@pytest.mark.parametrize(("parent", "context"), [("base", 64), ("/weights", 64), ("its old name", 64), (None, None)])
def test_a_lora_has_the_context_of_its_parent(serve, parent, context):
    base = {"id": "base", "root": "/weights", "max_model_len": 64}
    server = serve(routes={"/v1/models": {"data": [base, {"id": "sql", "parent": parent, "max_model_len": None}]}})
    assert discover(Endpoint(url=server.url), "sql").context_tokens == context


def test_prompts_for_a_lora_are_clipped(serve):
    models = [{"id": "base", "max_model_len": 64}, {"id": "sql", "parent": "base", "max_model_len": None}]
    server, long = serve(routes={"/v1/models": {"data": models}}), Workload(prompt_tokens="500", output_tokens="4")
    report, _ = measured(server.url, model="sql", workload=long, concurrency=1, requests=1, clip_to_context=True)
    assert (report["prompt_tokens"], server.requests[0].body["model"]) == (60, "sql")


def test_a_server_that_drips_bytes_times_out_and_can_be_left_sooner(serve, monkeypatch):
    endpoint = Endpoint(url=serve(routes={"/v1/models": lambda: [SSE_HEAD, *[chunk(b" "), 0.2] * 500]}).url)
    with pytest.raises(Stopped):
        unless_stopped(lambda: discover(endpoint), lambda: True)
    monkeypatch.setattr(http_client, "time", SimpleNamespace(monotonic=lambda: 20 * time.monotonic()))
    with pytest.raises(CannotMeasure, match="no answer within 5 s"):
        discover(endpoint)


def test_an_unknown_model_lists_those_that_are_served(emulator_url):
    with pytest.raises(BadInput, match="It serves: demo"):
        discover(Endpoint(url=emulator_url), "llama")


def test_a_key_that_the_server_echoes_is_hidden(serve):
    server = serve(routes={"/v1/models": lambda: [whole_reply(500, {"error": "bad sk-12345"})]})
    with pytest.raises(CannotMeasure, match=r"bad \*\*\*"):
        discover(Endpoint(url=server.url, api_key="sk-12345"))


@pytest.mark.parametrize(
    ("steps", "problem"),
    [
        ([60], "The server's /server_info gave no answer within 1 s"),
        ([whole_reply(503, {})], "The server's /server_info answered HTTP 503"),
        ([whole_reply(404, {})], ""),
    ],
)
def test_settings_that_could_not_be_read_are_told_from_those_that_are_not_offered(serve, monkeypatch, steps, problem):
    monkeypatch.setattr(discovery, "_INFO_TIMEOUT_S", 1)
    server = serve(routes={"/v1/models": {"data": [{"id": "m", "owned_by": "vllm"}]}, "/server_info": lambda: steps})
    found = discover(Endpoint(url=server.url))
    assert (found.settings, found.settings_problem.partition(",")[0]) == ({}, problem)


def test_a_report_warns_of_a_tunnel_and_of_settings_that_could_not_be_read(serve):
    models = {"data": [{"id": "m", "owned_by": "vllm"}]}
    busy = serve(routes={"/v1/models": models, "/server_info": lambda: [whole_reply(503, {})]})
    load, both = {"concurrency": 1, "requests": 2}, {"ssh_tunnel", "settings_unknown"}
    assert both <= codes(measured(busy.url, endpoint={"is_tunnelled": True}, **load)[0])
    assert not both & codes(measured(serve().url, **load)[0])


@pytest.mark.shared_data
def test_the_real_vllm_is_recognised(serve, shared):
    def capture(name):
        return lambda: [(shared / "captures/vllm" / name).read_bytes()]

    server = serve(routes={"/v1/models": capture("models.http"), "/version": capture("version.http")})
    found = discover(Endpoint(url=server.url))
    assert (found.model, found.engine, found.version, found.context_tokens) == ("smol", "vllm", "0.32.0", 512)
