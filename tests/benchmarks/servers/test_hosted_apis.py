"""What hosted APIs and proxies change in a route's address, a request's fields and a reply's encoding."""

import gzip
import json
from itertools import count

import msgspec
import pytest

from benchmarks.endpoint import Endpoint, normalise_url
from benchmarks.errors import BadInput, CannotMeasure
from benchmarks.load.generator import LoadGenerator
from benchmarks.servers.discovery import discover, token_problem
from benchmarks.servers.measurement import measure
from benchmarks.workloads.spec import Load, Workload
from tests.support.measuring import SHORT, codes, measured
from tests.support.scripted_server import DONE, END, SSE_HEAD, chunk, event, steady, token, usage, whole_reply

LOAD = {"concurrency": 2, "requests": 6}
ALL_OK = {"sent": 6, "ok": 6, "failed": 0, "unfinished": 0}
NOT_FOUND = whole_reply(404, {"error": "Resource not found"})
NO_LIST = {"/v1/models": lambda: [NOT_FOUND]}
MODELS = {"data": [{"id": "m"}]}
USE_THE_OTHER = "Unsupported parameter: 'max_tokens' is not supported. Use 'max_completion_tokens' instead."


def only_at(target, otherwise=NOT_FOUND):
    return lambda request: steady()(request) if request.target == target else [otherwise]


def redirect(status, location):
    return f"HTTP/1.1 {status} X\r\nlocation: {location}\r\ncontent-length: 0\r\n\r\n".encode()


def refusing(**complaints):
    def script(request):
        sent = request.body | request.body.get("stream_options", {})
        complaint = next((words for name, words in complaints.items() if name in sent), None)
        return [whole_reply(400, complaint)] if complaint else steady()(request)

    return script


def vllm_serving(name):
    return {"/v1/models": {"data": [{"id": name, "owned_by": "vllm"}]}, "/tokenize": lambda: [counted(next(SIZES))]}


SIZES = count(10, 300)


def counted(tokens):
    return whole_reply(200, {"count": tokens})


@pytest.mark.parametrize(
    ("text", "url"),
    [
        ("https://h/v1beta/openai/", "https://h/v1beta/openai"),
        ("https://h/openai/v1/", "https://h/openai"),
        ("https://h/models/chat/completions", "https://h/models"),
        ("https://h/deployments/d/chat/completions?api-version=1", "https://h/deployments/d?api-version=1"),
        ("h/v1?Code=a%2Fb@c&to=http://x#top", "http://h?Code=a%2Fb@c&to=http://x"),
    ],
)
def test_a_base_url_keeps_its_prefix_and_its_query(text, url):
    assert normalise_url(text, with_query=True) == url == normalise_url(url, with_query=True)


@pytest.mark.parametrize(
    ("text", "with_query"), [("http://h?key=hush", False), ("ftp://h?key=hush", True), ("http://me:hush?x@h", True)]
)
def test_a_refused_url_is_not_repeated_with_its_secret(text, with_query):
    with pytest.raises(BadInput) as raised:
        normalise_url(text, with_query=with_query)
    assert "hush" not in str(raised.value)


@pytest.mark.parametrize(
    ("root", "prefix", "otherwise"),
    [
        ("", "", NOT_FOUND),
        ("/v1beta/openai", "", NOT_FOUND),
        ("/v2/team", "/v1", NOT_FOUND),
        ("/prod", "", whole_reply(403, {"message": "Missing Authentication Token"})),
        ("/api", "", b"HTTP/1.1 200 OK\r\ncontent-length: 6\r\n\r\n<html>"),
    ],
    ids=["bare", "versioned", "v1 below a version", "403 elsewhere", "a page elsewhere"],
)
def test_routes_are_found_with_or_without_v1(serve, root, prefix, otherwise):
    routes = {f"{root}{each}/models": lambda: [otherwise] for each in ("", "/v1")} | {f"{root}{prefix}/models": MODELS}
    server = serve(only_at(f"{root}{prefix}/chat/completions", otherwise), routes=routes)
    report, records = measured(server.url + root, **LOAD)
    assert (report["requests"], len(records)) == (ALL_OK, 6)
    assert token_problem(Endpoint(url=server.url + root), "m", "chat", timeout_s=10) == ""


def test_an_azure_deployment_needs_only_its_url_and_key(serve):
    server = serve(only_at("/openai/deployments/mini/chat/completions?api-version=2024-10-21"), routes=NO_LIST)
    url = f"{server.url}/openai/deployments/mini?api-version=2024-10-21"
    assert measured(url, endpoint={"api_key": "k-123"}, **LOAD)[0]["requests"] == ALL_OK
    assert [(each.headers["api-key"], each.body["model"]) for each in server.requests] == [("k-123", "mini")] * 6


