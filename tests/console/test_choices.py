"""A choice's course and its decision. Each candidate's study is made up, and takes a moment."""

import json
import threading
import time
from argparse import Namespace
from datetime import timedelta
from types import SimpleNamespace

import numpy as np
import pytest
from django.urls import reverse
from django.utils import timezone

from benchmarks.errors import BadInput, ServerFailed
from benchmarks.options import Upload
from benchmarks.quality.tokenisers import REMEDY
from benchmarks.workloads.spec import Load
from console.accounts.roles import Actor, Role, acting_as, command_line_actor
from console.alerts.models import Alert
from console.choices import jobs
from console.choices.candidates import listed_candidates, spec_of
from console.choices.models import Choice
from console.choices.requests import ChoiceRequest, Terms
from console.choices.services import resolve_choice, start_choice
from console.choices.summaries import choice_json
from console.cli.choices import report_choose
from console.cli.main import run_locally
from console.cli.parsers import parser
from console.jobs import registry
from console.jobs.claims import process_is_ending
from console.jobs.services import execute, request_stop
from console.retention.services import forget_unused_files
from console.rollouts.models import Proposal
from console.runs.jobs import RunSeries
from console.schedules import turns
from console.schedules.job import ScheduledJob
from console.schedules.models import Schedule
from console.schedules.services import Policy, save_schedule
from console.settings_file.services import export_yaml, load_yaml
from console.studies import jobs as _registers_studies  # noqa: F401
from console.studies.models import Study
from console.studies.services import resume_study
from console.targets.models import Server, Target
from console.targets.requests import TargetRequest
from console.targets.services import apply_request
from console.workloads.models import StoredFile
from tests.support.api import Api
from tests.support.commands import wait_for
from tests.support.measuring import records_of, report_of

SLO, MARKUP = "e2e:p99<=2s", "<script>alert(1)</script>"
LOAD = {"slo": (SLO,), "prompt_tokens": "8", "output_tokens": "11"}


@pytest.fixture(autouse=True)
def _admin():
    with acting_as(command_line_actor()):
        yield


@pytest.fixture
def studies(monkeypatch):
    """A command's variables say what its study finds: TAKES req/s, ANSWERS, or FAILS."""
    seen = SimpleNamespace(running=[], beside={}, budgets_s={}, to_beat={}, hold=threading.Event())
    seen.hold.set()

    def made_up(study, claim):
        name, said = study.candidate.name, study.spec.command.env
        seen.beside[name], seen.budgets_s[name] = set(seen.running), study.plan.budget_s
        seen.running.append(name)
        try:
            if "FAILS" in said:
                raise ServerFailed(f"It exited.\n{MARKUP}")
            if "FOREIGN" in said:
                raise BadInput(f"It has another tokeniser. {REMEDY}")
            if study.plan.quality_role == "reference":
                claim.save(study, answers={"format": 1})
            answers = wait_for(lambda: claim.should_stop() or study.row().get().answers)
            wait_for(lambda: claim.should_stop() or seen.hold.is_set())
            time.sleep(0.1)
            seen.to_beat[name] = study.row().get().load_to_beat
            if not claim.should_stop():
                _conclude(study, claim, said, "inconclusive" if answers.get("problem") else said.get("ANSWERS", "same"))
        finally:
            seen.running.remove(name)

    monkeypatch.setitem(registry._executors, "study", made_up)
    monkeypatch.setattr(jobs, "_POLL_S", 0.01)
    return seen


def _conclude(study, claim, said, verdict):
    if study.plan.quality_role == "candidate":
        claim.save(study, quality={"verdict": verdict, "summary": "", "scope": "", "examples": [{"prompt": MARKUP}]})
    if not (rate := float(said["TAKES"]) * (2 if "quantization" in study.spec.knobs else 1)):
        claim.save(study, verdict="missed")
    elif verdict != "differs":
        load = Load(rate_rps=rate, duration_s=100 / rate)
        report = report_of(records_of(np.full(100, 0.1), rate_rps=rate), SLO, load=load)
        own = {
            "study": study,
            "number": 1,
            "counts": True,
            "restarted": True,
            "start_s": 90,
            "server": {"version": "1"},
        }
        run = RunSeries(study, claim).new_run(load, report=report, knobs={"rate": rate}, state="completed", **own)
        run.save()
        if "CRASHES_AT" in said:
            crash = own | {"number": 2, "state": "failed", "error": "It exited."}
            RunSeries(study, claim).new_run(Load(rate_rps=float(said["CRASHES_AT"]), duration_s=1), **crash).save()
        interval = [0.95 * rate, None if "NO_LIMIT" in said else 1.1 * rate]
        if "SERVED" in said:
            claim.save(run, report=report | {"goodput_rps": float(said["SERVED"])})
        findings = {"confirmed": "SERVED" not in said, "warnings": [], "capacity": {"interval": interval}}
        findings |= {"dropped": True, "confirmed": False, "capacity": None} if "DROPPED" in said else {}
        claim.save(study, best=run, verdict="inconclusive", findings=findings | {"safe_to_automate": False})


