"""What every launcher promises."""

import hashlib
import pickle
import shlex
import subprocess
import sys
import time
import uuid
from dataclasses import dataclass
from types import SimpleNamespace

import httpx
import pytest

from benchmarks import vllm_plugin
from benchmarks.deadlines import Deadline
from benchmarks.engines.catalog import VLLM
from benchmarks.engines.command import parse_command
from benchmarks.errors import ServerFailed, Stopped
from benchmarks.launchers.address import steady_address
from benchmarks.launchers.base import Placement
from benchmarks.launchers.local import LocalLauncher
from benchmarks.launchers.settings import Docker
from tests.benchmarks.launchers import stub_server
from tests.benchmarks.launchers.stub_server import CRASHES, HANGS, STUB_SERVER
from tests.support.commands import wait_for
from tests.support.hosts import batch_size_at, deployment_host, never, processes_with, remote_host

KEY = "sk-hunter22"
REMOTE = [pytest.param(each, marks=pytest.mark.slow) for each in ("ssh", "docker", "kubernetes")]
REAL_CONTAINER = pytest.param("container", marks=[pytest.mark.slow, pytest.mark.containers])


@dataclass
class Rig:
    new_host: object
    recipe: tuple  # For another process to make one by.
    mark: str  # A word in the arguments of each of its servers.
    at_rest: int | None = None  # A Deployment goes back to its own settings, where other servers end.

    def servers(self, batch_size):
        """Without Docker's client, a container's init, or our own supervisor, whose arguments hold the server's."""
        found = processes_with(self.mark, str(batch_size))
        return [each for each in found if not {"-m", "--entrypoint", "--"} & set(each.info["cmdline"])]


@pytest.fixture(params=["local", *REMOTE, REAL_CONTAINER])
def rig(request, tmp_path):
    mark, address, made = uuid.uuid4().hex, steady_address(), []
    text = f"{STUB_SERVER} --served-model-name {mark} --api-key {KEY} --max-num-seqs 2"
    command, secrets = parse_command(text)
    placement = Placement(address, tmp_path, "persistent")
    if request.param == "local":
        options = {"engine": VLLM, "command": command, "secrets": secrets, "start_timeout_s": 60}
        make, options = LocalLauncher, options | {"placement": placement}
    elif request.param == "ssh":
        sshd = request.getfixturevalue("sshd")
        make, options = remote_host, {"text": text, "ssh": sshd.settings, "ssh_key": sshd.key, "placement": placement}
    elif request.param == "docker":
        request.getfixturevalue("docker_engine")
        make, options = remote_host, {"text": text, "docker": Docker(), "placement": placement}
    elif request.param == "container":
        podman, image = request.getfixturevalue("containers"), request.getfixturevalue("image")
        docker = Docker(image=image, gpus="none", cache="", mounts=stub_server.__file__)
        text = text.replace(shlex.quote(sys.executable), "python", 1)
        make, options = remote_host, {"text": text, "docker": docker, "placement": placement}
    else:
        program, *args = shlex.split(text)
        deployment = request.getfixturevalue("deploy")({"command": [program], "args": args}).once_serving()
        access = SimpleNamespace(url=deployment.url, settings=deployment.settings, kubeconfig=deployment.kubeconfig)
        make, options = deployment_host, {"deployment": access, "command": command}

    def new_host(**changes):
        made.append(make(**options | changes))
        return made[-1]

    yield Rig(new_host, (make, options), mark, 2 if request.param == "kubernetes" else None)
    for host in made:
        host.stop()
    made[-1].retire()
    if request.param == "container":
        wait_for(lambda: not podman.containers())


def test_a_trial_replaces_the_one_before_and_stop_leaves_things_as_they_were(rig):
    host = rig.new_host()
    assert batch_size_at(host.start({"max_num_seqs": 3}, never).url, KEY) == 3
    endpoint = host.start({"max_num_seqs": 5}, never)
    assert (batch_size_at(endpoint.url, KEY), endpoint.api_key, host.death()) == (5, KEY, None)
    assert (len(rig.servers(3)), len(rig.servers(5))) == (0, 1)
    wait_for(lambda: "Serving on http://" in host.log_tail())
    assert host.examine(never)
    assert host.death() is None
    host.stop()
    assert (rig.servers(5), batch_size_at(endpoint.url, KEY)) == ([], rig.at_rest)