@pytest.mark.parametrize(("url", "key"), [("https://gpu/openai", "k"), ("https://a.openai.azure.com/openai", "eyJhbG")])
def test_other_keys_are_sent_as_a_bearer_token_alone(url, key):
    assert Endpoint(url=url, api_key=key).request_headers() == {"authorization": f"Bearer {key}"}


def test_a_query_goes_with_every_request_as_given_and_is_never_shown(serve):
    query = "code=hush%2Fhush&api-version=2024-10-21"
    server = serve(lambda request: [whole_reply(500, {"error": f"hush/hush is no good at {request.target}"})])
    report, _ = measured(f"{server.url}?{query}", concurrency=1, requests=1)
    assert {target.partition("?")[2] for target in server.targets} == {query}
    example = "*** is no good at /v1/chat/completions?code=***&api-version=2024-10-21"
    assert report["errors"][0]["example"] == example
    assert "hush" not in repr(Endpoint(url=f"{server.url}?{query}"))


@pytest.mark.parametrize(
    "listing",
    [
        whole_reply(200, [{"id": "other"}, {"id": "m"}]),
        whole_reply(200, {"data": [{"id": "other"}, {"id": "models/m"}]}),
        whole_reply(403, {"error": "Missing scopes: api.model.read"}),
        NOT_FOUND,
    ],
    ids=["a bare list", "models/m", "withheld", "none"],
)
def test_a_named_model_is_found_however_models_are_listed(serve, listing):
    assert discover(Endpoint(url=serve(routes={"/v1/models": lambda: [listing]}).url), "m").model == "m"


def test_a_list_may_start_with_a_byte_order_mark(serve):
    body = b"\xef\xbb\xbf" + json.dumps(MODELS).encode()
    listing = b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body)
    assert discover(Endpoint(url=serve(routes={"/v1/models": lambda: [listing]}).url)).model == "m"


def test_a_wrong_key_or_an_unnamed_model_is_still_refused(serve):
    refused = whole_reply(403, {"error": "no"})
    locked = serve(lambda _: [refused], routes={"/v1/models": lambda: [refused]})
    with pytest.raises(CannotMeasure, match="refused the API key"):
        discover(Endpoint(url=locked.url, api_key="wrong"), "m")
    with pytest.raises(CannotMeasure, match="name the model yourself"):
        discover(Endpoint(url=serve(routes=NO_LIST).url))


@pytest.mark.parametrize("status", [301, 307])
def test_a_redirect_within_the_origin_is_followed_with_the_key_and_the_query(serve, status):
    routes = {"/v1/models": lambda: [redirect(status, "/new/models")], "/new/models": MODELS}
    server = serve(routes=routes)
    moved = redirect(status, f"{server.url}/new/chat/completions?zone=b")
    server.script = only_at("/new/chat/completions?zone=b&code=hush", moved)
    report, records = measured(f"{server.url}?code=hush", endpoint={"api_key": "k"}, **LOAD)
    assert (report["requests"], len(records), server.requests[-1].headers["authorization"]) == (ALL_OK, 6, "Bearer k")


@pytest.mark.parametrize(
    "location", ["{elsewhere}/v1/chat/completions", "/v1/chat/completions", "mailto:x", "http://["]
)
def test_a_redirect_elsewhere_or_in_a_circle_is_refused(serve, location):
    elsewhere = serve()
    server = serve(lambda _: [redirect(307, location.format(elsewhere=elsewhere.url))])
    with pytest.raises(CannotMeasure, match="Give the final URL"):
        measured(server.url, endpoint={"api_key": "k"}, **LOAD)
    assert elsewhere.targets == []


def test_fields_are_given_up_or_renamed_one_complaint_after_another(serve):
    unknown_name = [{"error": {"message": 'Unknown name "ignore_eos": Cannot find field.'}}]
    server = serve(refusing(ignore_eos=unknown_name, max_tokens={"error": {"message": USE_THE_OTHER}}))
    report, records = measured(server.url, **LOAD)
    assert (report["requests"], len(records), report["output_tokens"]) == (ALL_OK, 6, 24)
    assert server.requests[-1].body.keys() == {"model", "messages", "stream", "stream_options", "max_completion_tokens"}
    assert token_problem(Endpoint(url=server.url), "m", "chat", timeout_s=10) == ""


