"""Against a real API server, with the shipped role's token."""

import shlex

import httpx
import pytest
import yaml
from msgspec.structs import replace

from benchmarks.engines.catalog import VLLM
from benchmarks.engines.command import Command
from benchmarks.errors import BadInput, CannotMeasure, Disturbed, ServerDisturbed, ServerFailed
from benchmarks.launchers.kubernetes import launcher
from benchmarks.launchers.kubernetes.cluster import Cluster
from benchmarks.launchers.kubernetes.container import Launch, fingerprint
from benchmarks.launchers.kubernetes.trials import TRIAL
from tests.benchmarks.launchers.stub_server import CRASHES, IS_KILLED, STUB_SERVER
from tests.support import cluster_node
from tests.support.commands import wait_for
from tests.support.hosts import batch_size_at, deployment_host, never

pytestmark = pytest.mark.slow

PLAIN = {"args": ["demo", "--max-num-seqs", "2"]}


@pytest.fixture(autouse=True)
def _images_hold_the_stub(monkeypatch):
    monkeypatch.setattr(cluster_node, "ENTRY_POINT", shlex.split(STUB_SERVER)[:-1])


def test_it_waits_until_the_old_pod_is_gone_and_restores_the_container_exactly(deploy):
    variables = [{"name": "BACKEND", "value": "a"}, {"name": "OTHER", "value": "b"}]
    script = {
        "command": ["sh", "-c"],
        "args": ["exec tailtuner-emulator serve  demo --max-num-seqs=2"],
        "env": variables,
    }
    deployment = deploy(script, gpus=2, strategy="RollingUpdate", grace_s=2).once_serving()
    before = deployment.container
    host = deployment_host(deployment, engine=VLLM.with_declared(["backend=env:BACKEND", "new=env:NEW"]))
    host.start({"max_num_seqs": 3, "backend": "c", "new": 1}, never)
    assert (len(deployment.pods), batch_size_at(deployment.url)) == (1, 3)
    assert {each["name"]: each["value"] for each in deployment.container["env"]} == {
        "BACKEND": "c",
        "OTHER": "b",
        "NEW": "1",
    }
    host.stop()
    assert (deployment.container, batch_size_at(deployment.url)) == (before, 2)
    assert TRIAL not in deployment.read()["metadata"]["annotations"]


def test_the_gpu_limit_follows_parallelism_and_is_put_back(deploy):
    deployment = deploy(PLAIN | {"resources": {"limits": {"nvidia.com/gpu": 1}}}).once_serving()
    host, before = deployment_host(deployment), deployment.container
    assert host.start({"tensor_parallel_size": 2}, never).gpus == 2
    assert deployment.container["resources"]["limits"] == {"nvidia.com/gpu": "2"}
    host.stop()
    assert deployment.container == before


def test_it_says_why_a_pod_fails(deploy):
    deployment = deploy({"command": shlex.split(STUB_SERVER)}).once_serving()
    host = deployment_host(deployment)
    for value, said in ((IS_KILLED, r"out of memory \(OOMKilled\)"), (CRASHES, "(?s)crash loop.*no room")):
        with pytest.raises(ServerFailed, match=said) as failure:
            host.start({"max_num_seqs": value}, never)
        assert not isinstance(failure.value, Disturbed)
    host.stop()
    assert batch_size_at(deployment.url)


def test_with_no_spare_gpu_a_rolling_update_is_unschedulable_and_the_old_pod_serves_on(deploy, monkeypatch):
    monkeypatch.setattr(launcher, "OBSTACLE_PATIENCE_S", 0.5)
    deployment = deploy(PLAIN, strategy="RollingUpdate").once_serving()
    host, pods = deployment_host(deployment), list(deployment.pods)
    assert "spare GPUs" in " ".join(host.examine(never))
    with pytest.raises(ServerDisturbed, match=r"unschedulable: .*Insufficient nvidia.com/gpu.*Recreate"):
        host.start({"max_num_seqs": 3}, never)
    host.stop()
    assert (list(deployment.pods), batch_size_at(deployment.url)) == (pods, 2)


