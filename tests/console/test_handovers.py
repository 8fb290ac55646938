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

from benchmarks.errors import BadInput
from benchmarks.launchers.settings import LauncherSettings
from console.alerts.models import Alert
from console.alerts.signals import look_for_changes
from console.jobs.services import execute, request_stop
from console.rollouts import proposals, services
from console.rollouts.models import Rollout
from console.rollouts.requests import RolloutRequest
from console.rollouts.selectors import is_waiting
from console.rollouts.summaries import rollout_json
from console.targets.jobs import reconcile
from console.targets.models import Target, Upkeep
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
        execute(Rollout.objects.get(pk=rollout.pk))
        connection.close()

    (worker := threading.Thread(target=work)).start()
    try:
        wait_for(lambda: is_waiting(Rollout.objects.get(pk=rollout.pk)) or not worker.is_alive(), 60)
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
    with once_waiting(rollout := Rollout.objects.get()):
        assert firing() == [("ticket", f"{rollout} waits for its change to be applied")]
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
    deployment, target = owned(deploy, {"args": ["demo", "--max-num-seqs", "8"]})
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
