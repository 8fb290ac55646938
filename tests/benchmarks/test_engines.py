import json
import os
import subprocess
import sys

import pytest

from benchmarks.endpoint import Endpoint
from benchmarks.engines.catalog import ENGINES
from benchmarks.engines.command import parse_command
from benchmarks.engines.deployment import deployment_forms
from benchmarks.errors import BadInput
from benchmarks.http_client import control_client
from benchmarks.launchers.health import is_ready
from benchmarks.servers.discovery import discover
from benchmarks.servers.metrics import parse_metrics
from tests.support.scripted_server import whole_reply
from tuner.planning import usual_space

COMMANDS = {
    "vllm": "vllm serve m",
    "sglang": "sglang serve --model-path m",
    "tgi": "text-generation-launcher --model-id m -p 80",
    "triton": "python3 main.py --model-repository models",
    "llama.cpp": "llama-server -m m.gguf -np 2 -b 64",
    "mlx": "mlx_lm.server --model m --draft-model small",
}
VALUES = {"int": [3, 5], "float": [0.5, 0.7], "switch": [False, True], "text": ["fp8"]}


def command_of(name):
    return parse_command(COMMANDS[name])[0]


@pytest.mark.parametrize("name", ENGINES)
def test_every_knob_of_every_engine_reads_back_what_was_written(name):
    engine = ENGINES[name]
    command = engine.apply(command_of(name), {"spec_width": 2})
    for knob in engine.knobs:
        for value in VALUES[knob.kind]:
            command = knob.write(command, value)
            assert (knob.name, knob.read(command)) == (knob.name, value)
    flags = [flag for flag, _, _ in command.options()]
    assert len(flags) == len(set(flags))
    assert not engine.knobs_in(engine.apply(command, {"spec_width": 0})).get("spec_width")
    assert len(usual_space(engine)) >= 3


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "sglang",
            "sglang serve --model-path m --max-running-requests 8 --speculative-algorithm NGRAM "
            "--speculative-eagle-topk 1 --speculative-num-steps 3 --speculative-num-draft-tokens 4 "
            "--enable-metrics --host h --port 1 --api-key k",
        ),
        (
            "tgi",
            "API_KEY=k text-generation-launcher --model-id m --max-batch-size 8 --speculate 3 --hostname h --port 1",
        ),
        (
            "llama.cpp",
            "LLAMA_API_KEY=k llama-server -m m.gguf -b 64 --parallel 8 --spec-type ngram-simple "
            "--spec-ngram-simple-size-m 3 --metrics --host h --port 1",
        ),
        (
            "mlx",
            "mlx_lm.server --model m --draft-model small --decode-concurrency 8 --num-draft-tokens 3 --host h --port 1",
        ),
    ],
)
def test_our_knob_names_become_each_engine_s_flags(name, expected):
    command = ENGINES[name].apply(command_of(name), {"max_num_seqs": 8, "spec_width": 3})
    assert str(ENGINES[name].launchable(command, host="h", port=1, api_key="k")) == expected


def test_a_knob_that_an_engine_lacks_or_cannot_take_is_refused():
    with pytest.raises(BadInput, match="mlx has no knob called 'gpu_memory_utilization'"):
        ENGINES["mlx"].knob("gpu_memory_utilization")
    with pytest.raises(BadInput, match="Add --draft-model"):
        ENGINES["mlx"].apply(parse_command("mlx_lm.server --model m")[0], {"spec_width": 2})


