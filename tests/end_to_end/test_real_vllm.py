import json
import os
import shlex
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import httpx
import openai
import pytest
from playwright.sync_api import expect

from benchmarks.engines.catalog import VLLM
from benchmarks.engines.command import Command, parse_command
from benchmarks.engines.deployment import deployment_forms
from benchmarks.launchers.engine_flags import installed_flags
from benchmarks.launchers.local import LocalLauncher
from benchmarks.live_knobs import holding, set_live
from benchmarks.monitoring.buckets import exact_flag, shared_bounds
from benchmarks.monitoring.counters import Cursor, advance
from benchmarks.monitoring.scraping import scrape
from benchmarks.quality.answers import reference_answers
from benchmarks.quality.tokenisers import check_same_tokeniser
from benchmarks.quality.verdict import judge_answers
from benchmarks.servers.discovery import discover
from benchmarks.slo import parse_slo
from benchmarks.units import format_ms, format_share
from benchmarks.workloads.spec import Workload
from tests.end_to_end.test_journeys import follow, submit
from tests.support.commands import Tailtuner, login_link_in, wait_for
from tests.support.gateways import gateway_command
from tests.support.real_vllm import damaged_command, metric_at, started, vllm_command, vllm_program

pytestmark = [
    pytest.mark.slow,
    pytest.mark.real_vllm,
    pytest.mark.timeout(1200),
    pytest.mark.skipif(not vllm_program(), reason="TAILTUNER_TEST_VLLM names no vllm; see docs/development.md"),
]
ASKED = {"model": "smol", "messages": [{"role": "user", "content": "Count to ten."}], "temperature": 0, "max_tokens": 8}
FILED_KNOBS = {"max_num_seqs": 7, "spec_width": 2, "prefix_caching": False}
UNUSUAL_LIMITS = parse_slo(["e2e:p99<=290s, ttft:p99<=450ms, itl:p99<=45ms, tpot:p99<=30ms"])
# The model's own template leaves tools out.
TEMPLATE_WITH_TOOLS = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for each in messages %}<|im_start|>{{ each.role }}\n{{ each.content or '' }}"
    "{% for call in each.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Started from the config file that we export for FILED_KNOBS, and the flag that we give for UNUSUAL_LIMITS."""
    command = VLLM.apply(parse_command(vllm_command())[0], FILED_KNOBS)
    (config := tmp_path_factory.mktemp("config") / "winner.yaml").write_text(deployment_forms(command)["vllm_config"])
    from_file = Command((*command.argv[: command.argv.index("serve") + 1], "--config", str(config)), command.env)
    from_file = from_file.plus(*shlex.split(exact_flag("vllm", UNUSUAL_LIMITS, VLLM.metrics.usual_bounds)))
    launcher = LocalLauncher(engine=VLLM, command=from_file, api_key="sk-server", start_timeout_s=900)
    try:
        yield launcher.start({}, lambda: False, live=True)
    finally:
        launcher.stop()


def hub_variables():
    """An SSH session inherits nothing, and the model is in our cache or comes the way that ours would."""
    names = [
        name
        for name in os.environ
        if name.startswith(("HF_", "SSL_CERT", "REQUESTS_CA")) or name.upper().endswith("_PROXY")
    ]
    caches = {"HF_HOME": Path.home() / ".cache/huggingface", "VLLM_CACHE_ROOT": Path.home() / ".cache/vllm"}
    return caches | {name: os.environ[name] for name in names}


def agent_in(city):
    """A conversation with three replies, of which the first calls a tool."""
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    functions = [
        {"name": name, "description": f"Looks up today's {name} in a city.", "parameters": parameters}
        for name in ("weather", "traffic", "events", "prices")
    ]
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": json.dumps({"city": city})}}
    messages = [
        {"role": "user", "content": f"Plan my day in {city}."},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Rain until noon."},
        {"role": "assistant", "content": "Begin at a museum."},
        {"role": "user", "content": "And after that?"},
        {"role": "assistant", "content": "Walk by the river."},
    ]
    tools = [{"type": "function", "function": each} for each in functions]
    return {"messages": messages, "tools": tools, "temperature": 0, "max_tokens": 12}


