"""Rollouts on a Deployment that others own. The tests play those owners, against a real API server."""

import contextlib
import html
import re
import shlex
import threading

import httpx
import pytest
import yaml
from django.db import connection

from benchmarks.errors import BadInput, ServerFailed, Stopped
from benchmarks.launchers.kubernetes.cluster import Cluster, ClusterAway
from benchmarks.launchers.kubernetes.trials import edit
from benchmarks.launchers.settings import LauncherSettings
from console.alerts.models import Alert
from console.alerts.signals import look_for_changes
from console.cli.display import displaying
from console.jobs.services import execute, recover, request_stop
from console.rollouts import proposals, services
from console.rollouts.handover import HandoverRunner
from console.rollouts.models import Rollout
from console.rollouts.requests import RolloutRequest
from console.rollouts.runner import RolloutRunner
from console.rollouts.summaries import rollout_json
from console.targets.jobs import reconcile
from console.targets.models import Target, Upkeep
from console.targets.servers import ServerController
from tests.console.test_launchers import managed
from tests.console.test_rollout_commands import PROBE, started
from tests.console.test_rollouts import finish
from tests.support.commands import wait_for
from tests.support.faulty_emulator import CRASHES, FAULTY_EMULATOR

pytestmark = pytest.mark.slow

ARGO = {"annotations": {"argocd.argoproj.io/tracking-id": "apps"}}
SERVE = ["tailtuner-emulator", "serve", "demo"]


def owned(deploy, container, metadata=ARGO):
    deployment = deploy(container, metadata=metadata, manager="owner").once_serving()
    (target := managed(LauncherSettings(kubernetes=deployment.settings), "", kubeconfig=deployment.kubeconfig)).save()
    return deployment, target


@contextlib.contextmanager
def once_waiting(rollout):
    def work():
        with displaying("", None) as display:  # As a command shows it.
            execute(Rollout.objects.get(pk=rollout.pk), display.show)
        connection.close()

    (worker := threading.Thread(target=work)).start()
    try:
        wait_for(lambda: Rollout.objects.get(pk=rollout.pk).is_waiting or not worker.is_alive(), 60)
        yield
        worker.join(90)
    finally:
        request_stop(rollout)
        worker.join()
        rollout.refresh_from_db()


def firing():
    look_for_changes()
    return list(Alert.objects.filter(resolved_at=None).values_list("severity", "title"))


def test_a_proposal_shows_the_charts_values_and_is_promoted_once_they_have_been_applied(deploy, operator_client):
    labels = {"labels": {"model": "llama", "helm-release-name": "prod"}}
    command = [*SERVE, "--no-enable-prefix-caching", "--max-num-seqs", "32"]
    deployment, target = owned(deploy, {"command": command}, ARGO | labels)
    asked = RolloutRequest.of({"target": "gpu", "knobs": {"max_num_seqs": 48, "max_num_queued_reqs": 90}} | PROBE)
    proposal = proposals.propose(**proposals.resolve_rollout(asked), created_by="test")

    page = operator_client.get(proposal.get_absolute_url()).text
    values = yaml.safe_load(html.unescape(re.search(r'(?s)id="handover".*?<pre>(.*?)</pre>', page)[1]))
    config = {"enablePrefixCaching": False, "maxNumSeqs": 48, "extraArgs": ["--max-num-queued-reqs", "90"]}
    assert values["servingEngineSpec"]["modelSpec"] == [{"name": "llama", "modelURL": "demo", "vllmConfig": config}]
    assert "Approve and watch" in page

    operator_client.post(proposal.get_absolute_url(), {"approve": ""})
    queued = operator_client.get((rollout := Rollout.objects.get()).get_absolute_url()).text
    assert ("maxNumSeqs: 48" in queued, "rolls it back" in queued) == (True, False)
    with once_waiting(rollout):
        assert firing() == [("ticket", f"{rollout} waits for its change to gpu")]
        assert "maxNumSeqs: 48" in operator_client.get(rollout.get_absolute_url()).text
        assert (deployment.read()["metadata"]["generation"], rollout.runs.get().role) == (1, "before")
        deployment.apply("owner", command=[*command[:-2], "--max-num-queued-reqs=90", "--max-num-seqs", "48"])

    result = rollout_json(rollout)
    assert (result["outcome"], result["knobs"]["max_num_seqs"], firing()) == ("promoted", 48, [])
    assert (result["before"] is not None, "not compared" in rollout.reason) == (True, False)
    reconcile(target.pk)
    assert [each.standing for each in target.history.all()] == ["good", "good"]
    assert (deployment.read()["metadata"]["generation"], Upkeep.objects.count()) == (2, 0)


