"""What a study makes of faults that are not its settings', and what it claims when it is cut short.

The study's own loop runs, on a made-up server whose trials take no time.
"""

import importlib
import time
from argparse import Namespace
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
from django.apps import apps
from django.db import connection

from benchmarks.endpoint import Endpoint
from benchmarks.engines.catalog import VLLM
from benchmarks.engines.command import parse_command
from benchmarks.errors import BadInput, CannotMeasure, Disturbed, ServerDisturbed, ServerFailed, Stopped
from benchmarks.launchers.base import Attached
from benchmarks.reports.warnings import warning
from benchmarks.slo import parse_slo
from benchmarks.workloads.spec import Load
from console.accounts.roles import Actor, Role, acting_as
from console.cli.studies import report_tune
from console.core.secrets import Secrets
from console.jobs.services import execute
from console.studies import jobs, trial_server
from console.studies.models import Study
from console.studies.services import resume_study, start_study, start_sweep
from console.studies.summaries import gain_sentences, study_headline, study_json, sweep_result
from console.targets.models import Target
from tests.support.measuring import SHORT, records_of, report_of
from tuner.searches import SearchSpec
from tuner.space import parse_space

SLO, URL = "e2e:p99<=1s", "http://127.0.0.1:9"
BATCHES = {"knobs": "max_num_seqs=1,4", "start": "max_num_seqs=1"}


class MadeUpServer(Attached):
    """Its goodput is 20 req/s for each place in its batch or user. `fault` gives what spoils an attempt."""

    def __init__(self):
        super().__init__(Endpoint(url=URL))
        self.__dict__.update(starts=[], reached=[], info={"model": "m"}, problem="")
        self.change(start_fault=lambda knobs: None, fault=lambda run: None)

    def change(self, **values):
        self.__dict__.update(values)

    def start(self, knobs, should_stop, live=False):
        self.starts.append(knobs)
        if error := self.start_fault(knobs):
            raise error
        return self.endpoint

    def measure_run(self, run, claim, **_):
        self.reached.append((run.spec.url, run.study.secrets.api_key))
        if isinstance(fault := self.fault(run), Exception):
            raise fault
        if fault == "pause":
            claim.save(run.study, stop_requested=True, pause_requested=True)
            claim._stop.set()
            raise Stopped
        rate_rps = run.load.rate_rps or 20 * min(run.knobs.get("max_num_seqs") or run.load.concurrency, 64)
        e2e_s = np.full(50 if fault == "strays" else int(rate_rps * 30), 5.0 if fault == "late" else 0.1)
        e2e_s[: {"strays": 1, "errors": 100}.get(fault, 0)] = np.nan
        load = Load(rate_rps=rate_rps, duration_s=len(e2e_s) / rate_rps)
        report = report_of(records_of(e2e_s, rate_rps=rate_rps), *run.slo_specs, load=load)
        report["errors"] = [each | {"kind": "http_500"} for each in report["errors"]]
        if fault in ("client_limited", "tpot_unmeasured"):
            report |= {"within_slo": False, "verdict": "inconclusive"} if run.slo else {}
            report["warnings"] = [warning(fault, f"Was {fault}.")]
            report["objectives"] = [each | {"verdict": "inconclusive"} for each in report["objectives"]]
            report |= {"goodput_rps": None} if fault == "tpot_unmeasured" else {}
        claim.save(run, report=report, server=self.info)


@pytest.fixture
def server(monkeypatch):
    made_up = MadeUpServer()
    monkeypatch.setattr(jobs, "launcher_for", lambda study, claim: nullcontext(made_up))
    monkeypatch.setattr(trial_server, "measure_run", made_up.measure_run)
    monkeypatch.setattr(trial_server, "token_problem", lambda *_, **__: made_up.problem)
    monkeypatch.setattr(jobs, "_PAUSE_BETWEEN_ATTEMPTS_S", 0)
    return made_up


