import io
from datetime import timedelta

import msgspec
import pytest
from django.utils import timezone

from benchmarks.errors import BadInput
from benchmarks.files.options import ReadOptions
from benchmarks.options import Upload, changed_in
from benchmarks.reports.wording import warns
from benchmarks.workloads.spec import Load, Workload
from console.jobs.claims import process_is_ending
from console.jobs.models import Lease, State
from console.jobs.services import execute
from console.retention.services import forget_unused_files
from console.runs.models import Run
from console.runs.records import export_run, load_records
from console.runs.selectors import compare_runs
from console.targets.models import Target
from console.whatif import bases, jobs
from console.whatif.forms import WhatIfForm
from console.whatif.jobs import fleet_footprint
from console.whatif.models import WhatIf
from console.whatif.question import Simulation
from console.whatif.scenario_files import shipped_scenarios, shipped_text
from console.whatif.services import ask
from console.whatif.summaries import AnswerRow, AnswerTable
from console.workloads.models import StoredFile, StoredWorkload
from tuner.policies.settings import Policies, format_setting, parse_policies

# Every request takes 100 ms once it has a place: 10 tokens at 10 ms.
FORM = {
    "question": "simulation",
    "source": "textbook",
    "token_ms": 10,
    "prompt_tokens": "100",
    "output_tokens": "10",
    "mode": "open",
    "rate_rps": 20,
    "arrivals": "constant",
    "duration_s": "60",
    "warmup_s": "0",
    "objectives": "e2e:p99<=200ms",
}
# A plan searches for its headroom too, which takes fewer requests on a small server.
SMALL_PLAN = {"question": "capacity", "max_num_seqs": 1, "rate_rps": 4, "duration_s": "10", "objectives": "e2e:p90<=1s"}
TRACE = b"start_s,prompt_tokens,output_tokens\n" + b"".join(b"%d,50,%d\n" % (n, 5 + n % 7) for n in range(400))


@pytest.fixture
def answered(operator_client):
    def post(path="/what-if/new/", form=FORM, **changes):
        response = operator_client.post(path, form | changes)
        assert response.status_code == 302, response.context["form"].errors
        execute(WhatIf.objects.first())
        what_if = WhatIf.objects.first()
        assert not what_if.error
        return what_if

    return post


@pytest.fixture
def measured(answered):
    """Makes a run of a target, as a benchmark would leave it."""

    def make(target, **changes):
        run = answered(source="profile", profile="demo", arrivals="poisson", duration_s="10").run
        WhatIf.objects.all().delete()
        report = {key: value for key, value in run.report.items() if key not in ("scenario", "simulation", "twin")}
        fields = {"report": report, "simulated": False, "knobs": {}, "server": {"model": "llama"}}
        run.row().update(**fields | target.job_fields() | changes)
        return Run.objects.get(pk=run.pk)

    return make


@pytest.fixture
def trace(operator_client):
    upload = io.BytesIO(TRACE)
    upload.name = "trace.csv"
    form = {"name": "t", "source": "trace", "upload": upload, "api": "chat", "shared_prefix_tokens": 0}
    operator_client.post("/workloads/new/", form | {"prompt_tokens": "1", "output_tokens": "1"})
    return StoredWorkload.objects.get()


def submitted_as_shown(client, path):
    """The form's fields as a browser would send them, untouched."""
    form = client.get(path).context["form"]
    return {field.name: field.value() for field in form if field.value() not in (None, False)}


def test_a_what_if_becomes_a_run_that_says_it_is_simulated(operator_client, queued):
    page_url = operator_client.post("/what-if/new/", FORM | {"replicas": 2, "router": "round-robin"}).url
    what_if = WhatIf.objects.get()
    assert queued == [what_if.stream]
    assert "Waiting for a worker" in operator_client.get(page_url).text
    execute(what_if)
    run = Run.objects.get()
    assert (run.simulated, run.report["source"], run.report["verdict"]) == (True, "simulated", "met")
    assert run.report["e2e_ms"]["p50"] == pytest.approx(100)
    assert len(load_records(run)) == run.report["requests"]["sent"] == 1200
    for path in (page_url, f"/factsheets/runs/{run.pk}/"):
        page = operator_client.get(path, follow=True).text
        assert all(text in page for text in ("Meets SLO (simulated)", "2, with continuous", "router round-robin"))
    assert "Meets SLO (simulated)" in operator_client.get("/what-if/").text
    assert not Lease.objects.exists()
    assert run.report["server_metrics"]["kv_usage_max"] is None  # The textbook server has no cache to fill.


