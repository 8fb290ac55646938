"""Studies, rollouts and schedules through each launcher, from the command line."""

import shlex

import pytest

from tests.support.commands import wait_for
from tests.support.faulty_emulator import CRASHES, FAULTY_EMULATOR
from tests.support.hosts import batch_size_at

pytestmark = pytest.mark.slow

LOAD = "--slo e2e:p50<=30s --concurrency 4 --output-tokens 4 --requests 12 --warmup 0"
STUDY = f"tune --strategy grid --knob max_num_seqs=3,4 --start max_num_seqs=3 {LOAD}"


@pytest.fixture(params=["ssh", "docker over ssh", "kubernetes"])
def flags(request):
    command = f"{FAULTY_EMULATOR} --max-num-seqs 2"
    if request.param == "kubernetes":
        return request.getfixturevalue("deploy")({"command": shlex.split(command)}).once_serving().flags
    sshd = request.getfixturevalue("sshd" if request.param == "ssh" else "docker_sshd")
    return f"{sshd.flags} {'--docker' * (request.param != 'ssh')} --launch {shlex.quote(command)}"


@pytest.mark.timeout(600)
def test_a_target_is_tested_rolled_out_tuned_on_a_schedule_and_rolled_back(flags, tailtuner):
    assert tailtuner.json(f"target add gpu {flags}")["launcher"]["format"] == 1
    assert tailtuner.json("target test gpu")["findings"]
    rollout = tailtuner.json(f"rollout --target gpu --set max_num_seqs=8 {LOAD}", statuses=[0, 99])  # Noise can decide.
    url, in_force = rollout["url"], 8 if rollout["outcome"] == "promoted" else 2
    assert batch_size_at(url) == in_force

    assert (
        tailtuner.run(f"schedule add nightly --cron '0 3 1 1 *' -- {STUDY} --target gpu --allow-restart").returncode
        == 0
    )
    study = tailtuner.json("schedule run nightly", statuses=[0, 98])["study"]
    trials = tailtuner.json(f"tune --resume {study}", statuses=[0, 98])["trials"]
    assert [each["report"]["server"]["settings"]["max_num_seqs"] for each in trials] == [3, 4]
    assert batch_size_at(url) == in_force

    failed = tailtuner.json(f"rollout --target gpu --set max_num_seqs={CRASHES} {LOAD}", statuses=[99])
    assert ("no room" in failed["reason"], failed["url"], batch_size_at(url)) == (True, url, in_force)
    is_deployment = "--kubernetes" in flags
    assert tailtuner.run("target stop gpu").returncode == (2 if is_deployment else 0)
    assert batch_size_at(url) == (in_force if is_deployment else None)


def test_a_deployment_that_is_not_stored_is_restored_after_a_run_and_after_a_killed_study(deploy, tailtuner):
    deployment = deploy({"args": ["demo", "--max-num-seqs", "2"]}).once_serving()
    before = deployment.container
    run = tailtuner.json(f"bench {LOAD} {deployment.flags} --set max_num_seqs=5 --allow-restart", statuses=[0, 98])
    assert (run["server"]["settings"]["max_num_seqs"], deployment.container) == (5, before)
    study = tailtuner.start(f"{STUDY} {deployment.flags} --allow-restart")
    wait_for(lambda: deployment.container != before, 60)
    study.kill()
    wait_for(lambda: deployment.container == before)
