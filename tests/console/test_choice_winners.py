"""What follows a choice: the rollout of its winner, and its factsheet."""

import json
from datetime import timedelta
from types import SimpleNamespace

import jsonschema
import msgspec
import pytest
from django.urls import reverse
from django.utils import timezone
from msgspec.structs import replace

from benchmarks.engines.command import parse_command
from benchmarks.errors import BadInput
from benchmarks.quality.verdict import SCOPE
from benchmarks.workloads.spec import Load, Workload
from console.accounts.roles import acting_as, command_line_actor
from console.choices.models import Candidate, Choice
from console.choices.requests import Terms
from console.choices.results import work_out
from console.core.secrets import Secrets
from console.factsheets.builders import choice_factsheet, period_factsheet, study_factsheet
from console.factsheets.document import json_schema
from console.factsheets.inputs import Inputs
from console.factsheets.services import publish
from console.jobs.launch import Launch
from console.monitoring.tuning import find_tuning
from console.rollouts import proposals, winners
from console.rollouts.models import Outcome
from console.rollouts.services import settle
from console.runs.services import load_job_fields
from console.targets.models import Target
from tests.console.test_factsheets import SLO, stored_study, texts_of
from tests.console.test_launchers import managed

SAME = {"verdict": "same", "summary": "Its answers match: KL 0.0011.", "scope": SCOPE, "tolerance": 0.008}
SAME |= {"examples": [{"prompt": "Our private plan"}], "complaint": "From 10.1.2.3"}
WARNING = {"code": "changes_output", "message": "dtype can change what the model says.", "quality": SAME}
DOCKER, ELSEWHERE = {"docker": {"image": "vllm:1"}}, {"ssh": {"host": "127.0.0.2"}}
OWN = "CUDA_VISIBLE_DEVICES=0 HF_TOKEN=hf_prod1234 vllm serve m --api-key sk-prod1234 --port 8000"


def stored_choice(reference, winner, *, rate_rps=20, quality=SAME):
    """`winner` is another target, or what a variant of the reference has of its own. It costs half as much."""
    choice = Choice.objects.create(
        **load_job_fields(reference, SLO, Workload()),
        terms_snapshot=msgspec.to_builtins(Terms(targets=(reference.name,))),
        load_snapshot=msgspec.to_builtins(Load(rate_rps=40)),
        state="completed",
    )
    is_variant = isinstance(winner, dict)
    for target, price, rate in ((reference, 8, 10), (reference if is_variant else winner, 2, rate_rps)):
        is_reference, spec = price == 8, replace(target.spec, price_per_hour=price)
        changes = winner if is_variant and not is_reference else {}
        command = parse_command(changes["command"])[0] if "command" in changes else None
        snapshot = msgspec.to_builtins(spec.launching(Launch(spec.knobs, command, changes.get("image", ""))))
        study, (best,) = stored_study(target, "auto", {"rate_rps": rate})
        best.row().update(knobs={"rate": rate, "max_num_seqs": 48}, target_snapshot=snapshot)
        findings = {
            "best": 1,
            "baseline": 1,
            "confirmed": True,
            "warnings": [WARNING],
            "safe_to_automate": True,
            "needs_a_person": False,
        }
        capacity = {"interval": [rate * 0.9, rate * 1.1], "value": rate, "baseline_value": rate, "from_twin": False}
        findings |= {"capacity": capacity | {"unit": "req/s"}, "proved_rps": rate * 0.8}
        study.row().update(plan_snapshot=study.plan_snapshot | {"quality_role": "candidate"})
        study.row().update(
            best=best, findings=findings, target_snapshot=snapshot, quality=None if is_reference else quality
        )
        name = target.name + "".join(f" ({name}={value})" for name, value in changes.items())
        Candidate.objects.create(
            choice=choice,
            name=name,
            target=target,
            study=study,
            is_reference=is_reference,
            changes=changes,
            is_done=True,
        )
    choice.result, choice.verdict, _ = work_out(choice, list(choice.candidates.all()))
    choice.save()
    return choice


def stored(name, command, launcher=None, **more):
    (target := managed(launcher or {}, command, target=Target(name=name), **more)).save()
    return target


def proposed(choice, target):
    return proposals.propose_choice(choice, target=Target.objects.get(pk=target.pk), watch="probe", created_by="weekly")


def held_because(proposal):
    rollout = proposals.approve_by_policy(proposal, by="weekly")
    assert bool(rollout) != bool(proposal.held_because)
    return proposal.held_because


