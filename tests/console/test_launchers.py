import re
from ipaddress import ip_network

import pytest
from msgspec.structs import replace

from benchmarks import addresses
from benchmarks.errors import BadInput
from benchmarks.launchers.settings import Docker, LauncherSettings, Ssh
from benchmarks.slo import parse_slo
from benchmarks.workloads.spec import Load
from console.accounts.roles import acting_as, command_line_actor
from console.audit.models import Entry
from console.core.secrets import Secrets
from console.jobs.services import execute
from console.rollouts.services import start_rollout
from console.runs.services import start_run
from console.settings_file.services import export_yaml, load_yaml
from console.targets.jobs import reconcile
from console.targets.models import Server, Target, Upkeep
from console.targets.requests import TargetRequest
from console.targets.selectors import endpoint_of
from console.targets.services import apply_request
from tests.console.test_targets import everything_stored, page_after_check
from tests.support.faulty_emulator import FAULTY_EMULATOR
from tests.support.hosts import batch_size_at, deployment_host, never
from tests.support.measuring import SHORT

FORM = {"name": "gpu", "start_timeout_s": 60}
SSH = {"ssh": {"host": "127.0.0.1"}}


def ssh_form(sshd):
    login = {"ssh": str(sshd.settings), "ssh_key": sshd.key.replace("\n", "\r\n")}
    return FORM | login | {"access": "ssh", "launch": FAULTY_EMULATOR, "ssh_host_key": sshd.host_key_file.read_text()}


def deployment_form(deployment):
    access = {"kubernetes": str(deployment.settings), "kubernetes_url": deployment.url}
    return FORM | access | {"access": "kubernetes", "kubeconfig": deployment.kubeconfig}


@acting_as(command_line_actor())
def managed(launcher, command="vllm serve m", *, target=None, **access):
    request = TargetRequest.of({"launch": command, "launcher": launcher, **access})
    apply_request(target := target or Target(name="gpu"), request)
    return target


def test_a_key_is_sealed_audited_kept_through_an_edit_and_enough_to_log_in(sshd, admin_client):
    admin_client.post("/targets/new/", ssh_form(sshd))
    target = Target.objects.get()
    admin_client.post(f"/targets/{target.pk}/edit/", ssh_form(sshd) | {"ssh_key": "", "gpu_count": 2})
    page = page_after_check(admin_client, target)
    assert "whose host key is the trusted one" in page
    assert "No server was started" in page
    refused = admin_client.post("/targets/new/", ssh_form(sshd)).text
    shown = page + refused + admin_client.get(f"/targets/{target.pk}/edit/").text
    assert sshd.key.splitlines()[2] not in everything_stored() + shown
    assert {"ssh_key", "launcher"} <= set(Entry.objects.filter(action="created", kind="target").get().changes)


def test_an_operator_can_edit_the_rest_but_not_the_launcher(operator_client):
    (target := managed(SSH)).save()
    form = FORM | {"access": "ssh", "launch": "vllm serve m", "engine": "vllm"}
    operator_client.post(f"/targets/{target.pk}/edit/", form | {"ssh": "127.0.0.2", "gpu_count": 2})
    assert "Only an admin" in operator_client.post(f"/targets/{target.pk}/edit/", form | {"access": "managed"}).text
    target.refresh_from_db()
    assert (target.spec.launcher.ssh.host, target.gpu_count) == ("127.0.0.1", 2)
    for change in ({"launcher": {}}, {"ssh_key": ""}):
        with pytest.raises(BadInput, match="Only an admin"):
            apply_request(target, TargetRequest.of({"launch": "vllm serve m", **change}))


@pytest.mark.parametrize(
    ("launcher", "access", "said"),
    [
        ({"ssh": {"host": "-oProxyCommand=x"}}, {}, "a host's name"),
        ({"ssh": {"host": "gpu", "user": "me:hunter22"}}, {}, "not a user's name"),
        ({"ssh": {"host": "gpu", "host_key": "SHA256:abc"}}, {}, "host key cannot be read"),
        ({"ssh": {"host": "gpu", "prot": 22}}, {}, "unknown field `prot`"),
        ({"format": 2}, {}, "format 2"),
        (SSH, {"ssh_key": "hunter22"}, "SSH key cannot be read"),
        (SSH, {"command": "vllm serve m --hf-token hunter22"}, "Set a variable"),
        (SSH, {"target": Target(engine="sglang"), "api_key": "hunter22"}, "only in its arguments"),
        (SSH, {"target": Target(power_url="nvml")}, "runs elsewhere"),
        ({"ssh": {"host": "gpu", "direct": True}}, {"target": Target(serve_at="8000")}, "loopback"),
        ({"docker": {"image": "--privileged"}}, {}, "Give an image"),
        ({"docker": {"cache": "/:/host"}}, {}, "full path"),
        ({"kubernetes": {"namespace": "a", "deployment": "../b", "url": "x"}}, {}, "a name in Kubernetes"),
        (
            {"kubernetes": {"namespace": "a", "deployment": "b", "url": "x"}},
            {"kubeconfig": "token: [hunter22"},
            "kubeconfig cannot be read",
        ),
    ],
)
def test_bad_settings_get_their_cause(launcher, access, said):
    with pytest.raises(BadInput, match=said) as refusal:
        managed(launcher, **access)
    assert "hunter22" not in str(refusal.value)


