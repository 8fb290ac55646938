import asyncio

import httpx
import pytest

from emulator.live_engine import LiveEngine
from emulator.main import main
from tests.support.commands import wait_for
from tests.support.emulators import running_emulator
from tests.support.measuring import measured
from tests.support.metered_server import reading_of
from tuner.engine.profiles import PROFILES, EngineSettings
from tuner.engine.scheduler import Scheduler, Sequence


def test_it_answers_without_streaming_too(emulator_url):
    reply = httpx.post(f"{emulator_url}/v1/completions", json={"prompt": "a b c", "max_tokens": 2}).json()
    assert (reply["choices"][0]["text"], reply["usage"]["total_tokens"]) == (" word word", 5)


def usage_of(url, messages, **fields):
    reply = httpx.post(f"{url}/v1/chat/completions", json={"messages": messages, "max_tokens": 1} | fields).json()
    return reply["choices"][0]["message"], reply["usage"]


def test_a_later_turn_hits_the_prompt_and_the_reply_before_it_unless_its_salt_differs(emulator_url):
    asked = [{"role": "system", "content": "Be brief. " * 10}, {"role": "user", "content": "Why hit? " * 10}]
    reply, first = usage_of(emulator_url, asked, max_tokens=40, cache_salt="ours")
    again = [*asked, reply, {"role": "user", "content": "And then?"}]
    later = [usage_of(emulator_url, again, cache_salt=salt)[1] for salt in ("ours", "theirs")]
    assert [each["prompt_tokens_details"]["cached_tokens"] for each in (first, *later)] == [0, 80, 0]
    assert 'vllm:cache_config_info{block_size="16"} 1.0' in httpx.get(f"{emulator_url}/metrics").text


def test_tools_their_calls_and_parts_count_as_tokens(emulator_url):
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    parts = [{"type": "text", "text": "What is it?"}, {"type": "image_url", "image_url": {"url": "data:,"}}]
    messages = [
        {"role": "user", "content": parts},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "A cat."},
    ]
    tools = [{"type": "function", "function": {"name": "look"}}]
    assert usage_of(emulator_url, messages, tools=tools)[1]["prompt_tokens"] == 2 + 5 + (2 + 8) + (2 + 9) + (2 + 2)


def test_every_gap_is_in_the_inter_token_histogram():
    async def reading_after_a_reply():
        engine = LiveEngine(Scheduler(PROFILES["demo"], EngineSettings()))
        output = engine.submit(Sequence(10, 5))
        while output.tokens < 5:
            await asyncio.sleep(0.005)
        return reading_of(engine.metrics.text().decode())

    series = asyncio.run(reading_after_a_reply()).series.values()
    assert [each.cumulative[-1] for each in series if each.key == "itl"] == [4]


def test_it_refuses_what_vllm_refuses(emulator_url, monkeypatch):
    bodies = [{"model": "other"}, {"max_tokens": 9999}, {"max_tokens": "many"}]
    assert [httpx.post(f"{emulator_url}/v1/completions", json=body).status_code for body in bodies] == [404, 400, 400]
    monkeypatch.setattr("sys.argv", ["emulator", "serve", "--max-num-seqs", "64", "--max-num-batched-tokens", "32"])
    with pytest.raises(SystemExit, match="must be at least max_num_seqs"):  # A message gives status 1.
        main()


def test_its_runs_are_labelled_simulated_even_by_url(emulator_url):
    assert measured(emulator_url, concurrency=1, requests=2)[0]["source"] == "simulated"


def test_a_request_is_running_until_it_is_in_the_histograms():
    async def counts_in_its_last_step():
        engine = LiveEngine(Scheduler(PROFILES["demo"], EngineSettings()))
        output = engine.submit(Sequence(10, 2, ()))
        await output.changed.wait()
        return reading_of(engine.metrics.text().decode())

    reading = asyncio.run(counts_in_its_last_step())
    finished = sum(each.cumulative[-1] for each in reading.series.values() if each.key == "e2e")
    assert (reading.gauges["running"], finished) == (1, 0)


def test_a_client_that_leaves_frees_its_place_and_is_counted_as_vllm_counts_it():
    with running_emulator() as url:
        with httpx.stream("POST", f"{url}/v1/completions", json={"max_tokens": 8000, "stream": True}) as response:
            lines = response.iter_lines()
            next(lines)
            assert "vllm:num_requests_running 1.0" in httpx.get(f"{url}/metrics").text
        wait_for(lambda: "vllm:num_requests_running 0.0" in httpx.get(f"{url}/metrics").text, timeout_s=10)
        httpx.post(f"{url}/v1/completions", json={"max_tokens": 99999})
        reading = reading_of(httpx.get(f"{url}/metrics").text)
        assert list(reading.counts.values()) == [
            {"running": 0, "waiting": 0, "started": 1, "answered": 1, "rejected": 1}
            | {"preemptions": 0, "prefix_hits": 0, "prefix_queries": 1}
        ]
        assert {each.key for each in reading.series.values() if each.cumulative[-1]} - {"itl"} == {"ttft"}