def test_the_form_works_untouched_in_an_empty_console(operator_client, answered):
    assert 'class="card empty"' in operator_client.get("/what-if/").text
    what_if = answered(form=submitted_as_shown(operator_client, "/what-if/new/") | {"profile": "demo"})
    assert what_if.run.report["verdict"] == "met"


def test_a_number_of_requests_takes_the_place_of_the_duration(operator_client, answered, trace):
    first = answered(requests=70, duration_s="")
    again = answered(form=submitted_as_shown(operator_client, f"/what-if/new/?run={first.run.pk}"))
    replay = answered(requests=70, mode="trace", workload=trace.pk)
    assert [each.run.report["requests"]["sent"] for each in (first, again, replay)] == [70, 70, 70]


def test_asking_again_starts_from_the_same_question(operator_client, answered):
    changes = {"replicas": 3, "limit": 2, "max_queue_s": "250ms", "hedge": "on", "max_num_seqs": 4, "seed": 7}
    first = answered(**changes, arrivals="gamma", burstiness=0.5)
    again = answered(form=submitted_as_shown(operator_client, f"/what-if/new/?run={first.run.pk}"))
    assert (again.question, again.basis, again.knobs) == (first.question, first.basis, {"max_num_seqs": 4})
    assert again.run.report == first.run.report


@pytest.mark.parametrize(
    ("changes", "field", "words"),
    [
        ({"replicas": 0}, "replicas", "from 1 to"),
        ({"requests": 0}, "requests", "1"),
        ({"duration_s": ""}, "duration_s", "or a number of requests"),
        ({"token_ms": -1}, "token_ms", "from 0.001 to 60,000"),
        ({"queue": "shortest-first"}, "queue", "needs a limit"),
        ({"deadline_s": "soon"}, "deadline_s", "not a duration"),
        ({"max_num_seqs": "1.5"}, "max_num_seqs", "whole number"),
        ({"max_num_seqs": 64, "max_num_batched_tokens": 8}, "max_num_batched_tokens", "at least"),
        ({"spec_width": 2}, "spec_width", "does not speculate"),
        ({"objectives": "fast"}, "objectives", "not an objective"),
        ({"output_tokens": "9..3"}, "output_tokens", "smaller first"),
        ({"source": "profile", "profile": "demo", "prompt_tokens": "9000"}, "prompt_tokens", "8,192"),
        ({"mode": "trace"}, "workload", "has no trace"),
        ({"source": "runs"}, "runs", "Choose 1 to"),
        ({"source": "file"}, "upload", "Choose the file"),
        ({"source": "target"}, "target", "Add a target"),
        ({"question": "capacity", "objectives": ""}, "objectives", "SLO"),
        ({"question": "capacity", "price_per_hour": -1}, "price_per_hour", "price"),
        ({"question": "capacity", "mode": "closed", "concurrency": 4}, "concurrency", "closed loop"),
    ],
)
def test_an_error_stands_beside_its_field_and_starts_nothing(operator_client, changes, field, words):
    errors = operator_client.post("/what-if/new/", FORM | changes).context["form"].errors
    assert list(errors) == [field]
    assert words in errors[field][0]
    assert not WhatIf.objects.exists()


def test_every_policy_can_be_typed_and_has_a_field():
    assert set(WhatIfForm().fields) >= set(Policies.__struct_fields__)
    policies = parse_policies(["router=round_robin", "hedge=on", "deadline-s=500ms", "priorities=a:1, b c:-2"])
    assert policies == Policies(router="round-robin", hedge=True, deadline_s=0.5, priorities={"a": 1, "b c": -2})
    assert parse_policies(f"{name}={format_setting(value)}" for name, value in changed_in(policies).items()) == policies