def test_a_study_over_ssh_changes_a_knob_of_the_real_server_and_measures_both_settings(new_sshd, tailtuner):
    sshd = new_sshd(**hub_variables())
    study = tailtuner.json(
        "tune --strategy hill-climb --knob max_num_seqs=1,8 --start max_num_seqs=1 --concurrency 8 --slo e2e:p99<=60s "
        f"--prompt-tokens 100 --output-tokens 16 --duration 12 --warmup 4 {sshd.flags} --launch",
        vllm_command() + " --max-num-seqs 4 --api-key sk-for-the-test",
        statuses=[0, 98],
        timeout_s=1100,
    )
    one, eight = (trial["report"] for trial in study["trials"])
    assert (study["restarts"], study["source"], study["best"]["knobs"]["max_num_seqs"]) == (2, "measured", 8)
    for report in (one, eight):
        count = report["requests"]["sent"]
        assert (report["source"], report["energy"]) == ("measured", None)
        assert (report["errors"], report["output_tokens"]) == ([], 16 * count)
        assert report["prompt_tokens"] == pytest.approx(100 * count, rel=0.02)
        assert (report["server"]["engine"], report["server"]["context_tokens"]) == ("vllm", 512)
        assert report["server"]["settings"]["max_num_seqs"] == report["server_metrics"]["running_max"]
    # One at a time, a request spends most of its life in the queue, however fast the machine is today.
    assert one["ttft_ms"]["p50"] / one["e2e_ms"]["p50"] > 0.75 > eight["ttft_ms"]["p50"] / eight["e2e_ms"]["p50"]


@pytest.fixture(scope="class")
def rolled_out(migrated_home, tmp_path_factory):
    folder = tmp_path_factory.mktemp("serving")
    (template := folder / "chat.jinja").write_text(TEMPLATE_WITH_TOOLS)
    tools = f"--enable-auto-tool-choice --tool-call-parser hermes --chat-template {template}"
    tailtuner = Tailtuner(shutil.copytree(migrated_home, folder / "home"))
    try:
        tailtuner.json("target add real --live-rollouts --set max_num_seqs=16 --launch", f"{vllm_command()} {tools}")
        yield tailtuner, tailtuner.json("rollout --target real --return-to 1", timeout_s=1100)["url"]
    finally:
        tailtuner.end_all()


