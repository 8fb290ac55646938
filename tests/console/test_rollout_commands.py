"""Rollouts of another command or image."""

import copy
import re

import httpx
import pytest
from django.conf import settings
from django.urls import reverse
from django.utils import timezone

from benchmarks.engines.command import parse_command
from benchmarks.errors import BadInput, Stopped
from benchmarks.launchers.settings import Kubernetes, LauncherSettings
from benchmarks.workloads.spec import Load
from console.accounts.roles import acting_as, command_line_actor
from console.alerts.models import Alert
from console.audit.models import Entry
from console.core.secrets import Secrets
from console.jobs import services as jobs
from console.jobs.launch import Launch
from console.jobs.target_spec import TargetSpec
from console.rollouts import proposals, services
from console.rollouts.models import Proposal, Rollout
from console.rollouts.requests import RolloutRequest
from console.rollouts.summaries import rollout_json
from console.runs.services import start_run
from console.settings_file.services import export_yaml, load_yaml
from console.studies import services as studies
from console.targets import launchers, servers
from console.targets.jobs import reconcile
from console.targets.models import Server, Target, Upkeep
from console.targets.requests import TargetRequest
from console.targets.selectors import endpoint_of
from console.targets.services import apply_request, save_target
from tests.console.test_factsheets import stored_study
from tests.console.test_launchers import managed
from tests.console.test_rollouts import Death, finish
from tests.console.test_targets import everything_stored
from tests.support.cluster_node import ABSENT_IMAGE
from tests.support.commands import end_lasting_servers
from tests.support.emulators import EMULATOR
from tests.support.measuring import SHORT
from tests.support.staged_rollouts import OLD, Seen, Stage

SOUND, LATE, FEW = Seen(), Seen(typical_s=5), Seen(count=40)
A, B = "HF_TOKEN=hf_first1 vllm serve m", "HF_TOKEN=hf_second2 vllm serve m --enforce-eager"
SERVES_A, SERVES_B = (f"{A} --max-num-seqs 4", "vllm:1"), (f"{B} --max-num-seqs 4", "vllm:2")
PROBE = {
    "slo": ("e2e:p50<=20s",),
    "prompt_tokens": "8",
    "output_tokens": "4",
    "rate_rps": 60,
    "requests": 40,
    "warmup_s": 0,
}


class DockerStage(Stage):
    """Its hosts share one machine, which tells their commands, secrets and images apart."""

    def __init__(self, server, monkeypatch):
        super().__init__(server, monkeypatch)
        Server.objects.all().delete()
        self.target.history.all().delete()
        managed({"docker": {"image": "vllm:1"}}, A, target=self.target).save()
        Server.objects.create(target=self.target, url=server.url)
        self.knobs, self.pulled = SERVES_A, []
        for module in (servers, launchers):
            monkeypatch.setattr(module, "new_host", self._host)

    def _host(self, spec, secrets, **_):
        def launch(knobs):
            return str(spec.command_with(knobs).revealed(secrets.command)), spec.image

        host = copy.copy(self)
        host.serve = lambda knobs, should_stop: self.serve(launch(knobs), should_stop)
        host.serves = lambda knobs: self.serves(launch(knobs))
        host.examine, host.death, host.retire = lambda _: [], self.death, self.retire
        return host

    def start(self, *watches, launch=B, image="vllm:2", **more):
        self.watches = list(watches)
        asked = {
            "launch": launch,
            "image": image,
            "slo": ("e2e:p99<=2s",),
            "rate_rps": 20,
            "requests": 400,
            "warmup_s": 0,
        }
        return started("prod", **asked | more)

    def roll_out(self, *watches, **asked):
        return self.finish(self.start(*watches, **asked))

    def is_settled(self):
        reconcile(self.target.pk)
        return not Upkeep.objects.filter(state="queued").exists()


@acting_as(command_line_actor())
def started(target, **asked):
    values = proposals.resolve_rollout(RolloutRequest.of({"target": target} | asked))
    return services.start_rollout(**values, created_by="test")


@pytest.fixture
def stage(serve, monkeypatch):
    return DockerStage(serve(), monkeypatch)


def die():
    raise Death


