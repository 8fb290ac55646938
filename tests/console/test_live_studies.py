"""A study's own loop on the emulator, with knobs that change live and traffic that flows on."""

import io
from dataclasses import replace

import pytest
from msgspec.structs import replace as replace_field

from benchmarks.engines.catalog import VLLM
from benchmarks.engines.command import parse_command
from benchmarks.errors import BadInput
from benchmarks.files.run_files import read_runs
from benchmarks.live_knobs import read_live, set_live
from benchmarks.slo import parse_slo
from benchmarks.workloads.spec import Load, Workload
from console.core.secrets import Secrets
from console.jobs.services import execute
from console.runs.records import export_run
from console.schedules.job import ScheduledJob
from console.studies import jobs, trial_server
from console.studies.models import Study
from console.studies.services import planned_study, start_study
from console.studies.summaries import study_json
from console.targets.models import Server, Target
from tests.support.emulators import launched_emulator
from tests.support.faulty_emulator import FAULTY_EMULATOR
from tests.support.measuring import report_of
from tuner.searches import SearchSpec
from tuner.searches.base import Search
from tuner.space import parse_space

JOB = {
    "slo": parse_slo(["e2e:p50<=5s"]),
    "workload": Workload(prompt_tokens="8", output_tokens="16"),
    "load": Load(concurrency=8, duration_s=0.6),
}
BATCHES = SearchSpec(space=parse_space(["max_num_seqs=1,8"], VLLM), strategy="grid")


class Scripted(Search):
    def propose(self):
        for seqs, traffic, is_glimpse in ((None, "begins", True), (1, "continues", False), (8, "continues", False)):
            trial = self.trial_of(self.plan.start | ({"max_num_seqs": seqs} if seqs else {}), "Scripted.")
            yield replace(trial, traffic=traffic, is_glimpse=is_glimpse)
        self.ending = "That was all."

    def tell(self, outcome):
        assert outcome.records.unfinished.any()  # It is shown the backlog, though it fits no twin.
        super().tell(outcome)


@pytest.fixture(scope="module")
def endpoint():
    with launched_emulator() as endpoint:
        yield endpoint


@pytest.fixture
def attached(endpoint):
    secrets = Secrets(live_token=endpoint.live_token).seal()
    return Target.objects.create(name="attached", url=endpoint.url, live_studies=True, sealed_secrets=secrets)


def studied(target, request=BATCHES):
    execute(study := start_study(request, target=target, created_by="test", **JOB))
    return Study.objects.get(pk=study.pk)


@pytest.mark.slow
def test_an_attached_server_is_tuned_live_under_unbroken_traffic_and_left_as_found(
    attached, endpoint, monkeypatch, operator_client
):
    monkeypatch.setattr(jobs, "new_search", Scripted)
    set_live(endpoint, {"max_num_seqs": 3}, ttl_s=20)  # As a study that died would leave it.
    study = studied(attached)
    result = study_json(study)
    glimpse, narrow, wide = result["trials"]
    assert (result["restarts"], result["live_changes"], result["set_aside"]) == (0, 2, [])
    assert [each["settings"]["max_num_seqs"] for each in result["trials"]] == [256, 1, 8]
    assert (glimpse["is_glimpse"], glimpse["report"]["verdict"], wide["is_glimpse"]) == (True, "inconclusive", False)
    assert wide["report"]["goodput_rps"] > 2 * narrow["report"]["goodput_rps"]
    forms = result["best"]["deployment"]
    assert (forms["flags"], "maxNumSeqs: 8" in forms["production_stack"]) == ("--max-num-seqs 8", True)
    assert "enablePrefixCaching: true" in forms["production_stack"]
    assert read_live(endpoint).knobs["max_num_seqs"] == 256
    assert "not judged" in operator_client.get(study.get_absolute_url()).text
    exported = io.BytesIO(b"".join(export_run(study.best, "csv", with_warmup=True)))
    [again] = read_runs(exported, name="trial.csv")
    assert again.records["due_s"][0] < 0
    assert report_of(again.records, load=again.load)["throughput_rps"] == wide["report"]["throughput_rps"]


