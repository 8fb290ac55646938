"""Pipelines, schedules and `compare` share one rule for whether two runs did the same work."""

import io
from argparse import Namespace

import msgspec
import numpy as np
import pytest

from benchmarks.files.options import NO_OPTIONS
from benchmarks.reports.conditions import ClientState, Conditions
from benchmarks.slo import parse_slo
from benchmarks.workloads.spec import Load, Workload
from console.cli import output
from console.cli.bench import finish_bench
from console.jobs.models import State
from console.runs.models import Run
from console.runs.records import report_fields
from console.runs.selectors import compare_runs
from console.runs.services import load_job_fields
from console.runs.summaries import report_json
from console.schedules import baselines
from console.targets.models import Target
from console.workloads.services import store_file
from tests.support.measuring import records_of

STEADY = {"rate_rps": 10, "duration_s": 40}


def trace(tokens, name="trace.csv"):
    content = f"start_s,prompt_tokens,output_tokens\n0,{tokens},4\n1,{tokens},4\n"
    return Workload(file=store_file(io.BytesIO(content.encode()), name=name, expect="trace", options=NO_OPTIONS)[0])


def prompts(text):
    return Workload(file=store_file(io.BytesIO(text), name="prompts.txt", expect="prompts", options=NO_OPTIONS)[0])


def run_of(workload=None, load=STEADY, *, slo="e2e:p95<=5s", e2e_s=1.0, count=400, **columns):
    run = Run(
        **load_job_fields(Target(name="prod"), parse_slo([slo]), workload or Workload()),
        load_snapshot=msgspec.to_builtins(Load(**load)),
        state=State.COMPLETED,
    )
    records = records_of(e2e_s * np.random.default_rng(0).uniform(0.95, 1.05, count), **columns)
    for name, value in report_fields(run, Conditions(client=ClientState()), records).items():
        setattr(run, name, value)
    run.save()
    return run


@pytest.fixture
def judged(monkeypatch):
    """The pipeline's exit status, the schedule's outcome, and what the pipeline says."""

    def judge(before, after):
        printed = []
        monkeypatch.setattr(output, "print_json", printed.append)
        options = Namespace(junit=None, markdown=None, json=True)
        status = finish_bench(options, report_json(after), report_json(before), was_stopped=False)
        return status, baselines.compare(before, after).outcome, printed[0]["regression"]["summary"]

    return judge


@pytest.mark.parametrize(
    ("before", "after", "why"),
    [
        (lambda: run_of(trace(4000), {}), lambda: run_of(trace(8), {}), "files with the same content"),
        (lambda: run_of(prompts(b"Write a book")), lambda: run_of(prompts(b"Hi")), "files with the same content"),
        (lambda: run_of(trace(8), {}), lambda: run_of(trace(8), {"duration_s": 60}), "duration_s none against 60"),
        (run_of, lambda: run_of(load=STEADY | {"timeout_s": 2}), "timeout_s 600 against 2"),
        (run_of, lambda: run_of(Workload(output_tokens="8..64")), "workload"),
        (run_of, lambda: run_of(load={"rate_rps": 10, "requests": 400}), "one has --duration"),
    ],
)
def test_runs_that_did_other_work_are_not_compared(judged, before, after, why):
    before, after = before(), after()
    status, outcome, summary = judged(before, after)
    assert (status, outcome) == (98, "first")
    assert why in summary
    assert why in compare_runs([before.pk, after.pk]).cautions[0]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (lambda: run_of(trace(8), {}), lambda: run_of(trace(8, "/ci/build-7/copy.csv"), {})),
        (run_of, lambda: run_of(Workload(name="renamed", output_tokens="64..64"))),
        (run_of, lambda: run_of(load=STEADY | {"duration_s": 39, "seed": 7, "burstiness": 2})),
    ],
)
def test_names_and_options_that_change_no_work_do_not_matter(judged, before, after):
    before, after = before(), after()
    assert judged(before, after)[:2] == (0, "same")
    assert len(compare_runs([before.pk, after.pk]).cautions) == 1


@pytest.mark.parametrize("stored_tpot", [None, {"p50": 0.002}])
def test_a_baseline_whose_replies_were_buffered_gives_way_to_one_with_a_tpot(judged, stored_tpot):
    before, after = run_of(slo="tpot:p95<=1s"), run_of(slo="tpot:p95<=1s")
    before.report["tpot_ms"] = stored_tpot and before.report["tpot_ms"] | stored_tpot
    assert judged(before, after)[:2] == (98, "first")


def test_an_imported_run_says_that_its_workload_is_not_known(judged):
    before = run_of()
    before.imported_from = "records file"
    assert "An imported run does not say" in judged(before, run_of())[2]


@pytest.mark.parametrize(
    ("before", "after", "result"),
    [
        pytest.param({}, {"lag_s": 0.6}, (0, "same"), id="no worse in spite of our delay"),
        pytest.param({}, {"lag_s": 0.6, "e2e_s": 2}, (98, "unknown"), id="worse, perhaps by our delay"),
        pytest.param({}, {"e2e_s": 2}, (99, "worse"), id="worse"),
        pytest.param({}, {"asked_output_tokens": 64, "e2e_s": 0.2}, (98, "unknown"), id="faster by doing less"),
        pytest.param({"count": 3}, {"count": 3}, (98, "unknown"), id="too few requests"),
        pytest.param(
            {"slo": "tpot:p95<=1s"}, {"slo": "tpot:p95<=1s", "burst_tokens": 10}, (98, "unknown"), id="no TPOT now"
        ),
    ],
)
def test_no_worse_needs_evidence(judged, before, after, result):
    assert judged(run_of(**before), run_of(**after))[:2] == result