@pytest.mark.slow
def test_a_capacity_plan_names_the_fewest_replicas_and_keeps_their_run(operator_client, answered):
    one_at_a_time = {"max_num_seqs": 1, "price_per_hour": 2}  # A replica takes 10 req/s.
    what_if = answered(question="capacity", rate_rps=25, duration_s="15", **one_at_a_time)
    assert (what_if.plan["replicas"], what_if.plan["cost"]["per_hour"]) == (3, 6)
    assert (what_if.run.scenario["fleet"]["replicas"], what_if.run.report["verdict"]) == (3, "met")
    page = operator_client.get(what_if.get_absolute_url()).text
    assert page.index(what_if.plan["headline"][:12]) < page.index("what-if-charts") < page.index("<table")


@pytest.mark.slow
def test_a_plan_promises_no_headroom_beyond_what_the_twin_saw(measured, answered, target):
    question = {"question": "capacity", "source": "runs", "runs": [measured(target).pk], "duration_s": "30"}
    what_if = answered(**question, objectives="e2e:p90<=500ms")
    assert not warns(what_if.run.report, "outside_measured_range")
    plan = what_if.plan
    assert (plan["outcome"], "the twin may be off by" in plan["headline"]) == ("found", True)
    assert plan["headroom"] < 0.5 < plan["headroom_as_simulated"]


@pytest.mark.slow
def test_a_target_that_costs_nothing_still_gets_a_plan(measured, answered, target):
    target.price_per_hour = 0
    target.save()
    measured(target)
    plan = answered(**SMALL_PLAN, source="target", target=target.pk).plan
    assert (plan["replicas"], plan["cost"]) == (1, None)


@pytest.mark.slow
def test_a_plan_counts_the_gpus_of_a_target_that_states_them(operator_client, answered, measured, target):
    measured(target)
    Target.objects.filter(pk=target.pk).update(gpu_count=8, gpu_model="B200")  # Not what was measured.
    what_if = answered(**SMALL_PLAN, source="target", target=target.pk)
    assert what_if.plan["gpus"] == {"count": 2 * what_if.plan["replicas"], "per_replica": 2, "model": "H100"}
    assert "at 2 × H100 a replica" in operator_client.get(what_if.get_absolute_url()).text
    assert answered(**SMALL_PLAN, source="profile", profile="demo").plan["gpus"] is None


@pytest.mark.slow
def test_a_plan_pays_for_its_spares_at_the_price_of_its_runs_target(operator_client, answered, measured, target):
    target.price_per_hour, target.currency = 3, "EUR"
    target.save()
    what_if = answered(**SMALL_PLAN, source="runs", runs=[measured(target).pk], spare=2)
    plan, paid = what_if.plan, what_if.plan["replicas"] + 2
    assert (plan["total_replicas"], plan["cost"]["per_hour"], plan["gpus"]["count"]) == (paid, 3 * paid, 2 * paid)
    assert f"{3 * paid} EUR" in operator_client.get(what_if.get_absolute_url()).text


def test_a_measured_profile_is_credited_and_has_intervals_where_an_invented_one_has_none(operator_client, answered):
    run = answered(source="profile", profile="llama-3.1-8b-h100", duration_s="5").run
    low, high = run.report["prediction"]["figures"]["tpot_p50_ms"]["interval"]
    assert 5 < low < run.report["tpot_ms"]["p50"] < high < 10
    page = operator_client.get(run.get_absolute_url()).text
    assert all(text in page for text in ("ML.ENERGY", "90% intervals", "J per output token", "(simulated)"))
    assert answered(source="profile", profile="demo", duration_s="5").run.report["prediction"] is None


def test_power_from_a_simulated_meter_is_not_called_metered(measured, target):
    run = measured(target)
    run.row().update(report=run.report | {"energy": {"mean_watts": 300.0, "source": "simulated"}})
    footprint = fleet_footprint(bases.runs_basis([run.pk]), 2)
    assert (footprint["watts"], footprint["simulated"]) == ([600, 600], True)


def test_a_twin_of_a_file_shows_its_errors_and_the_file_is_not_kept(operator_client, answered):
    run = answered(source="profile", profile="demo", arrivals="poisson", duration_s="20", output_tokens="5..60").run
    upload = io.BytesIO(b"".join(export_run(run, "csv")))
    upload.name = "<b>mine.csv"
    what_if = answered(source="file", upload=upload, arrivals="poisson", duration_s="20", output_tokens="5..60")
    assert what_if.run.report["e2e_ms"]["p99"] == pytest.approx(run.report["e2e_ms"]["p99"], rel=0.05)
    assert not what_if.fit_file
    page = operator_client.get(what_if.run.get_absolute_url()).text
    assert all(text in page for text in ("How far the twin can be trusted", "&lt;b&gt;mine.csv"))
    assert "<b>mine" not in page