@pytest.mark.slow
def test_a_trial_whose_knobs_were_changed_under_it_is_set_aside(attached, endpoint, monkeypatch):
    measure_run, intrusions = trial_server.measure_run, [{"max_num_seqs": 4}]

    def measure_and_intrude(run, *args, **options):
        measure_run(run, *args, **options)
        if run.knobs.get("max_num_seqs") == 1 and intrusions:
            set_live(endpoint, intrusions.pop(), ttl_s=5)

    monkeypatch.setattr(trial_server, "measure_run", measure_and_intrude)
    monkeypatch.setattr(jobs, "_PAUSE_BETWEEN_ATTEMPTS_S", 0)
    result = study_json(studied(attached))
    assert ["max_num_seqs 4" in each["error"] for each in result["set_aside"]] == [True]
    assert sorted(each["settings"]["max_num_seqs"] for each in result["trials"]) == [1, 8, 256]


@pytest.mark.slow
def test_a_drafter_that_a_wrapper_adds_is_the_baseline_and_is_not_replaced_in_the_flags(tmp_path, monkeypatch):
    drafter = """--speculative-config '{"method": "eagle", "num_speculative_tokens": 3}'"""
    (script := tmp_path / "wrapper.sh").write_text(f'exec {FAULTY_EMULATOR} {drafter} "$@"')
    target = Target.objects.create(name="wrapped", command=parse_command(f"sh {script}")[0].stored())
    monkeypatch.setattr(Search, "best", lambda search: search.trials[-1])
    result = study_json(studied(target, SearchSpec(space=parse_space(["spec_width=1"], VLLM), strategy="grid")))
    assert [each["settings"]["spec_width"] for each in result["trials"]] == [3, 1]
    assert (result["best"]["command"], result["safe_to_automate"]) == (f"sh {script}", False)
    assert "hidden_drafter" in [each["code"] for each in result["warnings"]]


def test_live_on_fails_where_no_tuned_knob_is_live_and_names_those_that_are(attached):
    study = studied(attached, SearchSpec(space=parse_space(["prefix_caching=on,off"], VLLM), live="on"))
    assert (study.state, "Its live knobs are max_num_seqs 1..256" in study.error) == ("failed", True)


def test_engine_knobs_of_a_server_that_we_may_not_restart_need_the_permission_and_live_changes(attached):
    serving = Target.objects.create(name="serving", command=parse_command("vllm serve m")[0].stored())
    Server.objects.create(target=serving)
    for target in (attached, serving):
        target.live_studies = True
        assert not planned_study(BATCHES, target=target, **JOB).plan.restarts_engine
        with pytest.raises(BadInput, match="restart"):
            planned_study(replace(BATCHES, live="off"), target=target, **JOB)
        target.live_studies = False
        with pytest.raises(BadInput, match="restart"):
            planned_study(BATCHES, target=target, **JOB)


def test_only_auto_on_a_server_that_serves_nobody_takes_up_to_an_hour_and_reaches_its_own_values():
    command, free = parse_command("vllm serve m --max-num-seqs 2048")[0].stored(), SearchSpec(budget_is_free=True)
    target = Target.objects.create(name="managed", command=command, may_restart=True)
    job = JOB | {"target": target, "load": replace_field(JOB["load"], concurrency=None)}
    plan = planned_study(free, **job).plan
    assert (plan.budget_s, [each.high for each in plan.space[:2]]) == (3600, [1024, 2048])
    others = [SearchSpec(budget_s=900), replace(free, strategy="random"), ScheduledJob.of(**job, request=free).request]
    assert {planned_study(each, **job).plan.budget_s for each in others} == {900}
    Server.objects.create(target=target)
    assert planned_study(free, **job).plan.budget_s == 900