class TestAServingTarget:
    """Both use the server that one rollout leaves serving, since a start takes a minute."""

    def test_a_bad_change_is_rolled_back_and_undone_live_and_no_caller_gets_an_error(self, rolled_out):
        (tailtuner, url), done = rolled_out, threading.Event()
        # One at a time, a first token waits for seven whole replies; in a batch, for only seven short prompts.
        change = "--set max_num_seqs=1 --slo ttft:p50<=1.5s --concurrency 8 --prompt-tokens 32 --output-tokens 32"

        def caller(_):
            ask = partial(httpx.post, f"{url}/v1/chat/completions", json=ASKED, timeout=300, trust_env=False)
            return {ask().status_code for _ in iter(done.is_set, True)}

        def has_batches_of(running, waiting):
            return [metric_at(url, f"num_requests_{each}") for each in ("running", "waiting")] == [running, waiting]

        with ThreadPoolExecutor(2) as callers:
            statuses = callers.map(caller, range(2))
            try:
                command = f"rollout --target real {change} --requests 16 --warmup 0"
                result = tailtuner.json(command, statuses=[99], timeout_s=600)
                good, bad, _ = (each["setting"] for each in tailtuner.json("target history real")["settings"])
                for setting, batches in ((bad, (1, 1)), (good, (2, 0))):
                    assert tailtuner.json(f"rollout --target real --return-to {setting}")["live"]
                    wait_for(partial(has_batches_of, *batches), 120)
            finally:
                done.set()
            assert set().union(*statuses) == {200}
        assert (result["outcome"], result["source"], result["live"]) == ("rolled_back", "measured", True)
        assert (result["outages_s"], result["looks"][0]["errors"], "missed the SLO" in result["reason"]) == (
            [],
            [],
            True,
        )
        assert result["looks"][0]["ttft_ms"]["p50"] > result["before"]["ttft_ms"]["p50"]
        assert [each["server"]["settings"]["max_num_seqs"] for each in (result["before"], result["looks"][0])] == [
            16,
            1,
        ]

    @pytest.mark.browser
    def test_uploaded_agents_run_under_an_itl_objective_and_reach_the_factsheet(self, rolled_out, page, tmp_path):
        tailtuner, cities = rolled_out[0], ["Oslo", "Lima", "Cairo"]
        (file := tmp_path / "agents.jsonl").write_text("".join(json.dumps(agent_in(each)) + "\n" for each in cities))
        _, url, printed = tailtuner.up()
        page.set_default_timeout(60_000)
        page.goto(login_link_in(printed))
        page.goto(f"{url}/slos/new/")
        submit(page, "Save", Name="no stalls", Objectives="itl:p50<=30s")
        page.goto(f"{url}/workloads/new/")
        page.get_by_label("Your own prompts").check()
        page.get_by_label("File", exact=True).set_input_files(file)
        submit(page, "Save", Name="agents", Turns="3")
        expect(page.locator(".tiles")).to_contain_text("Turns in a conversation3")
        follow(page, "Benchmark")
        submit(page, "Start benchmark", Concurrency="1", Number_of_requests="9", **{"Warm-up": "0"})
        expect(page.locator(".banner").first).to_contain_text("p50 ITL", timeout=600_000)

        bearer = {"authorization": f"Bearer {tailtuner.json('token add test')['secret']}"}
        report = page.request.get(f"{url}/api/v1/runs/{page.url.split('/')[-2]}", headers=bearer).json()["report"]
        assert (report["source"], report["errors"], report["sessions"]["completed"]) == ("measured", [], 3)
        assert report["objectives"][0]["count"] == report["itl_ms"]["count"] > 9
        first, *_, last = report["sessions"]["ttft_by_turn"]
        assert 256 < first["prompt_tokens"] < last["prompt_tokens"]  # Without the tools it has under 50.
        # In blocks of 128 tokens: a later session finds one of the tools, and a later turn two of its history.
        hit_rate = report["prefix_cache"]["hit_rate"]
        assert 2 * 128 + 6 * 256 <= round(hit_rate * report["prompt_tokens"]) < report["prompt_tokens"]
        follow(page, "AI factsheet")
        expect(page.locator(".sheet")).to_contain_text(f"Hit rate {format_share(hit_rate)}")
        expect(page.locator(".sheet")).to_contain_text(f"p50 ITL {format_ms(report['itl_ms']['p50'])}")


def test_the_real_server_lists_the_flag_of_every_knob():
    command = parse_command(vllm_command())[0]
    flags = installed_flags(VLLM, list(command.argv), os.environ | command.env, lambda: False)
    assert {knob.flag for knob in VLLM.knobs} <= flags


def test_the_real_server_reads_our_config_file(server):
    assert discover(server).settings.items() >= FILED_KNOBS.items()


def test_our_flag_makes_limits_exact_on_the_real_server_and_keeps_its_other_bounds(server):
    _, cursor = advance(Cursor(), scrape(server, VLLM.metrics, "smol"), now_s=1000, interval_s=15)
    headers = server.request_headers()
    httpx.post(f"{server.url}/v1/chat/completions", json=ASKED, headers=headers, timeout=300, trust_env=False)
    reading = scrape(server, VLLM.metrics, "smol")
    tally, bounds = advance(cursor, reading, now_s=1015, interval_s=15)[0], shared_bounds(reading.series.values())
    added = {key: {290} for key in bounds} | {"ttft": {0.45}, "itl": {0.03, 0.045}, "tpot": {0.03, 0.045}}
    assert bounds == {key: tuple(sorted({*usual, *added[key]})) for key, usual in VLLM.metrics.usual_bounds.items()}
    for each in UNUSUAL_LIMITS:
        count, surely, perhaps = tally[each.metric].lateness(each.limit_s)
        assert (count > 0, surely) == (True, perhaps)