def stored(name, says, *, gpus="0", flags="", price=2.8, **more):
    launch = f"CUDA_VISIBLE_DEVICES={gpus} {says} vllm serve m {flags}"
    given = {"launch": launch, "price_per_hour": price, "gpu_model": "H100"} | more
    apply_request(target := Target(name=name), TargetRequest.of(given))
    target.save()
    return target


def asked(*names, **more):
    return resolve_choice(ChoiceRequest.of(LOAD | {"targets": names} | more))


def chosen(*names, **more):
    execute(choice := start_choice(**asked(*names, **more), created_by="test"))
    return Choice.objects.get(pk=choice.pk)


def column(choice, key):
    return [each[key] for each in choice_json(choice)["candidates"]]


def status(choice):
    return report_choose(Namespace(json=False), choice)


def test_the_cheapest_fleet_with_the_same_answers_is_chosen(studies):
    stored("prod", "TAKES=7")
    stored("FP8", "TAKES=14")
    stored("two", "TAKES=20", gpus="0,1", flags="-tp 2", price=5.6)
    stored("int4", "TAKES=40 ANSWERS=differs")
    stored("mute", "TAKES=40 ANSWERS=inconclusive")
    stored("broken", "FAILS=1")
    choice = chosen("prod", "broken", "FP8", "two", "int4", "mute", rate_rps=40)
    result = choice_json(choice)
    assert result["summary"].startswith(
        "✓ For 40 req/s, 3 × FP8 on one H100 each, plus one spare: 8,180 a month against 14,300. Its answers match."
    )
    assert ("different answers: int4" in result["summary"], "same answers: mute" in result["summary"]) == (True, True)
    assert (result["choice"], status(choice), column(choice, "gpus")) == ("FP8", 0, [1, 1, 1, 2, 1, 1])
    assert column(choice, "goodput_rps_per_gpu") == [7, None, 14, 10, None, 40]
    assert column(choice, "cost_per_million_tokens")[3] == pytest.approx(5.6 / 3600 / 20 / 11 * 1e6)
    assert column(choice, "intervals")[0]["replicas"] == [6, 7]
    assert [each and each["verdict"] for each in column(choice, "quality")[:3]] == [None, None, "same"]
    # Against 7 replicas, and then 4; a replica of two GPUs must then take it all.
    assert (studies.to_beat["FP8"], studies.to_beat["two"]) == (pytest.approx(40 / 6), 40)


def test_those_on_other_gpus_run_side_by_side_and_the_rest_share_the_budget(studies):
    stored("prod", "TAKES=7")
    stored("beside", "TAKES=7", gpus="1")
    stored("both", "TAKES=7", gpus="0,1")
    stored("last", "TAKES=7", gpus="1,0")
    choice = chosen("prod", "beside", "both", "last", budget_s=3000)
    assert studies.beside == {"prod": set(), "beside": {"prod"}, "both": set(), "last": set()}
    # These end early, and leave their time to those that follow.
    assert studies.budgets_s == pytest.approx({"prod": 1000, "beside": 1000, "both": 1500, "last": 3000}, abs=10)
    assert 2980 < studies.budgets_s["last"] < 2999.9
    assert choice_json(choice)["summary"].startswith("✓ Keep the reference. The cheapest is prod on one H100: 10.1 per")


@pytest.mark.parametrize(
    ("own", "other", "winner", "exit_status", "words"),
    [
        ("FAILS=1", "TAKES=14", None, 98, "No candidate was shown to meet"),
        ("TAKES=0", "TAKES=14", "other", 0, "It misses the SLO"),
        ("TAKES=0", "TAKES=0", None, 99, "No candidate meets"),
        ("TAKES=7", "TAKES=1 DROPPED=1", "prod", 0, "Keep the reference"),
        ("TAKES=7", "FAILS=1", "prod", 98, "Not measured: other"),
        ("TAKES=7", "TAKES=14 CRASHES_AT=12", "prod", 98, "Not measured: other"),
        ("TAKES=7", "TAKES=14 CRASHES_AT=20", "other", 0, "Its answers match"),
        ("TAKES=7", "TAKES=14 SERVED=5", "prod", 98, "Keep the reference"),
        ("TAKES=7", "TAKES=6 NO_LIMIT=1", "prod", 98, "Perhaps as cheap: other"),
        ("TAKES=7", "TAKES=7.5", "other", 98, "? Do not switch yet: other looks cheaper"),
    ],
)
def test_it_claims_no_more_than_was_measured(studies, own, other, winner, exit_status, words):
    stored("prod", own)
    stored("other", other)
    result = choice_json(choice := chosen("prod", "other"))
    assert (result["choice"], status(choice), words in result["summary"]) == (winner, exit_status, True)
    assert result["safe_to_automate"] == (exit_status == 0)