def managed():
    command = parse_command("vllm serve m")[0].stored()
    return Target.objects.get_or_create(name="managed", defaults={"command": command})[0]


def attached(api_key=""):
    return Target.objects.create(name="attached", url=URL, sealed_secrets=Secrets(api_key=api_key).seal())


def ran(study):
    execute(study)
    return Study.objects.get(pk=study.pk)


def studied(target=None, *, knobs="concurrency=1,4", start="concurrency=1", strategy="grid", **more):
    space, start = parse_space(knobs.split(), VLLM), VLLM.parse_assignments(start.split())
    request = SearchSpec(space=space, start=start, strategy=strategy, **({"budget_s": 200} | more))
    job = {"slo": parse_slo([SLO]), "workload": SHORT, "created_by": "test"}
    load = Load(duration_s=1, concurrency=None if {"concurrency", "rate"} & start.keys() else 64)
    return ran(start_study(request, target=target or attached(), load=load, **job))


def swept(slo=(SLO,)):
    (loads,) = parse_space(["concurrency=1,4"], VLLM)
    job = {"slo": parse_slo(slo), "workload": SHORT, "load": Load(duration_s=1, concurrency=1), "created_by": "test"}
    return ran(start_sweep(target=attached(), loads=loads, points=2, **job))


def in_second_trial(*faults, then=None):
    left = iter(faults)
    return lambda run: next(left, then) if run.number == 2 else None


def exit_status(study):
    return report_tune(Namespace(json=True), study)


@pytest.mark.parametrize(
    "fault",
    [
        Disturbed("A load process ended early."),
        ServerDisturbed("The tunnel closed."),
        CannotMeasure("/v1/models answered HTTP 500."),
        Stopped(),  # By itself: nobody asked for it.
        "client_limited",
        "strays",
    ],
    ids=repr,
)
def test_a_spoilt_trial_is_repeated_and_can_still_win(server, fault):
    server.change(fault=in_second_trial(fault))
    study = studied(managed(), **BATCHES)
    result = study_json(study)
    assert (study.best.knobs["max_num_seqs"], study.best.number, exit_status(study)) == (4, 2, 0)
    assert ([each["state"] for each in result["trials"]], len(result["set_aside"])) == (["completed"] * 2, 1)
    assert result["restarts"] == (3 if isinstance(fault, ServerFailed) else 2)
    assert studied(managed(), **BATCHES).plan.lessons.failures == ()


@pytest.mark.parametrize("error", [ServerDisturbed("The pod is unschedulable."), CannotMeasure("ssh timed out.")])
def test_a_start_that_keeps_being_hindered_ends_the_study_and_is_tried_again_later(server, error):
    server.change(start_fault=lambda knobs: knobs["max_num_seqs"] == 4 and error)
    study = studied(managed(), **BATCHES)
    assert (study.state, study.verdict, len(server.starts)) == ("failed", "inconclusive", 1 + 3)
    assert f"in 3 attempts, which says nothing of its setting. Mend the cause, and resume {study}" in study.error
    assert study_headline(study).startswith("? The study is unfinished. Only your settings were measured")
    assert studied(managed(), **BATCHES).plan.lessons.failures == ()
    server.change(start_fault=lambda knobs: None)
    study = ran(resume_study(study.pk))
    assert (study.best.knobs["max_num_seqs"], exit_status(study)) == (4, 0)


def after(monkeypatch, took_s, fault):
    """The fault, once that long has passed on the study's clock."""
    now = jobs.time.monotonic
    for module in (jobs, trial_server):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: now() + took_s, sleep=time.sleep))
    return fault