def test_a_new_command_and_image_are_promoted_with_their_secret_sealed_and_an_operator_returns(stage, operator_client):
    rollout = stage.roll_out(SOUND, SOUND)
    assert (rollout.outcome, stage.knobs, stage.target.spec.image, stage.is_settled()) == (
        "promoted",
        SERVES_B,
        "vllm:2",
        True,
    )
    assert [run.spec.image for run in rollout.runs.order_by("pk")] == ["vllm:1", "vllm:2"]
    result = rollout_json(rollout)
    assert [result[f"{each}image"] for each in ("", "before_", "tried_")] == ["vllm:2", "vllm:1", "vllm:2"]
    assert "another command, the image vllm:2" in Alert.objects.get().detail
    assert {"command", "launcher"} <= Entry.objects.filter(kind="target").first().changes.keys()
    pages = [rollout.get_absolute_url(), reverse("rollouts"), reverse("serving", args=[stage.target.pk])]
    shown = [operator_client.get(each).text for each in pages]
    assert all("vllm:2" in each for each in shown)
    assert not re.search("hf_first1|hf_second2", everything_stored() + "".join(shown))

    operator_client.post(reverse("setting-return", args=[stage.target.history.last().pk]))
    assert (stage.finish(Rollout.objects.first()).outcome, stage.knobs) == ("promoted", SERVES_A)
    assert (stage.target.history.first().standing, stage.is_settled()) == ("good", True)


@pytest.mark.parametrize("watches", [(SOUND, LATE), (SOUND, Stopped()), (SOUND,)], ids=["miss", "stop", "no start"])
def test_a_failure_brings_back_the_old_command_image_and_secret(stage, watches):
    stage.broken += [SERVES_B] * (len(watches) == 1)
    rollout = stage.roll_out(*watches)
    assert (rollout.outcome, stage.starts, stage.is_settled()) == ("rolled_back", [SERVES_B, SERVES_A], True)
    assert Entry.objects.get(action="planned").changes["image"] == ["vllm:1", "vllm:2"]
    history = [(each.image, each.standing) for each in stage.target.history.order_by("pk")]
    assert history == [("vllm:1", "good"), ("vllm:2", "rolled_back"), ("vllm:1", "good")]


@pytest.mark.parametrize("resumes", [True, False])
def test_after_a_crash_another_worker_goes_on_with_the_new_server_or_the_old_is_restored(stage, monkeypatch, resumes):
    with pytest.raises(Death):
        jobs.execute(rollout := stage.start(SOUND, die, SOUND, launch=""))
    if resumes:
        monkeypatch.setattr(jobs, "has_vanished", lambda job: True)
        jobs.end_vanished()
        assert (stage.finish(rollout).outcome, stage.starts) == ("promoted", [(SERVES_A[0], "vllm:2")])
    else:
        for rows in (rollout.row(), rollout.runs):
            rows.update(state="failed", ended_at=timezone.now())
        assert not stage.is_settled()
        stage.finish(Upkeep.objects.get())
        assert (Rollout.objects.get().outcome, stage.knobs, stage.is_settled()) == ("rolled_back", SERVES_A, True)


def test_a_paused_image_is_in_force_and_a_later_miss_goes_back_to_the_last_good_one(stage):
    paused = stage.roll_out(SOUND, FEW, FEW, FEW)
    assert (services.awaits_decision(paused), stage.knobs, stage.is_settled()) == (True, SERVES_B, True)
    stage.roll_out(SOUND, LATE, launch="", image="", knobs={"max_num_seqs": 8})
    assert (stage.knobs, stage.target.spec.image, stage.is_settled()) == (SERVES_A, "vllm:1", True)


def test_the_stated_revision_goes_with_its_model(stage):
    Target.objects.update(model_revision="abc123")
    stage.roll_out(SOUND, SOUND)
    assert Target.objects.get().model_revision == "abc123"
    rollout = stage.roll_out(SOUND, SOUND, launch="vllm serve m-fp8 --served-model-name m")
    assert [run.spec.model_revision for run in rollout.runs.order_by("pk")] == ["abc123", ""]
    assert Target.objects.get().model_revision == ""


@acting_as(command_line_actor())
def test_a_secret_is_kept_only_while_a_proposal_may_use_it(stage):
    def propose(launch):
        request = RolloutRequest.of({"target": "prod", "launch": launch} | PROBE)
        return proposals.propose(**proposals.resolve_rollout(request), created_by="test")

    def secrets():
        return set(Secrets.unseal(Target.objects.get().sealed_secrets).command.values())

    propose("HF_TOKEN=hf_third3 vllm serve m"), propose(B)
    last = propose(f"{B} --seed 1")
    assert secrets() == {"hf_first1", "hf_second2"}
    proposals.reject(last, by="test")
    proposals.reject(propose(f"{A} --seed 1"), by="test")
    assert secrets() == {"hf_first1"}


def test_knobs_in_force_stay_unless_the_new_command_sets_them_and_a_secret_is_named_as_it_is_shown(stage):
    stage.roll_out(SOUND, SOUND, launch='HF_TOKEN="$HF_TOKEN" vllm serve m --max-num-seqs 9', image="")
    assert (stage.knobs, stage.target.knobs) == ((f"{A} --max-num-seqs 9", "vllm:1"), {})