def test_the_winner_brings_its_command_and_knobs_and_the_target_keeps_its_place_name_secrets_and_limit():
    prod = stored("prod", OWN, knobs={"max_num_batched_tokens": 512, "max_num_queued_reqs": 99})
    theirs = (
        "CUDA_VISIBLE_DEVICES=1 HF_TOKEN=hf_other123 vllm serve m-fp8 --served-model-name a b --port 9 --enforce-eager"
    )
    proposal = proposed(stored_choice(prod, stored("fp8", theirs)), prod)
    command = prod.spec.launching(proposal.launch).command_with({})
    assert str(command.revealed(Secrets.unseal(Target.objects.get(name="prod").sealed_secrets).command)) == (
        "CUDA_VISIBLE_DEVICES=0 HF_TOKEN=hf_prod1234 vllm serve m-fp8 --enforce-eager --api-key sk-prod1234 "
        "--port 8000 --served-model-name m --max-num-seqs 48 --max-num-queued-reqs 99"
    )
    assert (proposal.load.rate_rps, proposal.slo_specs, held_because(proposal)) == (20, ["e2e:p99<=2s"], "")
    assert proposal.rollout.after == proposal.launch


def test_a_staging_twins_winner_that_differs_only_in_its_place_changes_only_knobs():
    staging = stored("staging", "CUDA_VISIBLE_DEVICES=3 vllm serve m --port 1")
    prod = stored("prod", OWN)
    proposal = proposed(stored_choice(prod, staging), prod)
    assert proposal.launch == replace(prod.spec.launch, knobs={"max_num_seqs": 48})


@pytest.mark.parametrize(
    ("command", "launcher", "more", "said"),
    [
        ("", {}, {"url": "http://127.0.0.1:9"}, "attached by its URL"),
        ("vllm serve m", {}, {"gpu_model": "B200"}, "measured on B200, and prod has H100"),
        ("sglang serve --model-path m", {}, {"engine": "sglang"}, "Its engine is sglang"),
        ("tailtuner-emulator serve m", {}, {}, "the simulated server"),
        ("vllm serve m", DOCKER, {}, "It ran in Docker"),
        ("vllm serve m", ELSEWHERE, {}, "another machine's"),
        ("CUDA_VISIBLE_DEVICES=2,3 vllm serve m -tp 2", {}, {}, "takes 2 GPUs"),
        ("S3_SECRET=hunter22 vllm serve m", {}, {}, "only an admin"),
    ],
)
def test_a_winner_that_would_not_carry_over_is_refused(command, launcher, more, said):
    prod = stored("prod", OWN, gpu_model="H100")
    with pytest.raises(BadInput, match=said):
        proposed(stored_choice(prod, stored("other", command, launcher, **more)), prod)


def test_an_image_from_another_machine_takes_an_admin_and_its_paths_do_not_carry_over(operator_client):
    prod, launcher = stored("prod", "vllm serve m", DOCKER), ELSEWHERE | {"docker": {"image": "vllm:2"}}
    choice = stored_choice(prod, stored("staging", "vllm serve m", launcher))
    assert "Only an admin" in held_because(proposed(choice, prod))
    with acting_as(command_line_actor()):
        proposal = proposed(choice, prod)
    shown = operator_client.get(proposal.get_absolute_url()).text
    assert ("Its answers match" in shown, "your settings" in shown) == (True, False)
    operator_client.post(proposal.get_absolute_url(), {"approve": ""})
    assert prod.rollout_set.get().after.image == "vllm:2"
    with pytest.raises(BadInput, match="Its path /models/fp8 "):
        proposed(stored_choice(prod, stored("local", "vllm serve /models/fp8", launcher)), prod)
    with pytest.raises(BadInput, match=r"takes \$\(MODEL\) from"):
        proposed(stored_choice(prod, stored("named", "vllm serve '$(MODEL)'", launcher)), prod)


def test_only_what_was_compared_with_the_settings_in_force_is_applied_unseen(monkeypatch):
    staging, prod = stored("staging", "vllm serve m", DOCKER), stored("prod", "vllm serve m --dtype half", DOCKER)
    choice = stored_choice(staging, {"image": "vllm:2"})
    assert "nobody has compared" in held_because(proposed(choice, prod))
    proposal = proposed(choice, staging)
    choice.winner.study.row().update(quality=SAME | {"verdict": "inconclusive"})
    assert "not shown to give" in held_because(proposal)
    choice.delete()
    proposal.refresh_from_db()
    assert "Nobody has compared" in held_because(proposal)

    smaller = stored_choice(staging, {"image": "vllm:2"}, rate_rps=6)
    assert "takes 40% less traffic" in held_because(proposed(smaller, staging))
    monkeypatch.setattr(winners, "measured_peak_rps", lambda _: 4.0)
    assert held_because(proposed(smaller, staging)) == ""