def test_spoilt_attempts_never_take_a_study_past_its_budget_and_a_resume_has_that_time_again(server, monkeypatch):
    hindered = ServerDisturbed("The pod is unschedulable.")
    server.change(start_fault=lambda knobs: knobs["max_num_seqs"] == 4 and after(monkeypatch, 300, hindered))
    study = studied(managed(), budget_s=200, **BATCHES)
    assert (study.state, len(server.starts)) == ("failed", 2)
    assert "could not be measured in the budget" in study.error
    assert "unschedulable" in study.error
    server.change(start_fault=lambda knobs: None)
    assert ran(resume_study(study.pk)).best.knobs["max_num_seqs"] == 4


def test_the_time_of_a_spoilt_attempt_is_spent_also_after_a_pause(server, monkeypatch):
    faults = iter([lambda: None, lambda: after(monkeypatch, 120, Disturbed("It died.")), lambda: None, lambda: "pause"])
    server.change(fault=lambda run: next(faults, lambda: None)())
    study = ran(resume_study(studied(knobs="concurrency=1,4,16", budget_s=200).pk))
    assert (study.state, study.best.number) == ("completed", 3)
    assert 120 < study_json(study)["spent_s"] < 150


def test_a_doubtful_result_stands_where_the_budget_has_no_room_to_repeat_it(server, monkeypatch):
    server.change(fault=lambda run: after(monkeypatch, 150, "strays") if run.number == 2 else None)
    assert (studied(budget_s=200).state, len(server.reached)) == ("completed", 2)


@pytest.mark.parametrize(("start", "fault", "status"), [("concurrency=4", None, 0), ("concurrency=1", "late", 99)])
def test_a_baseline_at_the_end_of_the_loads_can_settle_the_answer(server, start, fault, status):
    server.change(fault=lambda run: fault)
    study = studied(start=start, strategy="auto")
    assert {each.knobs["concurrency"] for each in study.trials.exclude(role="proof")} == {int(start[-1])}
    assert exit_status(study) == status


def test_a_setting_that_crashes_costs_one_trial_and_is_remembered(server):
    server.change(start_fault=lambda knobs: knobs["max_num_seqs"] == 4 and ServerFailed("It exited."))
    study = studied(managed(), **BATCHES)
    assert (len(server.starts), exit_status(study)) == (2, 0)
    assert study_headline(study).startswith("✓ Nothing beat your settings")
    assert studied(managed(), **BATCHES).plan.lessons.failures == ({"max_num_seqs": 4},)


def test_a_setting_that_served_is_not_remembered_for_dying_under_more_load(server):
    server.change(fault=in_second_trial(ServerFailed("It exited.")))
    assert studied(managed()).failed_trials().count() == 1
    assert studied(managed()).plan.lessons.failures == ()


@pytest.mark.parametrize(("fault", "attempts"), [("strays", 2), ("errors", 1), ("late", 1)])
def test_errors_that_recur_or_abound_and_late_replies_are_a_result(server, fault, attempts):
    server.change(fault=in_second_trial(then=fault))
    study = studied()
    assert (len(server.reached), study.best.number, exit_status(study)) == (1 + attempts, 1, 0)


def test_a_server_that_gives_only_errors_is_not_said_to_be_silent(server):
    server.change(fault=in_second_trial(then="errors"), problem="HTTP 500: engine dead")
    assert "gives no token, even with the load gone (HTTP 500: engine dead)" in studied().failed_trials()[0].error


@pytest.mark.parametrize("run", [studied, swept, lambda: swept(slo=())])
def test_a_trial_that_might_have_won_and_was_never_judged_leaves_the_answer_open(server, run):
    server.change(fault=in_second_trial(then="client_limited"))
    study = run()
    said = sweep_result(study)["summary"] if study.is_sweep else study_headline(study)
    assert (study.state, len(server.reached), exit_status(study)) == ("completed", 3, 98)
    assert said.startswith("? Not every trial could be judged.")
    assert "Nothing beat" not in said


def test_an_unjudged_trial_above_a_load_that_missed_leaves_nothing_open(server):
    server.change(fault=lambda run: {4: "late", 16: "client_limited"}.get(run.knobs["concurrency"]))
    assert exit_status(studied(knobs="concurrency=1,4,16")) == 0


