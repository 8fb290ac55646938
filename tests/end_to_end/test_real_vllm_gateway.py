import json

import httpx
import openai
import pytest

from benchmarks.engines.catalog import VLLM
from benchmarks.engines.command import parse_command
from benchmarks.launchers.local import LocalLauncher
from tests.support.commands import wait_for
from tests.support.gateways import gateway_command
from tests.support.real_vllm import vllm_command, vllm_program

pytestmark = [
    pytest.mark.real_vllm,
    pytest.mark.timeout(1200),
    pytest.mark.skipif(not vllm_program(), reason="TAILTUNER_TEST_VLLM names no vllm; see docs/development.md"),
]
ASKED = {"model": "smol", "messages": [{"role": "user", "content": "Count to ten."}], "temperature": 0, "max_tokens": 8}


@pytest.fixture
def server():
    launcher = LocalLauncher(
        engine=VLLM, command=parse_command(vllm_command())[0], api_key="sk-server", start_timeout_s=900
    )
    try:
        yield launcher.start({}, lambda: False)
    finally:
        launcher.stop()


def test_the_official_client_gets_through_the_gateway_what_the_real_server_gives(server):
    def count(name):
        lines = httpx.get(f"{server.url}/metrics", trust_env=False).text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{name}{{"))

    keys = ("--upstream-key", server.api_key, "--caller-key", "sk-caller")
    with gateway_command(
        "--upstream", server.url, "--slo", "e2e:p99<=300s", "--policy", "retries=1", "--records", *keys
    ) as gateway:
        direct = openai.OpenAI(base_url=f"{server.url}/v1", api_key=server.api_key, max_retries=0)
        client = direct.with_options(base_url=f"{gateway.url}/v1", api_key="sk-caller")
        assert [each.id for each in client.models.list()] == ["smol"]
        expected, whole = (each.chat.completions.create(**ASKED) for each in (direct, client))
        assert (whole.choices, whole.usage) == (expected.choices, expected.usage)
        chunks = client.chat.completions.create(**ASKED, stream=True, stream_options={"include_usage": True})
        text = "".join(each.choices[0].delta.content or "" for each in chunks if each.choices)
        assert text == expected.choices[0].message.content
        events = list(client.responses.create(model="smol", input="Count to ten.", max_output_tokens=16, stream=True))
        with pytest.raises(openai.BadRequestError, match="512"):
            client.completions.create(model="smol", prompt="word " * 999)
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key=server.api_key).models.list()

        before = count("generation_tokens_total")
        long = ASKED | {"max_tokens": 400, "extra_body": {"ignore_eos": True}}
        with client.chat.completions.create(**long, stream=True) as stream:
            next(stream)
            wait_for(lambda: count("num_requests_running") == 1)
        wait_for(lambda: count("num_requests_running") == 0, 300)
        assert count("generation_tokens_total") - before < 200
        gateway.terminate()
        records = [json.loads(line) for line in gateway.communicate(timeout=30)[0].splitlines()]
    assert [each["status"] for each in records] == ["ok", "ok", "ok", "http_400", "cancelled"]
    assert [each["ttft_s"] is None for each in records[:3]] == [True, False, False]
    assert {each["context_tokens"] for each in records[:2]} == {expected.usage.total_tokens}
    assert records[2]["output_tokens"] == events[-1].response.usage.output_tokens