def test_a_saving_within_the_noise_is_not_given_as_two_costs(studies):
    stored("prod", "TAKES=7")
    stored("other", "TAKES=7.5")
    choice = chosen("prod", "other", rate_rps=300)
    assert (choice.result["choice"], status(choice)) == ("other", 98)
    assert not any(map(str.isdigit, choice_json(choice)["summary"]))
    assert column(choice, "outcome")[1] == "It looks the cheapest, but that is not proved."


def test_with_no_candidate_measured_it_fails_with_their_causes(studies):
    stored("prod", "FAILS=1")
    stored("other", "FAILS=1")
    choice = chosen("prod", "other")
    assert (choice.state, choice.error.count("It exited.")) == ("failed", 2)


def _running(*names):
    thread = threading.Thread(target=execute, args=(choice := start_choice(**asked(*names), created_by="test"),))
    thread.start()
    wait_for(lambda: Study.objects.filter(state="running", answers__isnull=False).exists())
    return choice, thread


def test_it_is_refused_as_soon_as_no_rival_has_the_references_tokeniser(studies):
    stored("prod", "TAKES=7")
    stored("other", "FOREIGN=1", gpus="1")
    studies.hold.clear()
    choice = chosen("prod", "other")
    assert (choice.state, "prod and other have different tokenisers" in choice.error) == ("failed", True)
    assert Study.objects.get(target__name="prod").state == "stopped"


def test_a_target_that_is_deleted_meanwhile_is_measured_to_the_end(studies):
    stored("prod", "TAKES=7")
    other = stored("other", "TAKES=14", gpus="1")
    studies.hold.clear()
    _, thread = _running("prod", "other")
    wait_for(lambda: "other" in studies.running)
    other.delete()
    studies.hold.set()
    thread.join()
    assert column(Choice.objects.get(), "load") == [7, 14]


def test_a_stop_ends_its_studies_and_makes_no_choice(studies):
    stored("prod", "TAKES=7")
    stored("other", "TAKES=14")
    studies.hold.clear()
    choice, thread = _running("prod", "other")
    request_stop(choice)
    thread.join()
    choice.refresh_from_db()
    assert (choice.state, choice.winner, status(choice), Study.objects.get().state) == ("stopped", None, 98, "stopped")
    with pytest.raises(BadInput, match="part of a choice"):
        resume_study(Study.objects.get().pk)


def test_another_worker_takes_it_up(studies, settings):
    settings.HAS_SHARED_BROKER = True
    stored("prod", "TAKES=7")
    stored("other", "TAKES=14")
    studies.hold.clear()
    _, thread = _running("prod", "other")
    process_is_ending.set()
    try:
        thread.join()
    finally:
        process_is_ending.clear()
    studies.hold.set()
    assert execute(Choice.objects.get(state="queued"))
    assert (Choice.objects.get().winner.name, Study.objects.count()) == ("other", 2)


def test_a_candidate_on_another_queue_goes_to_its_workers(studies, queued):
    stored("prod", "TAKES=7")
    stored("far", "TAKES=14", queue="rack")
    choice, thread = _running("prod", "far")
    assert execute(wait_for(Study.objects.filter(inline=False).first))
    thread.join()
    assert (Choice.objects.get().winner.name, queued[:2]) == ("far", [choice.stream, Study.objects.first().stream])