def test_a_confirmation_that_was_not_judged_does_not_refute_the_load_that_was_proved(server):
    server.change(fault=lambda run: "client_limited" if run.role == "confirmation" else None)
    study = studied(knobs="concurrency=1..64", strategy="auto")
    assert study.trials.filter(role="confirmation", counts=True).exists()
    assert (study.best.role, study_json(study)["proved"]["knobs"]) == ("proof", study.best.knobs)


def test_a_study_whose_tpot_cannot_be_measured_says_so_at_once(server):
    server.change(fault=lambda run: "tpot_unmeasured")
    study = studied()
    assert (study.state, study.error, len(server.reached)) == ("failed", "Was tpot_unmeasured.", 1)


def test_a_sweep_repeats_a_spoilt_load(server):
    server.change(fault=in_second_trial(Disturbed("A load process ended early.")))
    study = swept()
    assert ([each["load"] for each in sweep_result(study)["points"]], exit_status(study)) == ([1, 4], 0)


@pytest.mark.parametrize(("fault", "status", "said"), [("pause", 98, "unfinished"), ("errors", 0, "no result at")])
def test_a_sweep_that_lacks_its_higher_loads_does_not_ask_for_higher_ones(server, fault, status, said):
    server.change(fault=in_second_trial(fault), problem="the connection failed")
    study = swept()
    summary = sweep_result(study)["summary"]
    assert (exit_status(study), said in summary, "try higher" in summary) == (status, True, False)


@pytest.mark.parametrize("first", [None, "late"])
def test_a_paused_study_gives_no_verdict_on_what_it_has_not_tried(server, operator_client, first):
    server.change(fault=lambda run: "pause" if run.number == 2 else first)
    study = studied()
    page = operator_client.get(study.get_absolute_url()).text
    assert (study.state, study.verdict, exit_status(study)) == ("paused", "inconclusive", 98)
    assert "? The study is unfinished." in page
    assert not any(claim in page for claim in ("Nothing beat", "Nothing that was tried meets", "The winner"))


def test_a_paused_study_does_not_deny_a_probe_that_was_well_within_the_slo(server):
    server.change(fault=lambda run: {1: "late", 2: None}.get(run.number, "pause"))
    study = studied(knobs="rate=1..200", start="rate=100", strategy="auto")
    assert (study.best.number, study.findings["confirmed"]) == (2, False)
    assert study_headline(study).startswith("? The study is unfinished. It can take at least")


def test_a_budget_that_held_only_the_baseline_does_not_prove_it_best(server, monkeypatch):
    monkeypatch.setattr("tuner.searches.base.Search.expected_cost_s", lambda *_: 1e9)
    study = studied()
    assert (study.state, exit_status(study)) == ("completed", 98)
    assert study_headline(study).startswith("? Only your settings were measured")


def test_a_capacity_counts_a_rate_that_killed_the_server_as_too_much(server):
    server.change(fault=in_second_trial(ServerFailed("It exited.")))
    *_, sentence = gain_sentences(studied(managed(), knobs="rate=20,80", start="rate=20"))
    assert sentence.endswith("outside the SLO is 80.0 req/s.")


def test_unfinished_studies_of_the_first_release_lose_their_verdicts(server):
    done, paused = studied(managed()), studied()
    paused.row().update(state="paused")
    migration = importlib.import_module("console.studies.migrations.0002_target_digests")
    migration._reopen_verdicts(apps, SimpleNamespace(connection=connection))
    assert [Study.objects.get(pk=each.pk).verdict for each in (done, paused)] == ["met", "inconclusive"]


FREE_MEMORY = "Free memory on device cuda:0 (48/80 GiB) on startup is less than desired GPU memory utilization (0.9)"
NO_CACHE = "No available memory for the cache blocks."
MEMORY_KNOBS = "max_num_seqs=1..512 max_num_batched_tokens=512..16384 spec_width=0..4"