def test_own_prompts_are_played_with_the_lengths_that_a_run_measured(operator_client, answered, measured, target):
    upload = io.BytesIO(b'{"prompt": "Why?"}\n{"prompt": "How?"}\n')
    upload.name = "asked.jsonl"
    form = {"name": "own", "source": "prompts", "upload": upload, "api": "chat", "shared_prefix_tokens": 0}
    operator_client.post("/workloads/new/", form | {"prompt_tokens": "1", "output_tokens": "64"})
    own = StoredWorkload.objects.get()
    assert "Benchmark them once" in operator_client.post("/what-if/new/", FORM | {"workload": own.pk}).text
    run = measured(target, workload_snapshot=msgspec.to_builtins(own.workload))
    assert submitted_as_shown(operator_client, f"/what-if/new/?run={run.pk}")["workload"] == own.pk
    played = answered(workload=own.pk, duration_s="5").run
    assert (played.report["prompt_tokens"], played.report["output_tokens"]) == (100 * 100, 100 * 10)
    assert warns(played.report, "measured_lengths")


def test_a_targets_twin_is_of_the_server_as_it_is_now(measured):
    target = Target(name="prod", command={"argv": ["vllm", "serve", "llama", "--max-num-seqs", "32"]})
    target.save()
    with pytest.raises(BadInput, match="Benchmark or sweep it first"):
        bases.target_basis(target)
    emulated = measured(target, simulated=True)
    assert bases.target_basis(target).runs == (emulated.pk,)
    as_it_is, trial = measured(target), measured(target, knobs={"max_num_seqs": 4})
    measured(target, knobs={"quantization": "fp8"})
    measured(target, state=State.STOPPED)
    measured(target, target_snapshot=target.job_fields()["target_snapshot"] | {"command": {"argv": ["vllm", "old"]}})
    basis = bases.target_basis(target)
    assert (basis.runs, basis.knobs["max_num_seqs"]) == ((trial.pk, as_it_is.pk), 32)


def test_a_twin_has_the_drafter_that_a_wrapper_script_adds(measured):
    target = Target.objects.create(name="wrapped", command={"argv": ["./serve.sh", "m"]})
    measured(target, server={"model": "m", "settings": {"spec_width": 3}})
    basis = bases.target_basis(target)
    assert (basis.knobs["spec_width"], bases.observed_runs(basis)[0].knobs["spec_width"]) == (3, 3)


def test_a_what_if_neither_waits_for_its_target_nor_counts_as_its_run(operator_client, measured, answered, target):
    run = measured(target)
    form = submitted_as_shown(operator_client, f"/what-if/new/?target={target.pk}")
    assert (form["source"], form["rate_rps"], form["output_tokens"]) == ("target", "20", "10")
    busy = measured(target, state=State.RUNNING)
    Lease.objects.create(resource=target.spec.resource, holder=busy.stream)
    what_if = answered(form=form, duration_s="10")
    assert (what_if.state, what_if.twin["runs"]) == (State.COMPLETED, [str(run)])
    assert what_if.run not in target.run_set.all()


def test_no_twin_is_fitted_to_a_fleet_or_to_two_models(answered, measured, target):
    with pytest.raises(BadInput, match="more than one plain server"):
        bases.runs_basis([answered(replicas=2).run.pk])
    with pytest.raises(BadInput, match="different models"):
        bases.runs_basis([measured(target).pk, measured(target, server={"model": "qwen"}).pk])


def test_a_file_in_which_every_request_failed_is_not_passed_over():
    def upload(status):
        rows = "".join(f"{second},10,5,0.1,0.5,{status}\n" for second in range(20))
        header = "start_s,prompt_tokens,output_tokens,ttft_s,e2e_s,status\n"
        return Upload(f"{status}.csv", io.BytesIO((header + rows).encode()))

    with pytest.raises(BadInput, match=r"error\.csv has no request that succeeded"):
        bases.file_basis([upload("ok"), upload("error")], ReadOptions())