def test_the_gpus_that_a_server_would_inherit_limit_its_parallelism(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    apply_request(target := Target(name="prod"), TargetRequest.of({"launch": "vllm serve m", "price_per_hour": 1}))
    target.save()
    with pytest.raises(BadInput, match="may see only 1"):
        listed_candidates(Terms(targets=("prod",), vary={"tensor_parallel_size": "2"}))


def test_variations_are_each_mix_that_the_target_does_not_have_already():
    stored("prod", "", gpus="0,1", flags="-tp 2", price=5.6, docker="vllm:1")
    vary = {"precision": "fp8, float16", "tensor_parallel_size": "1,2"}
    candidates = listed_candidates(terms := Terms(targets=("prod",), vary=vary))
    specs = {each.name: spec_of(each, terms) for each in candidates}
    one = specs["prod (precision=fp8, tensor_parallel_size=1)"]
    assert (len(specs), one.gpus_with({}), one.price_per_hour, one.own_knobs["quantization"]) == (6, 1, 2.8, "fp8")
    assert specs["prod (precision=float16)"].own_knobs["dtype"] == "float16"
    terms = Terms(targets=("prod",), vary={"image": "vllm:2", "drafter": "none,eagle3:org/draft"})
    *_, both = (spec_of(each, terms) for each in listed_candidates(terms))
    drafter = {"method": "eagle3", "num_speculative_tokens": 4, "model": "org/draft"}
    assert (both.image, json.loads(both.command.value_of("--speculative-config"))) == ("vllm:2", drafter)
    assert Target.objects.get().spec.own_knobs["spec_width"] == 0


@pytest.mark.parametrize(
    ("names", "more", "words"),
    [
        ((), {}, "No target was given"),
        (("prod",), {}, "2 to 16 candidates"),
        (("prod", "prod"), {}, "given twice"),
        (("prod", "absent"), {}, "no target 'absent'"),
        (("prod", "free"), {}, "free has no price"),
        (("prod", "euros"), {}, "prod's is in no currency, and euros's is in EUR"),
        (("prod", "other"), {"slo": ()}, "needs an SLO"),
        (("prod", "other"), {"budget_s": 120}, "takes about 60 s to start.*2 candidates take turns"),
        (("prod", "foreign"), {}, "different tokenisers"),
        (("prod",), {"vary": {"tensor_parallel_size": "2"}}, "may see only 1"),
        (("prod",), {"vary": {"image": "vllm:2"}}, "does not run in Docker"),
        (("prod",), {"vary": {"rate": "1,2"}}, "own capacity"),
        (("prod",), {"vary": {"precision": "fp8,"}}, "is blank"),
        (("prod",), {"vary": {"max_num_seqs": ",".join(map(str, range(1, 99)))}}, "Give fewer"),
        (("serving",), {"vary": {"precision": "fp8"}}, "--allow-restart"),
        (("serving",), {"vary": {"precision": "fp8"}, "may_restart": True, "budget_s": 200}, "is too small"),
        (("awq",), {"vary": {"precision": "bf16"}}, "is quantised"),
    ],
)
def test_bad_input_is_refused_at_once(tmp_path, names, more, words):
    for name, vocabulary in (("prod", {"a": 0}), ("foreign", {"b": 0})):
        (folder := tmp_path / name).mkdir()
        (folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": vocabulary}}))
        stored(name, "", flags=f"--tokenizer {folder}")
    stored("other", "")
    stored("awq", "", flags="--quantization awq")
    stored("free", "", price=None)
    stored("euros", "", currency="EUR")
    Server.objects.create(target=stored("serving", ""))
    with pytest.raises(BadInput, match=words):
        start_choice(**asked(*names, **more), created_by="test")
    assert not Choice.objects.exists()


@pytest.mark.parametrize("vary", [{"image": "evil:1"}, {"drafter": "eagle:evil/code"}, {"precision": "../evil"}])
def test_only_an_admin_names_code_to_run(vary):
    stored("prod", "", docker="vllm:1")
    with acting_as(Actor("op", "page", Role.OPERATOR)):
        assert start_choice(**asked("prod", vary={"precision": "fp8", "drafter": "ngram"}), created_by="op")
        with pytest.raises(BadInput, match="Only an admin"):
            start_choice(**asked("prod", vary=vary), created_by="op")


def test_the_form_and_the_api_and_who_reads_the_prompts(studies, operator_client, chosen):
    prod, broken = stored("prod", "TAKES=7"), stored("broken", "FAILS=1")
    form = chosen | {"target": prod.pk, "others": [prod.pk, broken.pk], "precision": "fp8", "budget": "30m"}
    refused = operator_client.post(reverse("choice-new"), form | {"tensor_parallel_size": "x"})
    assert list(refused.context["form"].errors) == ["tensor_parallel_size"]
    page = operator_client.post(reverse("choice-new"), form).url
    execute(choice := Choice.objects.get())
    html = operator_client.get(page).content.decode()
    assert ("The cheapest is prod (precision=fp8)" in html, MARKUP in html, html.count("&lt;script")) == (
        True,
        False,
        2,
    )
    operator, viewer = Api(Role.OPERATOR), Api(Role.VIEWER)
    examples = [api(f"GET /choices/{choice.pk}")["candidates"][2]["quality"]["examples"] for api in (operator, viewer)]
    assert examples == [[{"prompt": MARKUP}], []]
    started = operator.finished("POST /choices", {"targets": ["prod"], "vary": {"precision": "fp8"}, "slo": [SLO]})
    assert [each["choice"] for each in viewer("GET /choices")["items"]] == ["prod (precision=fp8)"] * 2
    assert (started["choice"], started["state"]) == (None, "queued")


def test_a_schedule_tells_of_a_new_winner_once_and_proposes_it(studies, monkeypatch):
    monkeypatch.setattr(turns, "live_workers", lambda queue: [SimpleNamespace(free_slots=1)])
    stored("prod", "TAKES=7")
    values = asked("prod", vary={"precision": "fp8"})
    policy, job = Policy(winner="propose"), ScheduledJob.of(**values)
    schedule = save_schedule("monthly", cron="0 3 1 * *", job=job, target=values["target"], policy=policy)
    notes = []
    for _ in range(2):
        execute((turn := turns.run_now(Schedule.objects.get())).choice)
        turns.advance(turn.pk)
        notes.append(schedule.turns.first().note)
    assert (Alert.objects.filter(kind="scheduled_result").count(), Proposal.objects.get().changes) == (
        1,
        {"quantization": "fp8"},
    )
    assert ("waits for an operator" in notes[0], "has the same winner" in notes[1]) == (True, True)


def test_a_schedule_does_not_propose_a_winner_that_is_in_force(studies, monkeypatch):
    monkeypatch.setattr(turns, "live_workers", lambda queue: [SimpleNamespace(free_slots=1)])
    stored("staging", "TAKES=7")
    policy = Policy(winner="propose", rollout_target=stored("prod", "TAKES=7", knobs={"quantization": "fp8"}))
    job = ScheduledJob.of(**(values := asked("staging", vary={"precision": "fp8"})))
    schedule = save_schedule("monthly", cron="0 3 1 * *", job=job, target=values["target"], policy=policy)
    execute((turn := turns.run_now(schedule)).choice)
    turns.advance(turn.pk)
    assert ("would change nothing on prod" in schedule.turns.get().note, Proposal.objects.count()) == (True, 0)


def test_its_prompts_are_kept_until_it_ends(studies, tmp_path):
    stored("prod", "FAILS=1"), stored("other", "FAILS=1")
    (file := tmp_path / "prompts.txt").write_text("A private prompt\n")
    request = ChoiceRequest.of({"slo": (SLO,), "targets": ("prod", "other"), "prompts": Upload(file.name, file)})
    choice = start_choice(**resolve_choice(request), created_by="test")
    StoredFile.objects.update(stored_at=timezone.now() - timedelta(days=1))
    forget_unused_files()
    assert StoredFile.objects.exists()
    execute(choice)
    forget_unused_files()
    assert not StoredFile.objects.exists()


def test_every_way_to_schedule_it_stores_the_same_terms(operator_client, chosen):
    prod, other = stored("prod", ""), stored("other", "")
    vary, when = {"precision": "fp8,float16"}, {"cron": "0 3 1 * *"}
    terms = {"may_restart": True, "budget_s": 7200, "spare": 2, "tolerance": 0.02}
    flags = "--target prod other --vary precision=fp8,float16 --allow-restart --budget 2h --spare 2 --tolerance 0.02"
    words = ["schedule", "add", "flags", "--cron", when["cron"], "--", "choose", *flags.split(), "--slo", SLO]
    run_locally(parser().parse_args([*words, "--rate", "40"]))
    body = terms | {"targets": ["prod", "other"], "vary": vary, "slo": [SLO], "rate_rps": 40}
    assert Api()("PUT /schedules/api", when | {"choose": body})["kind"] == "choose"
    form = chosen | terms | vary | when | {"target": prod.pk, "others": [other.pk], "budget": "2h", "rate_rps": 40}
    policy = {"name": "form", "time_zone": "UTC", "notify": "changes", "winner": "keep"}
    assert operator_client.post(reverse("schedule-choice"), form | policy, follow=True).redirect_chain
    exported = export_yaml()
    assert load_yaml(exported, secrets={}) == []
    Schedule.objects.all().delete()
    load_yaml(exported, secrets={})
    asked_for = [(each.job.terms, each.job.load.rate_rps) for each in Schedule.objects.all()]
    assert asked_for == [(Terms(targets=("prod", "other"), vary=vary, **terms), 40)] * 3