def test_a_change_that_fails_pages_for_a_revert_and_counts_as_rolled_back_only_after_it(deploy, operator_client):
    container = {"command": shlex.split(FAULTY_EMULATOR), "args": ["--max-num-seqs", "8"]}
    deployment, target = owned(deploy, container)
    with once_waiting(rollout := started("gpu", knobs={"max_num_seqs": CRASHES}, wait_s=60, **PROBE)):
        deployment.apply("owner", args=["--max-num-seqs", str(CRASHES)])

    assert (rollout.outcome, "crash loop" in rollout.reason) == ("revert_needed", True)
    assert firing() == [("page", f"Revert the change to gpu: it failed {rollout} (simulated)")]
    page = operator_client.get(rollout.get_absolute_url()).text
    assert ("Revert the change" in page, "Roll back…" in page) == (True, False)
    with pytest.raises(BadInput, match="Argo CD owns gpu"):
        services.roll_back(rollout, by="test")
    reconcile(target.pk)
    assert (deployment.container["args"][-1], target.history.first().standing) == (str(CRASHES), "on_trial")

    deployment.apply("owner", args=["--max-num-seqs", "8"])
    reconcile(target.pk)
    rollout.refresh_from_db()
    assert (rollout.outcome, firing()) == ("rolled_back", [])
    assert [each.standing for each in target.history.all()] == ["good", "rolled_back", "good"]
    assert "changed or stopped since" not in operator_client.get(rollout.get_absolute_url()).text


def test_a_change_that_is_late_early_or_another_is_never_passed_off_as_compared(deploy):
    deployment, _ = owned(deploy, {"args": ["demo", "--max-num-seqs", "8"]})
    late = finish(started("gpu", knobs={"max_num_seqs": 16}, wait_s=1, **PROBE))
    assert (late.outcome, "did not reach gpu" in late.error) == ("", True)
    assert Alert.objects.get().title == f"{late} no longer guards a change to gpu (simulated)"

    with once_waiting(other := started("gpu", knobs={"max_num_seqs": 16}, wait_s=60, **PROBE)):
        deployment.apply("owner", args=["demo", "--max-num-seqs", "61"])
    assert (other.outcome, "another change" in other.error, other.runs.count()) == ("", True, 1)

    early = started("gpu", knobs={"max_num_seqs": 16}, image="engine:2", wait_s=60, **PROBE)
    deployment.apply("owner", args=["demo", "--max-num-seqs", "16", "--seed", "1"], image="engine:2")
    assert (finish(early).outcome, "not compared" in early.reason, early.runs.get().role) == ("promoted", True, "after")
    assert rollout_json(early)["tried_command"] == "engine:2 demo --max-num-seqs 16 --seed 1"
    assert Target.objects.get().spec.image == "engine:2"