@pytest.mark.parametrize(
    ("said", "knob", "starts_with", "more_knobs"),
    [
        (FREE_MEMORY, "gpu_memory_utilization", lambda share: share <= 0.6, "gpu_memory_utilization=0.2..0.95"),
        (NO_CACHE, "gpu_memory_utilization", lambda share: share > 0.92, "gpu_memory_utilization=0.2..0.98"),
        (NO_CACHE, "max_num_batched_tokens", lambda tokens: tokens <= 2048, ""),
        ("max_num_seqs (256) exceeds available Mamba cache blocks (20).", "max_num_seqs", lambda seqs: seqs <= 20, ""),
        ("CUDA out of memory.", "max_num_batched_tokens", lambda tokens: tokens <= 2048, ""),
    ],
)
def test_a_baseline_that_lacks_memory_is_mended_with_the_knob_that_the_log_points_to(
    server, said, knob, starts_with, more_knobs
):
    start = "max_num_seqs=256 max_num_batched_tokens=8192" + " gpu_memory_utilization=0.9" * bool(more_knobs)
    server.change(
        start_fault=lambda knobs: not starts_with(knobs[knob]) and ServerFailed(f"It exited.\n{said}"),
        fault=lambda run: "pause",
    )
    study = studied(managed(), knobs=f"{MEMORY_KNOBS} {more_knobs}", start=start, strategy="auto")
    assert (study.state, starts_with(server.starts[-1][knob])) == ("paused", True)
    assert len(server.starts) <= 3


def test_a_lack_of_memory_that_no_tuned_knob_mends_ends_the_study_and_names_the_knob(server):
    server.change(start_fault=lambda knobs: ServerFailed(FREE_MEMORY))
    study = studied(managed(), knobs=MEMORY_KNOBS, start="", strategy="auto")
    assert (study.state, len(server.starts)) == ("failed", 1)
    assert "lower gpu_memory_utilization (--set, or tune it with --knob)" in study.error


def paused(server, target):
    server.change(fault=in_second_trial("pause"))
    return studied(target)


def edit(**values):
    Target.objects.update(**values)


def test_resume_takes_a_key_that_was_corrected_and_holds_the_refusals_against_nothing(server):
    wrong = CannotMeasure("It refused the API key.")
    server.change(fault=lambda run: wrong if run.number == 2 and run.study.secrets.api_key == "old" else None)
    study = studied(attached("old"))
    assert study.state == "failed"
    edit(sealed_secrets=Secrets(api_key="new").seal())
    study = ran(resume_study(study.pk))
    assert (server.reached[-1], study.best.number, exit_status(study)) == ((URL, "new"), 2, 0)
    assert "moved" not in str(study.findings["warnings"])


def test_a_key_that_is_replaced_during_a_trial_condemns_no_load(server):
    server.change(fault=in_second_trial(then="errors"), problem="HTTP 401: Unauthorized")
    study = studied()
    assert (study.state, study.failed_trials().count()) == ("failed", 0)


@pytest.mark.parametrize("has_measured", [False, True])
def test_resume_takes_a_corrected_url_without_the_old_key_and_says_if_trials_are_from_both(server, has_measured):
    server.change(fault=lambda run: "pause" if run.number > has_measured and run.spec.url == URL else None)
    study = studied(attached("old"))
    edit(url=f"{URL}0", sealed_secrets="")
    study = ran(resume_study(study.pk))
    assert (server.reached[-1], study.state) == ((f"{URL}0", ""), "completed")
    assert ("moved" in [each["code"] for each in study.findings["warnings"]]) == has_measured


