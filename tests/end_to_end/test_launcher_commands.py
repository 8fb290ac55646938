"""Studies, rollouts and schedules through each launcher, from the command line."""

import shlex
import uuid

import pytest

from benchmarks.launchers.local import LocalDaemon
from tests.support.commands import wait_for
from tests.support.faulty_emulator import CRASHES, FAULTY_EMULATOR
from tests.support.hosts import LIVE_TOKEN, batch_size_at, live_batch_size_at, processes_with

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


def roll_out_live(tailtuner, seqs):
    """One request at a time, so that the batch size cannot make it worse."""
    load = "--slo e2e:p50<=30s --concurrency 1 --output-tokens 2 --requests 12 --warmup 0"
    rollout = tailtuner.json(f"rollout --target gpu --set max_num_seqs={seqs} {load}", statuses=[0, 98, 99])
    if rollout["outcome"] == "rolled_back":  # Noise can decide.
        setting = tailtuner.json("target history gpu")["settings"][1]["setting"]
        return tailtuner.json(f"rollout --target gpu --return-to {setting}")
    return rollout


def test_live_knobs_outlast_a_closed_tunnel_with_no_restart(sshd, tailtuner):
    command = f"{FAULTY_EMULATOR} --max-num-seqs 9 --served-model-name {(mark := uuid.uuid4().hex)}"
    tailtuner.json(f"target add gpu --live-rollouts --live-token {LIVE_TOKEN} {sshd.flags} --launch", command)
    rollout, server = roll_out_live(tailtuner, 4), processes_with(mark)
    LocalDaemon(next(tailtuner.home.glob("servers/*"))).end()
    tailtuner.json("target restore gpu")
    assert (rollout["live"], live_batch_size_at(rollout["url"]), processes_with(mark)) == (True, 4, server)
    run = tailtuner.json(f"bench --target gpu {LOAD}", statuses=[0, 98])
    assert (run["server"]["settings"]["max_num_seqs"], processes_with(mark)) == (4, server)
    tailtuner.json("target stop gpu")


def test_a_deployment_gets_the_plugin_by_one_restart_and_keeps_live_knobs_in_new_pods(deploy, tailtuner):
    deployment = deploy({"args": ["demo", "--max-num-seqs", "2"]}, gpus=2).once_serving()
    tailtuner.json(f"target add gpu --live-rollouts --live-token {LIVE_TOKEN} {deployment.flags}")
    assert "no /tailtuner/knobs" in str(tailtuner.json("target test gpu")["findings"])
    roll_out_live(tailtuner, 9)
    container, pods = deployment.container, set(deployment.pods)
    assert "--max-num-seqs 4" in roll_out_live(tailtuner, 4)["reason"]
    assert (live_batch_size_at(deployment.url), deployment.container, set(deployment.pods)) == (4, container, pods)

    deployment.evict()
    wait_for(lambda: live_batch_size_at(deployment.url) == 9, 60)
    tailtuner.json("target restore gpu")
    assert (live_batch_size_at(deployment.url), deployment.container) == (4, container)
    deployment.change({"spec": {"replicas": 2}})
    tailtuner.json("target restore gpu")
    assert deployment.container["args"][-2:] == ["--max-num-seqs", "4"]


def test_a_deployment_that_is_not_stored_is_restored_after_a_run_and_after_a_killed_study(deploy, tailtuner):
    deployment = deploy({"args": ["demo", "--max-num-seqs", "2"]}).once_serving()
    before = deployment.container
    run = tailtuner.json(f"bench {LOAD} {deployment.flags} --set max_num_seqs=5 --allow-restart", statuses=[0, 98])
    assert (run["server"]["settings"]["max_num_seqs"], deployment.container) == (5, before)
    study = tailtuner.start(f"{STUDY} {deployment.flags} --allow-restart")
    wait_for(lambda: deployment.container != before, 60)
    study.kill()
    wait_for(lambda: deployment.container == before)