def test_real_traffic_is_compared_with_the_last_whole_watch_before_the_change(deploy):
    deployment, _ = owned(deploy, {"args": ["demo", "--max-num-seqs", "8"]})
    done, route = threading.Event(), ["/v1/completions"]

    def call():
        with httpx.Client(base_url=deployment.url, trust_env=False) as client:
            while not done.wait(0.005):
                with contextlib.suppress(httpx.HTTPError):
                    client.post(route[0], json={"model": "demo", "prompt": "a", "max_tokens": 1})

    def counted():
        slices = Rollout.objects.get().traffic.get("before", {}).get("e2e:p50<=20s", [])
        return len(slices), sum(each[0] for each in slices)

    (caller := threading.Thread(target=call)).start()
    asked = {"real_traffic": True, "duration_s": 2, "warmup_s": 0, "slo": ("e2e:p50<=20s",), "wait_s": 60}
    try:
        with once_waiting(rollout := started("gpu", knobs={"max_num_seqs": 16}, **asked)):
            wait_for(lambda: 0 < counted()[0] < 6)  # It has begun the old settings' watch again.
            deployment.apply("owner", args=["demo", "--max-num-seqs", "16"])
    finally:
        done.set()
        caller.join()
    assert (rollout.outcome, rollout.was_failing, counted()[0]) == ("promoted", False, 12)


class Scene:
    """An owned Deployment that has no pods. What each watch sees is played: an outcome, or an error."""

    def __init__(self, deploy, monkeypatch, metadata=ARGO):
        self.deployment = deploy({"args": ["demo", "--max-num-seqs", "8"]}, metadata=metadata, manager="owner", gpus=0)
        launcher = LauncherSettings(kubernetes=self.deployment.settings)
        self.target = managed(launcher, "", kubeconfig=self.deployment.kubeconfig)
        self.target.save()
        self.old, self.new = (lambda: None), (lambda: ("rolled_back", "Too slow."))
        monkeypatch.setattr("console.rollouts.handover._POLL_S", 0.01)
        monkeypatch.setattr(HandoverRunner, "_watch_before", lambda _: self.old())
        monkeypatch.setattr(HandoverRunner, "_restart", lambda *_: None)
        monkeypatch.setattr(HandoverRunner, "_watch", lambda *_: self.new())

    def commit(self, size, *more):
        self.deployment.apply("owner", args=["demo", "--max-num-seqs", str(size), *more])
        reconcile(self.target.pk)

    def start(self, size=16, wait_s=60):
        return started("gpu", knobs={"max_num_seqs": size}, wait_s=wait_s, **PROBE)

    def roll_out(self):
        rollout = self.start()
        self.commit(16)
        return finish(rollout)

    @property
    def standings(self):
        return [each.standing for each in self.target.history.all()]


@pytest.fixture
def scene(deploy, monkeypatch):
    return Scene(deploy, monkeypatch)


def raising(error):
    def act(*_):
        raise error

    return act


def severities():
    return [severity for severity, _ in firing()]


def test_only_a_revert_or_a_decision_ends_the_page_for_a_change_that_failed(scene):
    rollout, scene.new = scene.roll_out(), raising(Stopped())
    services.watch_again(rollout)
    assert (finish(rollout).outcome, rollout.reason) == ("revert_needed", "Too slow.")
    scene.commit(16, "--seed", "1")
    assert (severities(), scene.standings) == (["page"], ["on_trial", "on_trial", "good"])
    with pytest.raises(BadInput, match="have changed more since"):
        services.watch_again(Rollout.objects.get())
    later = scene.start(32)
    assert severities() == ["page"]
    request_stop(later)

    scene.commit(8, "--seed", "1")
    rollout.refresh_from_db()
    assert (rollout.outcome, "The rest of what it has now was not watched" in rollout.reason) == ("rolled_back", True)
    assert (severities(), scene.standings) == ([], ["unwatched", "rolled_back", "rolled_back", "good"])


def test_keeping_a_change_after_a_later_commit_keeps_that_commit_too(scene):
    scene.roll_out()
    scene.commit(16, "--seed", "1")
    services.promote(Rollout.objects.get(), by="test")
    assert (severities(), scene.standings[0], Target.objects.get().spec.command.argv[-1]) == ([], "good", "1")


@pytest.mark.parametrize(
    ("commit", "outcome", "standing", "alert"),
    [
        ((8,), "rolled_back", "good", "was rolled back"),
        ((16, "--seed", "1"), "paused", "on_trial", "waits for a decision"),
        ((61,), "", "unwatched", "no longer guards"),
    ],
)
def test_a_commit_during_the_watch_gets_no_verdict(scene, commit, outcome, standing, alert):
    scene.new = lambda: scene.commit(*commit) or ("promoted", "Fine.")
    assert (scene.roll_out().outcome, scene.standings[0]) == (outcome, standing)
    assert (severities(), alert in Alert.objects.get().title) == (["ticket"] * (outcome == "paused"), True)