def test_a_variations_figures_are_not_its_targets_until_it_is_rolled_out():
    prod = stored("prod", "vllm serve m --max-num-seqs 48", DOCKER)
    choice = stored_choice(prod, {"image": "vllm:2"})
    own, varied = (each.study for each in choice.candidates.all())
    for study in (own, varied):
        study.row().update(baseline=study.best)
        study.best.row().update(number=2)  # The first is a short trial.
    day, monitor = timedelta(days=1), SimpleNamespace(target=prod, target_id=prod.pk, slo=SLO)
    at = own.best.started_at or timezone.now()
    assert period_factsheet(prod, at - day, at + day, Inputs()).result.run == own.best_id
    assert (find_tuning(monitor).study, bool(find_tuning(monitor).knee_rps)) == (own.pk, True)
    settle(proposals.approve(proposed(choice, prod), by="operator"), prod, Outcome.PROMOTED, "")
    assert (find_tuning(monitor).study, bool(find_tuning(monitor).knee_rps)) == (varied.pk, True)
    prod.take(Launch(prod.knobs, image="vllm:3"))
    assert find_tuning(monitor).knee_rps is None


def test_a_winner_that_the_target_runs_already_is_not_applied_again_for_noise(monkeypatch):
    monkeypatch.setattr(proposals, "gains_only_noise", lambda study: True)
    choice = stored_choice(staging := stored("staging", "vllm serve m", DOCKER), {"image": "vllm:2"})
    prod = stored("prod", "vllm serve m --max-num-seqs 50", {"docker": {"image": "vllm:2"}})
    assert "within the noise" in held_because(proposed(choice, prod))
    assert held_because(proposed(choice, staging)) == ""


def test_a_proposed_command_does_not_undo_a_later_edit():
    prod = stored("prod", OWN)
    proposal = proposed(stored_choice(prod, stored("other", "vllm serve m")), prod)
    managed({}, "vllm serve patched", target=prod).save()
    with pytest.raises(BadInput, match="would undo that"):
        proposals.approve(proposal, by="operator")


def test_a_choice_with_no_winner_has_nothing_to_roll_out():
    choice = stored_choice(prod := stored("prod", OWN), {"command": "vllm serve n"})
    choice.result["choice"] = None
    with pytest.raises(BadInput, match="has no winner"):
        proposed(choice, prod)


def test_its_factsheet_opens_with_the_decision_and_a_link_shows_no_prompt_target_or_registry(
    operator_client, monkeypatch
):
    monkeypatch.setattr("console.factsheets.builders.gain_sentences", lambda _: [])
    choice = stored_choice(stored("blue", "vllm serve m", DOCKER), {"image": "vault:5000/team/vllm:2"})
    sheet = choice_factsheet(choice, Inputs())
    assert (sheet.result.run, "For 40 req/s, 2 × blue" in sheet.headline) == (choice.winner.study.best_id, True)
    wanted = (
        "Candidates",
        "the reference",
        "18.0 to 22.0",
        "41.2",
        "KL 0.0011",
        "0.008 nats",
        SCOPE,
        "tailtuner choose",
    )
    for name, text in texts_of(sheet).items():
        assert [each for each in wanted if "".join(each.split()) not in text] == [], name
    version = publish(sheet, published_by="test")
    jsonschema.validate(json.loads(version.document), json_schema())
    assert [each for each in ("private plan", "10.1.2.3") if each in version.document] == []
    assert [each for each in ("blue", "vault") if each in version.shared_document] == []
    shared = version.sheet(shared=True)
    assert all("candidate 2 (image=vllm:2)" in each for each in (shared.headline, shared.summary.decision))
    assert "Candidates" in operator_client.get(reverse("choice-factsheet", args=[choice.pk])).text
    assert study_factsheet(choice.winner.study, Inputs()).quality.verdict == "same"
    with pytest.raises(BadInput, match="prices that it was made with"):
        choice_factsheet(choice, Inputs(price_per_hour=1))
