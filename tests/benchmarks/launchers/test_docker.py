"""Docker's real client turns our flags into the Engine API's request. No engine runs: see `docker_engine.py`."""

import uuid

import pytest

from benchmarks.errors import CannotMeasure
from benchmarks.launchers.settings import Docker
from tests.benchmarks.launchers.stub_server import STUB_SERVER
from tests.support.commands import living, wait_for
from tests.support.hosts import batch_size_at, never, processes_with, remote_host


@pytest.mark.slow
def test_over_ssh_it_asks_for_gpus_memory_and_the_cache_and_keeps_secrets_out_of_arguments(docker_engine, docker_sshd):
    docker = Docker(image="vllm/vllm-openai:v0.11.0", gpus="0,1", shm_size="2g", mounts="~/models, /data/x:/x")
    text, slot = f"HF_TOKEN=hf_hunter22 HOME=/inside {STUB_SERVER} --tokenizer ~/models/t", uuid.uuid4().hex
    host = remote_host(text, sshd=docker_sshd, docker=docker, trial_slot=slot)
    try:
        assert batch_size_at(host.start({"max_num_seqs": 3}, never).url) == 3
        (config,) = (each.config for each in docker_engine.containers.values())
        (client,) = processes_with(f"tailtuner-{slot}", "--gpus")
        assert "hunter22" not in " ".join(client.cmdline())
        assert "first start pulls it" in host.examine(never)[-1]
    finally:
        host.stop()
    limits, port = config["HostConfig"], config["Cmd"][-1]
    assert (config["Image"], config["Labels"]) == (docker.image, {"tailtuner.slot": slot})
    assert {"HF_TOKEN=hf_hunter22", "HOME=/inside"} <= set(config["Env"])
    assert [(each["DeviceIDs"], each["Capabilities"]) for each in limits["DeviceRequests"]] == [(["0", "1"], [["gpu"]])]
    models = f"{docker_sshd.folder}/.cache/huggingface:/root/.cache/huggingface"
    assert sorted(limits["Binds"]) == [models, "tailtuner-vllm-cache:/root/.cache/vllm"]
    mounts = [(each["Source"], each["Target"], each["ReadOnly"]) for each in limits["Mounts"]]
    assert mounts == [(f"{docker_sshd.folder}/models", "/root/models", True), ("/data/x", "/x", True)]
    assert "/root/models/t" in config["Cmd"]
    assert limits["PortBindings"] == {f"{port}/tcp": [{"HostIp": "127.0.0.1", "HostPort": port}]}
    assert (limits["ShmSize"], docker_engine.containers) == (2 * 2**30, {})


@pytest.mark.slow
def test_a_stray_container_is_found_by_its_label_and_anothers_is_left(docker_engine):
    mine = uuid.uuid4().hex
    first, second, other = (
        remote_host(STUB_SERVER, docker=Docker(), trial_slot=slot) for slot in (mine, mine, "other")
    )
    try:
        first.start({}, never)
        (stray,) = docker_engine.containers
        other.start({}, never)
        (client,) = processes_with(f"tailtuner-{mine}", "--gpus")
        client.parent().kill()
        client.kill()
        wait_for(lambda: not living([client]))
        assert stray in docker_engine.containers
        second.start({}, never)
        assert (len(docker_engine.containers), stray in docker_engine.containers, other.death()) == (2, False, None)
        limits = next(iter(docker_engine.containers.values())).config["HostConfig"]
        assert (limits["IpcMode"], limits["DeviceRequests"][0]["Count"]) == ("host", -1)
    finally:
        for host in (first, second, other):
            host.stop()


def test_an_engine_that_is_not_running_is_named(docker_engine):
    (docker_engine.folder / "socket").unlink()
    with pytest.raises(CannotMeasure, match="Docker does not answer"):
        remote_host(docker=Docker()).examine(never)