@pytest.mark.parametrize(
    ("asked", "said"),
    [
        ({"launch": "vllm serve m-fp8"}, "Add: --served-model-name m$"),
        ({"launch": "vllm serve m --served-model-name a b"}, "ask for the model 'm'"),
        ({"launch": "vllm serve m --api-key hunter22"}, "changes the API key"),
        ({"launch": "vllm serve m --hf-token hunter22"}, "Set a variable"),
        ({"launch": "CUDA_VISIBLE_DEVICES=0 vllm serve m -tp 2"}, "takes 2 GPUs"),
        ({"launch": "vllm serve m; id"}, "shell"),
        ({"image": "--privileged"}, "Give an image"),
    ],
)
def test_what_would_shut_callers_out_or_cannot_run_is_refused_and_stores_no_secret(stage, asked, said):
    with pytest.raises(BadInput, match=said):
        stage.start(**asked)
    assert Secrets.unseal(Target.objects.get().sealed_secrets).command == {"HF_TOKEN": "hf_first1"}


def test_a_new_server_that_no_longer_answers_to_the_old_name_is_rolled_back(stage, monkeypatch):
    names = iter([["scripted", "adapter"], ["scripted"]])
    monkeypatch.setattr(servers.ServerController, "model_names", lambda *_: next(names))
    monkeypatch.setattr(servers, "token_problem", lambda _, name, *__, **___: "HTTP 404" * (name == "adapter"))
    rollout = stage.roll_out(SOUND, launch="vllm serve m-fp8 --served-model-name new m")
    assert ("does not answer to 'adapter'" in rollout.reason, stage.knobs) == (True, SERVES_A)


def test_only_an_admin_gives_one_an_operator_approves_it_and_no_policy_does(stage, chosen, client, operator_client):
    for asked in ({"launch": B}, {"image": "vllm:2"}):
        with pytest.raises(BadInput, match="Only an admin"):
            proposals.resolve_rollout(RolloutRequest.of({"target": "prod"} | asked))
    assert "New image" not in operator_client.get(reverse("rollout-new")).text
    with acting_as(command_line_actor()):
        values = proposals.resolve_rollout(RolloutRequest.of({"target": "prod", "launch": B} | PROBE))
        proposal = proposals.propose(**values, created_by="admin")
    page = operator_client.get(proposal.get_absolute_url()).text
    assert all(words in page for words in ("--enforce-eager", "same answers", "restart"))
    assert "hf_second2" not in everything_stored() + page
    stage.watches = [SOUND, SOUND]
    operator_client.post(proposal.get_absolute_url(), {"approve": ""})
    stage.finish(Proposal.objects.get().rollout)
    assert stage.knobs == (SERVES_B[0], "vllm:1")


@acting_as(command_line_actor())
def test_edits_and_the_settings_file_keep_the_history_whole_until_the_command_is_edited(stage):
    first = export_yaml()
    stage.roll_out(SOUND, SOUND)
    with pytest.raises(BadInput, match="is serving"):
        load_yaml(first, secrets={})
    load_yaml(export_yaml(), secrets={})
    load_yaml("format: 1\ntargets: {prod: {gpu_model: L4}}", secrets={})
    apply_request(target := Target.objects.get(), TargetRequest.of({"limits": "None."}))
    save_target(target)
    assert (target.gpu_model, target.spec.image, stage.is_settled()) == ("L4", "vllm:2", True)
    stage.finish(services.return_to(target.history.last(), created_by="test"))
    assert stage.knobs == SERVES_A

    Server.objects.all().delete()
    apply_request(target := Target.objects.get(), TargetRequest.of({"launch": "vllm serve other"}))
    save_target(target)
    assert {str(each.launch.command) for each in target.history.all()} == {"vllm serve other"}
    assert (Secrets.unseal(target.sealed_secrets).command, target.history.first().knobs) == ({}, OLD)


def test_rows_of_the_release_name_no_command_and_stay_with_the_one_that_they_had(stage):
    knobs_only = stage.roll_out(SOUND, FEW, FEW, FEW, launch="", image="", knobs={"max_num_seqs": 8})
    knobs_only.row().update(bases={})
    stage.target.history.update(image="", base=None)
    assert services.awaits_decision(Rollout.objects.get())
    stage.roll_out(SOUND, LATE)
    assert (stage.knobs, stage.is_settled()) == (SERVES_A, True)


def test_a_job_that_was_planned_with_the_old_image_does_not_measure_the_new(stage):
    run = start_run(target=stage.target, slo=(), workload=SHORT, load=Load(concurrency=1, requests=2), created_by="t")
    study, _ = stored_study(stage.target, "grid")
    study.row().update(state="paused", target_digests=studies._digests_as_stored(stage.target))
    stage.roll_out(SOUND, SOUND, launch="")
    assert "would restart it" in finish(run).error
    with pytest.raises(BadInput, match="image or engine of prod has changed"):
        studies.resume_study(study.pk)


