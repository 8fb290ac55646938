import pytest

from tests.support.scripted_server import steady, whole_reply

OPENAI_FIELDS = {"model", "messages", "max_tokens", "stream"}
BENCH = "bench --concurrency 2 --requests 10 --warmup 0 --prompt-tokens 8 --output-tokens 4 --url"


def strict(allowed, complaint):
    def script(request):
        extra = request.body.keys() - allowed
        return [whole_reply(400, {"error": complaint.format(min(extra))})] if extra else steady()(request)

    return script


@pytest.mark.parametrize(
    ("allowed", "complaint"),
    [
        (OPENAI_FIELDS | {"stream_options"}, "Unrecognized request argument supplied: {}"),
        (OPENAI_FIELDS, "Extra inputs are not permitted"),
    ],
)
def test_a_strict_server_that_we_do_not_know_is_measured_with_plain_requests(tailtuner, serve, allowed, complaint):
    server = serve(strict(allowed, complaint))
    assert tailtuner.json(BENCH, server.url)["requests"] == {"sent": 10, "ok": 10, "failed": 0, "unfinished": 0}
    assert server.requests[-1].body.keys() == allowed


def test_triton_is_sent_only_the_fields_that_it_takes(tailtuner, serve, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("one prompt\nanother prompt\n")
    models = {"/v1/models": {"data": [{"id": "m", "owned_by": "Triton Inference Server"}]}}
    server = serve(strict(OPENAI_FIELDS | {"stream_options", "ignore_eos"}, "{}"), routes=models)
    report = tailtuner.json(f"bench --concurrency 1 --requests 4 --warmup 0 --prompts {prompts} --url {server.url}")
    assert (report["errors"], server.requests[-1].body["stream_options"]) == ([], {"include_usage": True})


@pytest.mark.parametrize(
    ("knob", "words"), [("prefix_caching=on,off", "has no knob"), ("spec_width=0..4", "draft model")]
)
def test_a_knob_that_the_engine_lacks_is_refused_before_anything_starts(tailtuner, knob, words):
    result = tailtuner.run(
        f"tune --engine mlx --slo e2e:p99<=1s --concurrency 2 --knob {knob} --launch no-such-program"
    )
    assert (result.returncode, words in result.stderr, tailtuner.json("runs")) == (2, True, {"runs": []})