def test_triton_gets_a_changed_copy_of_its_repository(tmp_path):
    (version := tmp_path / "models" / "llm" / "1").mkdir(parents=True)
    (version / "model.json").write_text(original := '{"model": "m", "max_num_seqs": 4}')
    (tmp_path / "main.py").write_text(
        "import sys; print(open(sys.argv[2] + '/llm/1/model.json').read(), *sys.argv[3:])"
    )
    triton = ENGINES["triton"]
    command = triton.apply(command_of("triton"), {"max_num_seqs": 16, "spec_width": 2})
    launch = triton.launchable(command, host="h", port=1)
    env = os.environ | launch.env | {"PATH": os.path.dirname(sys.executable)}  # noqa: PTH120
    settings, _, rest = subprocess.check_output(launch.argv, env=env, cwd=tmp_path, text=True).partition(" --host")
    ngram = {"method": "ngram", "prompt_lookup_min": 2, "prompt_lookup_max": 4, "num_speculative_tokens": 2}
    assert json.loads(settings) == {"model": "m", "max_num_seqs": 16, "speculative_config": ngram}
    assert (rest.split(), (version / "model.json").read_text()) == (["h", "--openai-port", "1"], original)
    assert deployment_forms(command, "triton")["command"].endswith("}\npython3 main.py --model-repository models")


@pytest.mark.parametrize(
    ("owner", "routes", "hint", "expected"),
    [
        ("sglang", {"/get_server_info": {"version": "1.0", "max_running_requests": 48}}, "", ("sglang", "1.0", "m")),
        ("m", {"/info": {"router": "text-generation-router", "version": "3.3"}}, "", ("tgi", "3.3", "m")),
        ("m", {"/info": {"router": "another"}}, "vllm", ("", "", "m")),
        ("Triton Inference Server", {}, "tgi", ("triton", "", "m")),
        ("a proxy", {}, "sglang", ("sglang", "", "m")),
        (None, {}, "mlx", ("mlx", "", "default_model")),
    ],
)
def test_an_attached_server_s_engine_is_recognised_where_it_can_be(serve, owner, routes, hint, expected):
    server = serve(routes=routes | {"/v1/models": {"data": [{"id": "m", "owned_by": owner}]}})
    found = discover(Endpoint(url=server.url), "", hint)
    assert (found.engine, found.version, found.model) == expected


@pytest.mark.parametrize("status", [404, 503])
def test_an_engine_that_is_healthy_while_it_loads_must_give_a_token(serve, status):
    loading = serve(lambda request: [whole_reply(status, {})], routes={"/health": {"status": "ok"}})
    with control_client(Endpoint(url=loading.url)) as client:
        assert (is_ready(client, ENGINES["tgi"]), is_ready(client, ENGINES["mlx"])) == (True, False)


def test_sglang_s_metrics_are_read_under_our_names():
    text = 'sglang:num_running_reqs{model_name="m"} 7\nsglang:token_usage{model_name="m"} 0.25\n'
    assert parse_metrics(text, "m") == {"running": 7, "kv_usage": 0.25}


@pytest.mark.shared_data
def test_real_scrapes_of_other_engines(shared):
    for path in ("captures/llama.cpp/metrics.http", "data/metrics/tgi.txt"):
        assert parse_metrics((shared / path).read_text()).items() >= {"running": 0, "waiting": 0}.items()
    assert parse_metrics((shared / "data/metrics/triton.txt").read_text()) == {}


def test_a_cap_in_vllms_command_is_the_knobs_real_value_and_goes_when_the_knob_is_set():
    vllm, command = ENGINES["vllm"], parse_command("vllm serve m --max-num-seqs 64 --max-num-active-seqs 8")[0]
    assert vllm.knobs_in(command)["max_num_seqs"] == 8
    assert vllm.apply(command, {"max_num_seqs": 8}) == command
    assert str(vllm.apply(command, {"max_num_seqs": 4})) == "vllm serve m --max-num-seqs 4"


@pytest.mark.parametrize("name", ["limit", "max_num_queued_reqs"])
def test_a_knob_that_was_declared_before_vllms_catalog_had_it_still_works(name):
    engine = ENGINES["vllm"].with_declared([f"{name}=--max-num-queued-reqs"])
    assert str(engine.apply(command_of("vllm"), {name: 3})) == "vllm serve m --max-num-queued-reqs 3"