@pytest.mark.parametrize("error", [Stopped(), ClusterAway("It is away."), KeyError()])
def test_a_watch_that_ends_through_no_fault_of_the_change_asks_for_a_decision(scene, error):
    scene.new = raising(error)
    assert (scene.roll_out().outcome, severities()) == ("paused", ["ticket"])


@pytest.mark.parametrize(("has_come", "alert"), [(False, "no longer guards"), (True, "waits for a decision")])
def test_a_guard_whose_process_died_says_so(scene, has_come, alert):
    scene.old = scene.new = raising(SystemExit())
    with pytest.raises(SystemExit):
        scene.roll_out() if has_come else finish(scene.start())
    recover(rollout := Rollout.objects.get())
    assert not Alert.objects.exists()  # Another worker may go on.
    rollout.row().update(state="failed")
    recover(rollout)
    assert alert in Alert.objects.get().title


def test_it_waits_for_the_cure_of_pods_that_crash_and_tells_of_a_stop(scene):
    scene.old = raising(ServerFailed("It is in a crash loop."))
    with once_waiting(rollout := scene.start()):
        assert firing() == [("ticket", f"{rollout} waits for its change to gpu")]
        request_stop(rollout)
    assert (rollout.state, rollout.was_failing, firing()) == ("stopped", True, [])
    assert "no longer guards" in Alert.objects.get(is_notice=True).title


def test_an_image_that_comes_during_the_first_watch_is_not_watched_as_the_old_settings(deploy, monkeypatch):
    (scene := Scene(deploy, monkeypatch)).new = lambda: ("promoted", "Fine.")
    monkeypatch.setattr(HandoverRunner, "_watch_before", RolloutRunner._watch_before)
    monkeypatch.setattr(ServerController, "serve", lambda *_: scene.deployment.apply("owner", image="engine:2"))
    rollout = finish(started("gpu", image="engine:2", wait_s=60, **PROBE))
    assert (rollout.outcome, rollout.was_failing, rollout.runs.count()) == ("promoted", True, 0)


def test_a_change_that_came_first_is_not_said_to_be_rolled_back_until_it_is_even_without_a_wait(scene):
    scene.commit(16)
    rollout = finish(scene.start(wait_s=None))
    assert rollout.outcome == "revert_needed"
    scene.commit(8)
    rollout.refresh_from_db()
    assert (rollout.outcome, severities(), scene.standings) == ("rolled_back", [], ["good", "rolled_back", "good"])


def test_a_wait_for_owners_that_are_not_seen_patches_nothing(deploy, monkeypatch):
    rollout = finish((scene := Scene(deploy, monkeypatch, metadata={})).start())
    assert ("--gitops yes" in rollout.error, scene.deployment.read()["metadata"]["generation"]) == (True, 1)


def test_handing_fields_back_spares_a_manager_that_wrote_after_our_patch(scene, monkeypatch):
    cluster, patch = Cluster(scene.deployment.settings, scene.deployment.kubeconfig), Cluster.patch

    def patch_and_be_followed(cluster, deployment, change):
        patched = patch(cluster, deployment, change)
        if "spec" in change:
            scene.deployment.apply("latecomer", args=["demo", "--seed", "1"]).raise_for_status()
        return patched

    monkeypatch.setattr(Cluster, "patch", patch_and_be_followed)
    ours = {"spec": {"template": {"spec": {"containers": [{"name": "engine", "args": ["demo", "--seed", "1"]}]}}}}
    edit(cluster, lambda _: ours, patience_s=20)
    managers = {each["manager"]: str(each) for each in scene.deployment.read()["metadata"]["managedFields"]}
    assert {name for name, fields in managers.items() if "f:args" in fields} == {"owner", "latecomer"}