def test_a_fit_says_which_run_of_a_file_it_leaves_out_because_every_request_failed():
    rows = (f"{n},8,4,0.1,0.2,{status},{users}\n" for users, status in ((1, "ok"), (2, "error")) for n in range(5))
    text = "start_s,prompt_tokens,output_tokens,ttft_s,e2e_s,status,concurrency\n" + "".join(rows)
    basis = bases.file_basis([Upload("sweep.csv", io.BytesIO(text.encode()))], ReadOptions())
    assert [note for note in basis.notes if "Every request" in note] == [
        "Every request of sweep.csv, run 2 failed. The twin leaves it out, and does not predict that."
    ]


def test_a_comparison_repeats_what_flatters_a_simulation(answered):
    plain, binned = answered().run, answered(batching="static", bins=2, output_tokens="5..15").run
    assert any(each.startswith(f"{binned}: The policies knew") for each in compare_runs([plain.pk, binned.pk]).cautions)


def test_a_stopped_simulation_keeps_what_it_had(monkeypatch):
    monkeypatch.setattr(jobs, "_PROGRESS_INTERVAL_S", 0)
    question = Simulation(load=Load(rate_rps=100, requests=10**6))
    what_if = ask(question, basis=bases.textbook_basis(1), knobs={}, workload=Workload(), created_by="test")
    try:
        execute(what_if, lambda kind, data: kind == "progress" and process_is_ending.set())
    finally:
        process_is_ending.clear()
    run = Run.objects.get()
    assert (run.state, WhatIf.objects.get().state) == (State.STOPPED, State.STOPPED)
    assert 0 < run.report["requests"]["ok"] < 10**5
    assert "stopped_early" in [warning["code"] for warning in run.report["warnings"]]


def test_a_waiting_what_if_keeps_its_trace(operator_client, trace):
    operator_client.post("/what-if/new/", FORM | {"mode": "trace", "workload": trace.pk})
    trace.delete()
    StoredFile.objects.update(stored_at=timezone.now() - timedelta(days=1))
    forget_unused_files()
    execute(WhatIf.objects.get())
    assert Run.objects.get().report["requests"]["ok"] == 400


def test_asking_again_without_the_trace_says_so_and_keeps_its_means(operator_client, answered, trace):
    what_if = answered(mode="trace", workload=trace.pk)
    path = f"/what-if/new/?like={what_if.pk}"
    assert submitted_as_shown(operator_client, path)["workload"] == trace.pk
    trace.delete()
    form = submitted_as_shown(operator_client, path)
    assert (form["mode"], form["rate_rps"], form["prompt_tokens"], form["output_tokens"]) == ("open", "1", 50, 8)
    assert f"mean lengths of {what_if.run}" in operator_client.get(path).text


@pytest.mark.slow
def test_an_experiment_is_picked_edited_pointed_at_a_trace_and_read(operator_client, answered, trace):
    assert all(f"?scenario={each['name']}" in operator_client.get("/what-if/").text for each in shipped_scenarios())
    form = submitted_as_shown(operator_client, "/what-if/new-experiment/?scenario=overload")
    text = form["text"].replace('title = "', 'title = "<i>', 1).replace("\n", "\r\n")
    what_if = answered("/what-if/new-experiment/", form, text=text, trace=trace.pk, speed=20)
    page = operator_client.get(what_if.get_absolute_url()).text
    assert "trace.csv" in what_if.findings["setup"]
    assert page.index('class="reading"') < page.index("what-if-charts") < page.index("<table")
    assert ("&lt;i&gt;" in page, "<i>" in page) == (True, False)


def test_a_wide_table_is_split_and_loses_no_column():
    cells = [str(number) for number in range(15)]
    parts = AnswerTable(
        subject="Variant", headings=cells, rows=[AnswerRow(label="A", verdict="met", cells=cells)]
    ).parts()
    assert [(part.has_verdicts, part.headings) for part in parts] == [
        (True, cells[:6]),
        (False, cells[6:12]),
        (False, cells[12:]),
    ]
    assert [cell for part in parts for cell in part.rows[0].cells] == cells


def test_a_bad_scenario_is_refused_beside_its_text(operator_client):
    form = {"text": "replcas = 3\n" + shipped_text("overload"), "speed": 1, "source": "own"}
    assert "replcas" in operator_client.post("/what-if/new-experiment/", form).context["form"].errors["text"][0]
    assert operator_client.get("/what-if/new-experiment/?scenario=../pyproject").status_code == 404