def test_resume_keeps_what_was_given_for_that_study_alone(server):
    target = attached("stored")
    target.sealed_secrets = Secrets(api_key="typed").seal()
    study = paused(server, target)
    edit(gpu_model="H100", queue="")
    ran(resume_study(study.pk))
    assert server.reached[-1] == (URL, "typed")


def test_a_targets_new_key_does_not_go_to_a_url_that_was_given_in_place_of_its_own(server):
    target = attached("old")
    target.url, target.sealed_secrets = f"{URL}0", ""
    study = paused(server, target)
    edit(sealed_secrets=Secrets(api_key="new").seal())
    ran(resume_study(study.pk))
    assert server.reached[-1] == (f"{URL}0", "")


def test_a_study_of_the_first_release_takes_a_corrected_key_too(server):
    study = paused(server, attached("old"))
    study.row().update(target_digests=None)
    edit(sealed_secrets=Secrets(api_key="new").seal())
    assert resume_study(study.pk).secrets.api_key == "new"


def test_a_study_of_the_first_release_keeps_the_flags_that_it_was_given(server):
    target = managed()
    target.may_restart, target.model = True, "typed"
    study = paused(server, target)
    study.row().update(target_digests=None)
    spec = resume_study(study.pk).spec
    assert (spec.may_restart, spec.model) == (True, "typed")


def test_only_an_admin_resumes_with_a_key(server):
    study = paused(server, Target(url=URL))
    with acting_as(Actor("o", "test", Role.OPERATOR)), pytest.raises(BadInput, match="Only an admin"):
        resume_study(study.pk, api_key="new")
    with acting_as(Actor("a", "test", Role.ADMIN)):
        ran(resume_study(study.pk, api_key="new"))
    assert server.reached[-1] == (URL, "new")


def test_resume_refuses_a_changed_command_and_leaves_the_study_paused(server):
    study = paused(server, managed())
    edit(command=parse_command("vllm serve other")[0].stored())
    with pytest.raises(BadInput, match="has changed since"):
        resume_study(study.pk)
    assert Study.objects.get().state == "paused"


@pytest.mark.parametrize("change", [{"model": "other"}, {"version": "0.2"}, {"settings": {"max_num_seqs": 9}}])
def test_a_resumed_study_does_not_count_another_servers_trial(server, change):
    server.change(info={"model": "m", "version": "0.1", "settings": {"max_num_seqs": 8}})
    study = paused(server, attached())
    server.change(info=server.info | change)
    study = ran(resume_study(study.pk))
    assert (study.state, study.trials.filter(counts=True).count()) == ("failed", 1)
    assert "not the server that the earlier trials measured" in study.error


def test_a_study_that_ran_out_of_time_says_so_and_goes_on_with_more(server, monkeypatch, operator_client):
    server.change(fault=lambda run: after(monkeypatch, 150, None))
    study = studied(budget_s=200)
    assert (study.state, study.trials.count(), study_json(study)["ran_out_of_time"]) == ("completed", 1, True)
    assert (
        "The budget has no room for another trial. With more time" in operator_client.get(study.get_absolute_url()).text
    )
    server.change(fault=lambda run: None)
    operator_client.post(f"{study.get_absolute_url()}resume/", {"budget": "5m"})
    study = ran(Study.objects.get())
    assert (study.plan.added_s, study.best.number, study.ran_out_of_time) == (300, 2, False)


def test_too_little_added_time_says_why_it_gave_no_trial_and_is_kept(server, operator_client):
    study = studied(knobs="concurrency=1,2,4")
    study.trials.filter(number__gt=1).delete()
    study.trials.update(took_s=200)
    study = ran(resume_study(study.pk, more_s=150))
    assert study.trials.count() == 1
    reason = "No trial was added, since the next needs more than the 2 min 30 s that were left."
    assert operator_client.get(study.get_absolute_url()).text.count(reason) == 1
    study = ran(resume_study(study.pk, more_s=100))
    assert (study.trials.count() > 1, "No trial" in study.ending) == (True, False)
