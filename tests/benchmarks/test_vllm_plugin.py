"""How the plug-in reaches a server, and which knobs it offers there. test_real_vllm.py has it in a real one."""

import asyncio
import json
import os
import subprocess
import sys
from concurrent.futures import Future
from types import SimpleNamespace
from unittest import mock

import httpx
import pytest

from benchmarks import vllm_plugin
from benchmarks.engines.catalog import SGLANG, VLLM
from benchmarks.engines.command import Command
from benchmarks.launchers.plugin import with_plugin
from console.cli.main import run

SHOW = """
import importlib.metadata, json, os
plugins = importlib.metadata.entry_points(group="vllm.general_plugins")
print(json.dumps([[each.load().__name__ for each in plugins], dict(os.environ)]))
"""


def plugins_and_variables(command):
    return json.loads(subprocess.run(command.argv, env=command.env, capture_output=True, check=True).stdout)


def launched(engine=VLLM, **env):
    return plugins_and_variables(with_plugin(engine, Command((sys.executable, "-c", SHOW), env), "hush"))


def test_the_plugin_is_added_to_the_users_own_paths_and_plugins(tmp_path):
    plugins, env = launched(HOME=str(tmp_path / "a b"), PYTHONPATH="/own", VLLM_PLUGINS="own")
    assert (plugins, env["VLLM_PLUGINS"], env["TAILTUNER_LIVE_TOKEN"]) == (["register"], "own,tailtuner_live", "hush")
    assert env["PYTHONPATH"].startswith(f"/own:{tmp_path}/a b/.cache/vllm/")
    assert "VLLM_PLUGINS" not in launched(HOME=str(tmp_path))[1]


def test_a_server_starts_where_the_plugin_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    assert launched(VLLM_CACHE_ROOT=str(tmp_path / "file"))[0] == []


def test_another_engine_gets_only_the_token():
    assert with_plugin(SGLANG, Command(("sglang",)), "hush") == Command(("sglang",), {"TAILTUNER_LIVE_TOKEN": "hush"})


def test_the_command_writes_a_folder_that_vllm_would_load(tmp_path):
    assert run(["plugin", str(tmp_path / "new")]) == 0
    plugins, _ = plugins_and_variables(Command((sys.executable, "-c", SHOW), {"PYTHONPATH": f"{tmp_path}/new"}))
    assert plugins == ["register"]
    assert run(["plugin", str(tmp_path / "new/tailtuner_live.py")]) == 2


def engine_core(*, method="ngram", ranks=1, is_v2=False, has_full_graphs=True, is_chunked=True, module="scheduler"):
    """With the attributes of vLLM 0.32 that the plug-in reads."""
    unset = ("max_num_active_seqs", "max_num_scheduled_tokens", *vllm_plugin.ADMISSION_KNOBS)
    batch = SimpleNamespace(
        **dict.fromkeys(unset),
        max_num_seqs=128,
        max_num_batched_tokens=2048,
        long_prefill_token_threshold=0,
        enable_chunked_prefill=is_chunked,
        disable_chunked_mm_input=False,
    )
    config = SimpleNamespace(
        scheduler_config=batch,
        num_speculative_tokens=3,
        use_v2_model_runner=is_v2,
        speculative_config=SimpleNamespace(
            method=method, num_speculative_tokens_per_batch_size=None, parallel_drafting=False
        ),
        compilation_config=SimpleNamespace(cudagraph_mode=SimpleNamespace(has_full_cudagraphs=lambda: has_full_graphs)),
        parallel_config=SimpleNamespace(data_parallel_size=ranks),
        model_config=SimpleNamespace(max_model_len=4096),
    )
    scheduler = type("Scheduler", (SimpleNamespace,), {"__module__": f"vllm.v1.core.sched.{module}"})(
        max_num_active_reqs=128, max_num_scheduled_tokens=2048, dynamic_sd_lookup=None, scheduler_config=batch
    )
    return SimpleNamespace(vllm_config=config, scheduler=scheduler)


@pytest.mark.parametrize(
    ("engine", "withheld"),
    [
        ({}, set()),
        ({"method": "eagle3", "has_full_graphs": False}, set()),
        ({"method": "eagle3"}, {"spec_width"}),
        ({"method": "suffix", "has_full_graphs": False}, {"spec_width"}),
        ({"is_v2": True}, {"spec_width"}),
        ({"ranks": 2}, {"spec_width"}),
        ({"is_chunked": False}, {"max_num_batched_tokens", "long_prefill_token_threshold"}),
    ],
)
def test_only_safe_knobs_are_offered(engine, withheld):
    state = vllm_plugin._engine_exchange(engine_core(**engine), {}, None)
    assert state["knobs"].keys() - state["limits"].keys() == withheld


def test_nothing_is_offered_with_another_scheduler_or_another_version():
    own = vllm_plugin._engine_exchange(engine_core(module="mine"), {}, None)
    assert (own["limits"], own["knobs"]["max_num_seqs"]) == ({}, 128)
    assert "a scheduler of its own" in own["problem"]

    del (older := engine_core()).scheduler.max_num_active_reqs
    state = vllm_plugin._engine_exchange(older, {}, None)
    assert (state["limits"], state["knobs"]) == ({}, {"max_num_seqs": 128, "max_num_batched_tokens": 2048})
    assert "does not fit this version" in state["problem"]


def test_every_api_process_follows_a_change_of_admission_and_its_lapse():
    core, methods = engine_core(), {"tailtuner_exchange": "_engine_exchange", "tailtuner_watch": "_engine_watch"}

    async def call_utility_all_async(method, *arguments):
        answer = getattr(vllm_plugin, methods[method])(core, *arguments)
        return [await asyncio.wrap_future(answer) if isinstance(answer, Future) else answer]

    async def started_process():
        state, config = SimpleNamespace(), SimpleNamespace(max_num_queued_reqs=None)
        process = vllm_plugin._ApiProcess(lambda *_: asyncio.sleep(0), state)
        engines = SimpleNamespace(call_utility_all_async=call_utility_all_async)
        state.engine_client = SimpleNamespace(engine_core=engines, scheduler_config=config)
        await process({"type": "lifespan"}, None, None)
        return process, config

    async def limits_seen():
        (first, _), (_other, config) = await started_process(), await started_process()
        async with httpx.AsyncClient(transport=httpx.ASGITransport(first), base_url="http://server") as client:
            change = {"knobs": {"max_num_queued_reqs": 5}, "ttl_s": 0.1}
            await client.put(vllm_plugin.ROUTE, json=change, headers={"authorization": "Bearer hush"})
        seen = []
        for pause_s in (0.01, 0.3):
            await asyncio.sleep(pause_s)
            seen.append(config.max_num_queued_reqs)
        return seen

    with mock.patch.dict(os.environ, TAILTUNER_LIVE_TOKEN="hush"):
        assert asyncio.run(limits_seen()) == [5, None]