def test_a_command_that_moves_to_other_gpus_waits_for_them_all_and_the_price_follows(stage):
    Server.objects.all().delete()
    managed({}, "CUDA_VISIBLE_DEVICES=0 vllm serve m", target=stage.target, price_per_hour=2).save()
    rollout = stage.start(SOUND, SOUND, launch="CUDA_VISIBLE_DEVICES=0,1 vllm serve m -tp 2", image="")
    assert rollout.resource == "local GPUs all"
    assert [run.price_per_hour for run in stage.finish(rollout).runs.order_by("pk")] == [2, 4]
    assert stage.target.spec.price_per_hour == 4


@pytest.mark.slow
def test_in_docker_an_image_is_pulled_first_and_a_failed_start_brings_the_old_container_back(docker_engine):
    def running():
        (container,) = docker_engine.containers.values()
        return container.config["Image"], dict(each.split("=", 1) for each in container.config["Env"])["HF_TOKEN"]

    launcher = {"docker": {"image": "vllm:1", "gpus": "none"}}
    (target := managed(launcher, f"HF_TOKEN=hf_first1 {EMULATOR}", start_timeout_s=60)).save()
    try:
        assert (finish(started("gpu", image="vllm:2", **PROBE)).outcome, running()) == (
            "promoted",
            ("vllm:2", "hf_first1"),
        )
        serving = set(docker_engine.containers)
        assert "could not be pulled" in finish(started("gpu", image="absent:1", **PROBE)).error
        assert set(docker_engine.containers) == serving
        broken = finish(
            started("gpu", launch=f"HF_TOKEN=hf_second2 {EMULATOR} --max-num-seqs x", image="vllm:3", **PROBE)
        )
        assert (broken.outcome, running()) == ("rolled_back", ("vllm:2", "hf_first1"))
        assert httpx.get(f"{endpoint_of(target).url}/v1/models").is_success
    finally:
        end_lasting_servers(settings.HOME)


@pytest.mark.slow
def test_a_deployment_gets_an_image_and_a_command_back_and_its_owners_image_stands(deploy):
    args = ["demo", "--api-key", "sk-hunter22", "--max-num-seqs", "8"]
    deployment = deploy({"args": args}).once_serving()
    (target := managed(LauncherSettings(kubernetes=deployment.settings), "", kubeconfig=deployment.kubeconfig)).save()
    Target.objects.update(pod_image="")  # As the release stored it.
    target.history.update(image="")
    launch = 'engine:1 demo --api-key "$API_KEY" --max-num-seqs 16'

    failed = finish(started("gpu", launch=launch, image=ABSENT_IMAGE, **PROBE))
    assert (failed.outcome, deployment.container["image"], deployment.container["args"]) == (
        "rolled_back",
        "engine:1",
        args,
    )
    assert finish(started("gpu", image="engine:2", knobs={"max_num_seqs": 9}, **PROBE)).outcome == "promoted"
    reconcile(target.pk)
    assert (deployment.container["image"], Target.objects.get().spec.command.argv[0]) == ("engine:2", "engine:2")

    deployment.change({"metadata": {"annotations": {"argocd.argoproj.io/tracking-id": "apps"}}})
    patch = finish(started("gpu", image="engine:4", **PROBE)).error
    assert ("image: engine:4" in patch, "hunter22" in everything_stored()) == (True, False)

    deployment.change({"spec": {"template": {"spec": {"containers": [deployment.container | {"image": "engine:1"}]}}}})
    reconcile(target.pk)
    target.refresh_from_db()
    assert (target.spec.image, target.knobs, Upkeep.objects.count()) == ("engine:1", {"max_num_seqs": 9}, 0)
    assert {str(each.launch.command) for each in target.history.all()} == {str(target.spec.command)}


@pytest.mark.parametrize(
    ("written", "image", "has_it"),
    [
        ("--max-model-len 8 --middleware a --max_model_len=9", "new:latest", True),
        ("--max-model-len 9 --middleware a --max-model-len 8", "new", False),
        ("--max-model-len 9 --middleware a", "old", False),
    ],
)
def test_an_owners_change_is_recognised_however_it_is_written(written, image, has_it):
    def launch(flags, image):
        return Launch(command=parse_command(f"vllm serve m {flags}")[0], image=image)

    pods = LauncherSettings(kubernetes=Kubernetes(namespace="a", deployment="b", url=""))
    spec = TargetSpec(command=launch(written, image).command, launcher=pods, pod_image=image)
    assert (
        spec.has_change(launch("--max-model-len 8", "old"), launch("--middleware a --max-model-len 9", "new")) == has_it
    )