def test_a_known_engine_behind_a_strict_proxy_loses_only_the_refused_field(serve):
    complaint = {"detail": [{"type": "extra_forbidden", "loc": ["body", "stream_options", "continuous_usage_stats"]}]}
    server = serve(refusing(continuous_usage_stats=complaint), routes=vllm_serving("m"))
    assert measured(server.url, **LOAD)[0]["requests"] == ALL_OK
    body = server.requests[-1].body
    assert (body["stream_options"], body["ignore_eos"]) == ({"include_usage": True}, True)


def test_a_limit_that_is_too_large_is_not_taken_for_a_refused_field(serve):
    server = serve(refusing(max_tokens={"error": "'max_tokens' or 'max_completion_tokens' is too large: 4."}))
    with pytest.raises(CannotMeasure, match="is too large"):
        measured(server.url, **LOAD)


def test_workers_are_given_a_plan_that_the_server_takes_and_that_holds_no_secret(serve):
    def script(request):
        return refusing(ignore_eos={"error": "ignore_eos"})(request) if "/v1" not in request.target else [NOT_FOUND]

    def new_generator(plan):
        plans.append(plan)
        return LoadGenerator(plan)

    endpoint, plans = Endpoint(url=serve(script, routes=NO_LIST | {"/models": MODELS}).url + "?code=hush"), []
    _, failure = measure(
        endpoint=endpoint,
        server=discover(endpoint),
        workload=SHORT,
        load=Load(**LOAD, workers=2),
        on_progress=lambda _: None,
        should_stop=lambda: False,
        new_generator=new_generator,
    )
    [plan] = map(msgspec.structs.asdict, plans)
    assert (failure, plan["route"], plan["fields"], plan["load"].workers) == (
        None,
        "/chat/completions",
        ("stream_options",),
        2,
    )


def test_a_compressed_stream_is_timed_and_a_compressed_complaint_is_read(serve):
    def script(request):
        head = SSE_HEAD.replace(b"\r\n\r\n", b"\r\nContent-Encoding: GZIP\r\n\r\n")
        if request.number == 1:
            return [head.replace(b"200", b"500"), chunk(gzip.compress(b'{"error": "oops"}')), END]
        if request.number == 2:  # The same connection, without compression.
            return steady(gap_s=0.04)(request)
        last = token(finish="length") + usage(4) + DONE
        return [head, chunk(gzip.compress(token())), 0.1, chunk(gzip.compress(last)), END]

    report, records = measured(serve(script).url, concurrency=1, requests=3)
    assert (report["requests"]["ok"], report["errors"][0]["example"]) == (2, "oops")
    assert records["ttft_s"][0] < 0.099 <= records["e2e_s"][0]


def harmony(*, fails_from=0):
    """As gpt-oss on a release whose parser cannot go on past the end of a turn."""

    def script(request):
        if request.body.get("ignore_eos") and "messages" in request.body and request.number >= fails_from:
            error = {"error": {"message": "Unexpected token 200002 while expecting start token 200006"}}
            return [SSE_HEAD, chunk(token() + event(error) + DONE), END]
        return steady()(request)

    return script


@pytest.mark.parametrize("name", ["openai/gpt-oss-20b", "renamed"])
def test_gpt_oss_gets_replies_of_the_length_asked_without_ignore_eos(serve, name):
    server = serve(harmony(), routes=vllm_serving(name))
    report, records = measured(server.url, **LOAD)
    assert (report["requests"], len(records), "short_replies" in codes(report)) == (ALL_OK, 6, False)
    assert (server.requests[-1].body["min_tokens"], "ignore_eos" in server.requests[-1].body) == (4, False)
    assert name == "renamed" or len(server.requests) == 7  # One request beforehand found it out.


@pytest.mark.parametrize(("script", "api"), [(steady(), "chat"), (harmony(), "completions")])
def test_gpt_oss_keeps_ignore_eos_where_that_works(serve, script, api):
    server, workload = serve(script, routes=vllm_serving("gpt-oss")), Workload(output_tokens="4", api=api)
    assert measured(server.url, workload=workload, **LOAD)[0]["requests"] == ALL_OK
    assert (server.requests[-1].body["ignore_eos"], "min_tokens" in server.requests[-1].body) == (True, False)


@pytest.mark.slow
def test_failures_that_ignore_eos_causes_later_in_a_run_are_not_the_servers_result(serve):
    server = serve(harmony(fails_from=15), routes=vllm_serving("renamed"))
    with pytest.raises(CannotMeasure, match=r"run to a set length.*--api completions"):
        measured(server.url, rate_rps=10, arrivals="constant", duration_s=3600)