def test_a_live_trial_gets_the_plugin_and_its_token_and_no_argument_holds_that(rig):
    host = rig.new_host()
    endpoint = host.start({}, never, live=True)

    seen = httpx.get(f"{endpoint.url}/plugins", headers=endpoint.request_headers()).json()
    assert seen["plugins"] == {"tailtuner_live": vllm_plugin.register.__doc__}
    digest = hashlib.sha256(endpoint.live_token.encode()).hexdigest()
    given = {name: value for name, value in seen["env"].items() if name.startswith("TAILTUNER_LIVE")}
    is_readable = bool(rig.at_rest)  # A Deployment's variables are.
    expected = {"TAILTUNER_LIVE_TOKEN_SHA256": digest} if is_readable else {"TAILTUNER_LIVE_TOKEN": endpoint.live_token}
    assert given == expected
    assert not any(endpoint.live_token in str(each.info["cmdline"]) for each in processes_with())


def test_a_failed_start_gives_the_log_without_secrets_and_a_death_is_noticed(rig):
    host = rig.new_host()
    with pytest.raises(ServerFailed, match=r"(?s)status 1.*before it was ready.*ValueError: no room") as failure:
        host.start({"max_num_seqs": CRASHES}, never)
    assert KEY not in str(failure.value)
    host.start({"max_num_seqs": 3}, never)
    rig.servers(3)[0].kill()
    assert "Killed) while it was being measured" in str(wait_for(host.death))


def test_a_start_can_be_stopped_and_ends_at_its_timeout(rig):
    host = rig.new_host()
    with pytest.raises(Stopped):
        host.start({"max_num_seqs": HANGS}, lambda: bool(rig.servers(HANGS)))
    host.stop()
    assert not rig.servers(HANGS)
    with pytest.raises(ServerFailed, match="not ready after"):
        rig.new_host(start_timeout_s=0.5).start({"max_num_seqs": HANGS}, never)
    rig.new_host().start({}, never)
    assert not rig.servers(HANGS)


def test_a_persistent_server_outlives_its_launcher_and_is_restored_after_a_trial(rig):
    first = rig.new_host()
    url = first.serve({"max_num_seqs": 4}, never).url
    first.stop()
    server, host = rig.servers(4), rig.new_host(live_token="allowed-since")
    assert (host.serves({"max_num_seqs": 4}), host.serves({"max_num_seqs": 6})) == (True, False)
    assert (host.serve({"max_num_seqs": 4}, never).url, rig.servers(4)) == (url, server)
    host.start({"max_num_seqs": 6}, never)
    assert (rig.servers(4), host.serves({"max_num_seqs": 4})) == ([], False)
    assert (host.serve({"max_num_seqs": 4}, never).url, batch_size_at(url, KEY), rig.servers(6)) == (url, 4, [])
    host.retire()
    assert batch_size_at(url, KEY) == (rig.at_rest and 4)


def test_a_trial_ends_when_we_are_killed(rig, request):
    rig.new_host()
    code = "from tests.support.hosts import hold_a_trial; hold_a_trial()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], cwd=request.config.rootpath, **pipes) as worker:
        try:
            pickle.dump(rig.recipe, worker.stdin)
            worker.stdin.flush()
            assert worker.stdout.readline()
            assert rig.servers(3)
        finally:
            worker.kill()
    wait_for(lambda: not rig.servers(3), 20)


def test_a_trial_ends_when_the_lease_runs_out(rig):
    deadline, host = Deadline(time.monotonic() + 120), rig.new_host()
    with deadline.over_children():
        host.start({"max_num_seqs": 3}, never)
        deadline.move(time.monotonic() + 0.5)
        wait_for(lambda: not rig.servers(3), 20)
        with pytest.raises((Stopped, ServerFailed)):
            host.start({"max_num_seqs": 5}, never)
    assert not rig.servers(5)