def test_the_real_server_answers_as_itself_and_a_subtly_damaged_copy_differs(server, tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.quality.logprobs._USUAL_S", 0)  # The fewest texts, for the least time.
    reference = reference_answers(server, discover(server), Workload(), lambda: False)
    assert judge_answers(reference, server, discover(server), lambda: False)["verdict"] == "same"
    command = damaged_command(tmp_path, "noise", 0.03)
    check_same_tokeniser({"reference": server, "copy": parse_command(command)[0]})
    with started(command) as damaged:
        quality = judge_answers(reference, damaged, discover(damaged), lambda: False)
    replies = quality["replies"]
    assert (quality["verdict"], replies["kl"] < 0.05, 0.85 < replies["same_top"] < 0.99) == ("differs", True, True)
    assert replies["tokens"] == sum(len(each.steps) for each in reference.replies[: replies["texts"]])


def test_live_knobs_change_the_real_server_under_load_and_lapse_when_it_is_idle(server):
    count, done = partial(metric_at, server.url), threading.Event()
    client = httpx.Client(base_url=server.url, headers=server.request_headers(), timeout=300, trust_env=False)
    asked = {"model": "smol", "prompt": "one two three " * 5, "temperature": 0, "max_tokens": 6, "ignore_eos": True}

    def status(**fields):
        return client.post("/v1/completions", json=asked | fields).status_code

    def user(_):
        return {status() for _ in iter(done.is_set, True)}

    def tokens_per_draft():
        names = ("spec_decode_num_draft_tokens_total", "spec_decode_num_drafts_total")
        before = list(map(count, names))
        assert status() == 200
        return (count(names[0]) - before[0]) / (count(names[1]) - before[1])

    with client, ThreadPoolExecutor(5) as users:
        statuses = users.map(user, range(5))
        try:
            wait_for(lambda: count("num_requests_running") == 5, 120)
            with holding(server, {"max_num_seqs": 2}):
                wait_for(lambda: (count("num_requests_running"), count("num_requests_waiting")) == (2, 3), 120)
            wait_for(lambda: count("num_requests_running") == 5, 120)
        finally:
            done.set()
        assert set().union(*statuses) == {200}

        with holding(server, {"spec_width": 1, "max_num_queued_reqs": 1}):
            assert (tokens_per_draft(), status(n=2, temperature=1)) == (1, 503)
        assert tokens_per_draft() > 1
        set_live(server, {"max_num_queued_reqs": 1}, ttl_s=1)
        wait_for(lambda: status(n=2, temperature=1, max_tokens=1) == 200, 20)


def test_the_official_client_gets_through_the_gateway_what_the_real_server_gives(server):
    count = partial(metric_at, server.url)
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

        with httpx.Client(base_url=gateway.url, headers={"x-api-key": "sk-caller"}, timeout=300) as anthropic:
            message = anthropic.post("/v1/messages", json=ASKED).json()
            assert message["content"][0]["text"] == text
            assert "event: message_stop" in anthropic.post("/v1/messages", json=ASKED | {"stream": True}).text
            counted = anthropic.post("/v1/messages/count_tokens", json=ASKED).json()
            assert counted["input_tokens"] == expected.usage.prompt_tokens
            assert anthropic.post("/tokenize", json={"prompt": "One, two"}).json()["count"] == 3
            assert anthropic.post("/reset_prefix_cache").status_code == 404

        before = count("generation_tokens_total")
        long = ASKED | {"max_tokens": 400, "extra_body": {"ignore_eos": True}}
        with client.chat.completions.create(**long, stream=True) as stream:
            next(stream)
            wait_for(lambda: count("num_requests_running") == 1)
        wait_for(lambda: count("num_requests_running") == 0, 300)
        assert count("generation_tokens_total") - before < 200
        gateway.terminate()
        records = [json.loads(line) for line in gateway.communicate(timeout=30)[0].splitlines()]
    assert [each["status"] for each in records] == ["ok", "ok", "ok", "http_400", "ok", "ok", "cancelled"]
    for name in ("ttft_s", "max_itl_s"):
        assert [number for number, each in enumerate(records[:6]) if each[name]] == [1, 2, 5]
    assert {each["context_tokens"] for each in records[:2] + records[4:6]} == {expected.usage.total_tokens}
    assert records[2]["output_tokens"] == events[-1].response.usage.output_tokens
