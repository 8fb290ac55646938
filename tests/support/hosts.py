"""Launchers on the machines of `launcher_fixtures.py`, and ways to look at their servers."""

import contextlib
import pickle
import sys

import httpx
import psutil

from benchmarks.endpoint import Endpoint
from benchmarks.engines.catalog import VLLM
from benchmarks.engines.command import parse_command
from benchmarks.launchers.kubernetes.cluster import Cluster
from benchmarks.launchers.kubernetes.launcher import KubernetesLauncher, read_launch
from benchmarks.launchers.remote import RemoteLauncher
from benchmarks.launchers.settings import LauncherSettings
from benchmarks.live_knobs import read_live
from tests.support.faulty_emulator import FAULTY_EMULATOR

LIVE_TOKEN = "for-the-test"


def never():
    return False


def remote_host(text=FAULTY_EMULATOR, *, sshd=None, docker=None, **options):
    command, secrets = parse_command(text)
    usual = {"engine": VLLM, "ssh_key": sshd.key if sshd else "", "start_timeout_s": 60, "trial_slot": "trial"}
    settings = LauncherSettings(ssh=options.pop("ssh", sshd and sshd.settings), docker=docker)
    return RemoteLauncher(settings, command=command, secrets=secrets, **(usual | options))


def deployment_host(deployment, **options):
    usual = {"engine": VLLM, "endpoint": Endpoint(url=deployment.url), "start_timeout_s": 60, "may_restart": True}
    cluster, options = Cluster(deployment.settings, deployment.kubeconfig), usual | options
    return KubernetesLauncher(cluster, **({"command": read_launch(cluster, options["engine"]).command} | options))


def hold_a_trial():
    """In a process of its own, until that is killed."""
    make, options = pickle.load(sys.stdin.buffer)
    print((host := make(**options)).start({"max_num_seqs": 3}, never), flush=True)
    sys.stdin.read()
    host.stop()


def batch_size_at(url, api_key=""):
    """None if nothing answers."""
    with contextlib.suppress(httpx.TransportError):
        answer = httpx.get(f"{url}/server_info", headers={"authorization": f"Bearer {api_key or 'none'}"})
        return answer.json()["vllm_config"]["scheduler_config"]["max_num_seqs"]


def live_batch_size_at(url):
    """Of a server whose token is LIVE_TOKEN."""
    return read_live(Endpoint(url=url, live_token=LIVE_TOKEN)).knobs.get("max_num_seqs")


def processes_with(*words):
    return [each for each in psutil.process_iter(["cmdline"]) if set(words) <= set(each.info["cmdline"] or ())]
