"""The Docker launcher, with the emulator in our image as its server. See also the launchers' test_contract.py."""

import socket
import uuid

import pytest

from benchmarks.errors import ServerDisturbed
from benchmarks.launchers.settings import Docker
from tests.support.commands import living, wait_for
from tests.support.emulators import EMULATOR
from tests.support.hosts import batch_size_at, never, processes_with, remote_host

pytestmark = [pytest.mark.slow, pytest.mark.containers]

LOAD = "--slo e2e:p50<=30s --concurrency 4 --output-tokens 4 --requests 12 --warmup 0"


@pytest.fixture
def target(containers, image, tailtuner, tmp_path):
    flags = f"--docker {image} --docker-gpus none --docker-shm-size 64m --docker-cache {tmp_path}/models"
    tailtuner.json(f"target add gpu {flags} --launch '{EMULATOR} --max-num-seqs 2'")
    return "gpu"


@pytest.mark.parametrize(("live", "starts"), [("off", 2), ("on", 1)])
def test_a_study_sets_knobs_and_leaves_no_container(target, tailtuner, containers, live, starts):
    knobs = f"--strategy grid --knob max_num_seqs=3,4 --start max_num_seqs=4 --live {live}"
    study = tailtuner.json(f"tune --target {target} {knobs} {LOAD}", statuses=[0, 98])
    assert [each["report"]["server"]["settings"]["max_num_seqs"] for each in study["trials"]] == [4, 3]
    assert (study["restarts"], containers.containers()) == (starts, [])


def test_a_rollout_that_fails_to_start_shows_the_log_and_the_old_settings_serve_again(target, tailtuner, containers):
    assert any("is there." in finding for finding in tailtuner.json(f"target test {target}")["findings"])
    broken = f"--launch '{EMULATOR} --max-num-seqs many'"
    failed = tailtuner.json(f"rollout --target {target} {broken} {LOAD}", statuses=[99])
    assert "'many'" in failed["reason"]
    assert (batch_size_at(failed["url"]), len(containers.containers())) == (2, 1)

    assert tailtuner.run(f"target stop {target}").returncode == 0
    assert (batch_size_at(failed["url"]), containers.containers()) == (None, [])


def test_an_image_that_cannot_be_pulled_is_not_blamed_on_the_knobs(containers):
    with socket.socket() as registry:
        registry.bind(("127.0.0.1", 0))  # It does not listen.
        docker = Docker(image=f"127.0.0.1:{registry.getsockname()[1]}/absent:1", gpus="none", cache="")
        with pytest.raises(ServerDisturbed, match=r"(?s)Docker could not run the container.*absent"):
            remote_host(EMULATOR, docker=docker).start({}, never)
    assert containers.containers() == []


def test_a_stray_container_is_removed_before_the_next_start_and_anothers_is_left(containers, image):
    mine, docker = uuid.uuid4().hex, Docker(image=image, gpus="none", cache="")
    first, second, other = (remote_host(EMULATOR, docker=docker, trial_slot=slot) for slot in (mine, mine, "other"))
    try:
        stray_url, other_url = (host.start({"max_num_seqs": 3}, never).url for host in (first, other))
        (client,) = processes_with(f"tailtuner-{mine}", "--entrypoint")
        client.parent().kill()
        client.kill()
        wait_for(lambda: not living([client]))
        assert batch_size_at(stray_url) == 3
        url = second.start({"max_num_seqs": 5}, never).url
        assert [batch_size_at(each) for each in (stray_url, other_url, url)] == [None, 3, 5]
    finally:
        for host in (first, second, other):
            host.stop()
    assert containers.containers() == []