@pytest.mark.parametrize(
    ("container", "gpus", "said"),
    [({"image": cluster_node.ABSENT_IMAGE}, 1, "ImagePullBackOff"), ({}, 0, "not ready after.*unschedulable")],
)
def test_a_pod_that_never_ran_says_nothing_of_its_settings(deploy, container, gpus, said):
    host = deployment_host(deploy(PLAIN | container, gpus=gpus), start_timeout_s=2)
    with pytest.raises(ServerDisturbed, match=said):
        host.start({}, never)


def test_an_eviction_says_nothing_of_the_settings(deploy):
    deployment = deploy(PLAIN)
    (host := deployment_host(deployment)).start({}, never)
    deployment.evict()
    assert isinstance(wait_for(host.death), ServerDisturbed)
    host.stop()


def test_a_deployment_with_a_controller_is_never_patched_and_its_inference_service_takes_the_change(
    deploy, control_plane
):
    group, names = "serving.kserve.io", {"kind": "InferenceService", "plural": "inferenceservices"}
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    versions = [{"name": "v1beta1", "served": True, "storage": True, "schema": schema}]
    definition = {"group": group, "names": names, "scope": "Namespaced", "versions": versions}
    definition = {"metadata": {"name": f"inferenceservices.{group}"}, "spec": definition}
    control_plane.send("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
    kind = {"apiVersion": f"{group}/v1beta1", "kind": "InferenceService"}
    owner = kind | {"name": "vllm", "uid": "1", "controller": True}
    deployment = deploy(PLAIN, metadata={"ownerReferences": [owner]}).once_serving()
    path = f"/apis/{group}/v1beta1/namespaces/{deployment.namespace}/inferenceservices"
    predictor = {"model": {"args": PLAIN["args"][1:]}}
    control_plane.send("POST", path, kind | {"metadata": {"name": "vllm"}, "spec": {"predictor": predictor}})
    deployment.settings = replace(deployment.settings, gitops="no")
    host = deployment_host(deployment)
    with pytest.raises(BadInput, match=r"The InferenceService vllm owns.*Tune a copy that it does not own\."):
        host.check_knobs(["max_num_seqs"], never)
    for change in (host.start, host.serve):
        with pytest.raises(BadInput, match="Make this change there") as refusal:
            change({"max_num_seqs": 3}, never)
    assert batch_size_at(host.start({}, never).url) == 2
    host.stop()
    assert deployment.read()["metadata"]["generation"] == 1
    patched = control_plane.send("PATCH", f"{path}/vllm", yaml.safe_load(str(refusal.value).partition("\n")[2]))
    assert patched["spec"]["predictor"]["model"]["args"] == ["--max-num-seqs", "3"]


def test_a_script_that_the_first_release_misread_and_rolled_out_to_is_read_again_and_not_patched(deploy):
    argv = ("bash", "-c", "vllm serve m", "--")
    container = {"command": [*argv, "--max-num-seqs", "8"]}
    applied = {"annotations": {"tailtuner/applied": f"us:{fingerprint(container)}"}}
    deployment = deploy(container, metadata=applied, gpus=0)
    host = deployment_host(deployment, command=Command(argv), signature="us")
    assert host._is_ours(deployment.read(), deployment.container)
    launch, is_theirs = host.owners_launch()
    assert (launch.command.argv, is_theirs) == (("vllm", "serve", "m"), True)


def test_speculation_that_may_be_in_a_config_file_is_refused_before_any_patch(deploy):
    deployment = deploy({"args": ["demo", "--config", "/etc/vllm.yaml"]}, gpus=0)
    host = deployment_host(deployment)
    host.check_knobs(["max_num_seqs"], never)
    for ask in (
        host.check_change,
        lambda knobs: host.check_knobs([*knobs], never),
        lambda knobs: host.start(knobs, never),
    ):
        with pytest.raises(BadInput, match=r"/etc/vllm\.yaml"):
            ask({"spec_width": 0})
    assert deployment.read()["metadata"]["generation"] == 1


def test_it_is_measured_as_it_is_and_restarted_only_with_leave(deploy):
    deployment = deploy({"args": ["demo", "--max-num-seqs=2", "--enforce-eager"]}).once_serving()
    host = deployment_host(deployment, may_restart=False)
    host.start({"max_num_seqs": 2, "spec_width": 0}, never)
    with pytest.raises(BadInput, match="--allow-restart"):
        host.start({"max_num_seqs": 3}, never)
    host.stop()
    assert deployment.read()["metadata"]["generation"] == 1


def test_the_annotation_is_enough_to_undo_a_trial_whose_machine_is_gone(deploy):
    deployment = deploy(PLAIN).once_serving()
    lost = deployment_host(deployment)
    lost.start({"max_num_seqs": 3}, never)
    lost._restorer.dismiss()
    successor = deployment_host(deployment, may_restart=False)
    successor.start({}, never)
    assert (deployment.container["args"], batch_size_at(deployment.url)) == (PLAIN["args"], 2)
    for host in (lost, successor):
        host.stop()


def test_a_change_by_its_owners_ends_the_trial_and_is_never_undone(deploy):
    deployment = deploy(PLAIN).once_serving()
    host = deployment_host(deployment)
    host.start({"max_num_seqs": 3}, never)
    deployment.set_args("demo", "--max-num-seqs", "9")
    assert "Someone changed the arguments" in str(wait_for(host.death))
    with pytest.raises(CannotMeasure, match="left as they are"):
        host.start({"max_num_seqs": 4}, never)
    host.stop()
    assert batch_size_at(deployment.url) == 9


def test_under_gitops_it_changes_nothing_and_gives_the_patch(deploy):
    deployment = deploy(PLAIN, metadata={"labels": {"kustomize.toolkit.fluxcd.io/name": "apps"}})
    host = deployment_host(deployment)
    with pytest.raises(BadInput, match="Flux owns"):
        host.check_knobs(["max_num_seqs"], never)
    with pytest.raises(BadInput, match="Commit this patch") as refusal:
        host.serve({"max_num_seqs": 3}, never)
    assert deployment.read()["metadata"]["generation"] == 1
    patch = yaml.safe_load(str(refusal.value).partition("\n")[2])
    cluster = Cluster(deployment.settings, deployment.kubeconfig)
    cluster.patch(deployment.once_serving().read(), patch)
    assert VLLM.knobs_in(Launch(deployment.container, VLLM).command)["max_num_seqs"] == 3


def test_a_test_of_the_connection_names_what_is_wrong(deploy, control_plane):
    deployment = deploy(PLAIN)
    host, role = (
        deployment_host(deployment),
        f"/apis/rbac.authorization.k8s.io/v1/namespaces/{deployment.namespace}/roles/tailtuner",
    )
    with pytest.raises(CannotMeasure, match="did not accept the credentials"):
        Cluster(deployment.settings, control_plane.kubeconfig("wrong")).deployment()
    with pytest.raises(CannotMeasure, match=r"permission is missing.*\"other\" is forbidden"):
        Cluster(replace(deployment.settings, deployment="other"), deployment.kubeconfig).deployment()
    with pytest.raises(CannotMeasure, match="credentials cannot be loaded"):
        Cluster(replace(deployment.settings, context="other"), deployment.kubeconfig).deployment()
    deployment.change({"spec": {"paused": True}})
    with pytest.raises(CannotMeasure, match="is paused"):
        host.examine(never)
    control_plane.send("PATCH", role, {"rules": control_plane.send("GET", role)["rules"][:2]})
    wait_for(Cluster(deployment.settings, deployment.kubeconfig).lacking_permissions)
    with pytest.raises(CannotMeasure, match="list pods, get pods/log"):
        host.examine(never)


def test_the_plugin_joins_the_pods_own_paths_and_leaves_no_trace_after_a_trial(deploy):
    variables = [{"name": "PYTHONPATH", "value": "/own"}, {"name": "VLLM_PLUGINS", "value": "own"}]
    deployment = deploy(PLAIN | {"env": variables}).once_serving()
    host, before = deployment_host(deployment), deployment.read()["spec"]["template"]
    assert "--allow-restart" in deployment_host(deployment, may_restart=False).start({}, never, live=True).live_problem

    token = host.start({}, never, live=True).live_token
    values = {each["name"]: each["value"] for each in deployment.container["env"]}
    assert (values["PYTHONPATH"], values["VLLM_PLUGINS"]) == ("/own:/opt/tailtuner-live", "own,tailtuner_live")
    assert token not in str(deployment.read())
    host.stop()
    assert deployment.read()["spec"]["template"] == before

    deployment_host(deployment, live_token="for-rollouts").serve({"max_num_seqs": 3}, never)
    assert "tailtuner_live" in httpx.get(f"{deployment.url}/plugins").json()["plugins"]