def test_each_address_of_a_launcher_is_checked(monkeypatch):
    monkeypatch.setattr(addresses, "_FORBIDDEN_NETWORKS", [ip_network("127.0.0.2")])
    cluster = {"namespace": "a", "deployment": "b", "url": "http://127.0.0.1"}
    for launcher, access in [
        ({"ssh": {"host": "127.0.0.2"}}, {}),
        ({"kubernetes": cluster | {"url": "http://127.0.0.2"}}, {}),
        ({"kubernetes": cluster}, {"kubeconfig": "clusters: [{cluster: {server: 'https://127.0.0.2'}}]"}),
    ]:
        with pytest.raises(BadInput, match="never calls"):
            managed(launcher, **access)


def test_the_lease_names_the_remote_gpus_and_our_own_are_never_metered():
    here, pinned = managed({}).spec, managed({}, "CUDA_VISIBLE_DEVICES=1 vllm serve m").spec
    there = LauncherSettings(ssh=Ssh(host="gpu-1", user="me"))
    specs = [replace(pinned, launcher=there), replace(here, launcher=replace(there, docker=Docker(gpus="1")))]
    assert [(each.resource, each.meter) for each in specs] == [("gpu-1's GPUs 1", None)] * 2
    assert replace(here, launcher=LauncherSettings(docker=Docker())).resource == here.resource
    assert replace(specs[0], power_url="http://gpu-1:9400").meter.cuda_visible_devices is None


def test_the_settings_file_carries_a_launcher_and_not_its_key(sshd):
    launcher = LauncherSettings(ssh=replace(sshd.settings, direct=True), docker=Docker(gpus="0", cache=""))
    managed(launcher, ssh_key=sshd.key).save()
    with acting_as(command_line_actor()):
        text = export_yaml()
        Target.objects.all().delete()
        load_yaml(text, secrets={"TAILTUNER_SECRET_TARGET_GPU_SSH_KEY": sshd.key})
    target = Target.objects.get()
    assert (target.spec.launcher, Secrets.unseal(target.sealed_secrets).ssh_key) == (launcher, sshd.key)
    assert "PRIVATE KEY" not in text


@pytest.mark.slow
def test_a_deployment_is_serving_from_the_start_and_its_owners_have_the_last_word(deploy, admin_client):
    deployment = deploy({"args": ["demo", "--api-key", "sk-hunter22", "--max-num-seqs", "2"]}).once_serving()
    admin_client.post("/targets/new/", deployment_form(deployment))
    target = Target.objects.get()
    assert (target.spec.own_knobs["max_num_seqs"], target.server.url) == (2, deployment.url)
    assert endpoint_of(target).api_key == "sk-hunter22"
    page = page_after_check(admin_client, target)
    assert ("The role allows all" in page, "No server was started" in page) == (True, False)
    assert "hunter22" not in everything_stored() + page
    assert deployment.read()["metadata"]["generation"] == 1

    stale = start_run(target=target, slo=(), workload=SHORT, load=Load(concurrency=1, requests=2), created_by="test")
    deployment.set_args("demo", "--max-num-seqs", "9")
    execute(stale)
    stale.refresh_from_db()
    assert "have changed its arguments" in stale.error
    deployment.set_args("demo", "--max-num-seqs", "7")
    reconcile(target.pk)
    target.refresh_from_db()
    assert (target.spec.own_knobs["max_num_seqs"], Upkeep.objects.count()) == (7, 0)
    assert target.history.first().why == "The Deployment was changed by its owners"

    admin_client.post(f"/targets/{target.pk}/edit/", deployment_form(deployment) | {"kubeconfig": "", "gpu_count": 2})
    assert Target.objects.get().gpu_count == 2
    admin_client.post(f"/targets/{target.pk}/delete/")
    assert (Target.objects.count(), Server.objects.count(), deployment.container["args"][-1]) == (0, 0, "7")


@pytest.mark.slow
def test_a_trial_left_on_a_deployment_is_undone_and_under_gitops_a_rollout_gives_the_patch(deploy):
    deployment = deploy({"args": ["demo", "--max-num-seqs", "2"]}).once_serving()
    (target := managed(LauncherSettings(kubernetes=deployment.settings), "", kubeconfig=deployment.kubeconfig)).save()
    lost = deployment_host(deployment)
    lost.start({"max_num_seqs": 3}, never)
    lost._restorer.dismiss()
    lost._unwatched.set()
    reconcile(target.pk)
    execute(Upkeep.objects.get())
    assert (Upkeep.objects.get().state, batch_size_at(deployment.url)) == ("completed", 2)

    deployment.change({"metadata": {"annotations": {"argocd.argoproj.io/tracking-id": "apps"}}})
    guard = {"slo": parse_slo(["e2e:p50<=9s"]), "workload": SHORT, "load": Load(concurrency=1, requests=9)}
    execute(rollout := start_rollout(target=target, changes={"max_num_seqs": 4}, created_by="test", **guard))
    rollout.refresh_from_db()
    assert re.search(r"(?s)Argo CD owns.*kind: Deployment.*--max-num-seqs\s+- '4'", rollout.error)
    assert (rollout.runs.count(), deployment.container["args"][-1]) == (0, "2")
