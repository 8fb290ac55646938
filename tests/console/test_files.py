import io
import json
from datetime import timedelta

import numpy as np
import pytest
from asgiref.sync import async_to_sync
from django.core.files.uploadedfile import SimpleUploadedFile
from django.utils import timezone

from benchmarks.errors import BadInput
from benchmarks.files.options import ReadOptions
from benchmarks.files.workload_files import read_workload_file
from benchmarks.reports.conditions import Conditions
from console.jobs.models import State
from console.jobs.services import execute
from console.retention.services import forget_unused_files
from console.runs.imports import import_runs
from console.runs.models import Run
from console.runs.records import export_run, report_fields, store_records
from console.studies.models import Study
from console.workloads.models import StoredFile, StoredWorkload
from console.workloads.services import with_data
from tests.support.measuring import records_of

TRACE = b"timestamp_s,input_tokens,output_tokens\n0,20,2\n1,30,3\n2,40,0\n3,50,5\n"
FORM = {"name": "mine", "prompt_tokens": "8", "output_tokens": "4", "shared_prefix_tokens": 0, "api": "chat"}


def upload(client, content, source="trace", name="<b>.csv"):
    return client.post(
        "/workloads/new/", FORM | {"source": source, "upload": SimpleUploadedFile(name, content)}, follow=True
    )


def downloaded(response):
    async def read():
        return b"".join([piece async for piece in response])

    return async_to_sync(read)()


def test_an_uploaded_trace_is_described_and_replayed(operator_client, chosen):
    page = upload(operator_client, TRACE).text
    assert "Skipped 1 row, from line 4" in page
    assert "&lt;b&gt;.csv" in page
    form = chosen | {"mode": "trace", "speed": 10}
    assert "has no trace" in operator_client.post("/runs/new/", form).text
    operator_client.post("/runs/new/", form | {"workload": StoredWorkload.objects.get(name="mine").pk})
    execute(Run.objects.get())
    report = Run.objects.get().report
    assert (report["requests"]["ok"], report["prompt_tokens"], report["output_tokens"]) == (3, 100, 10)


def test_a_bad_file_is_explained_beside_its_field(operator_client):
    assert list(upload(operator_client, b"a,b\n1,2\n").context["form"].errors) == ["upload"]


def test_a_file_is_forgotten_once_nothing_needs_it(operator_client):
    upload(operator_client, b"A private prompt\n", "prompts", "prompts.txt")
    StoredFile.objects.update(stored_at=timezone.now() - timedelta(days=1))
    forget_unused_files()
    assert StoredFile.objects.exists()
    StoredWorkload.objects.all().delete()
    forget_unused_files()
    assert not StoredFile.objects.exists()


@pytest.mark.parametrize("ending", ["csv", "jsonl"])
def test_an_export_imports_with_the_same_figures_and_stays_simulated(operator_client, queue_run, ending):
    run = queue_run(concurrency=2, requests=12)
    execute(run)
    exported = downloaded(operator_client.get(f"/runs/{run.pk}/records.{ending}"))
    page = operator_client.post("/runs/import/", {"upload": SimpleUploadedFile(f"r.{ending}", exported)}, follow=True)
    copy = Run.objects.first()
    assert "Imported from records file" in page.text
    assert (copy.report["source"], copy.load.concurrency) == ("simulated", 2)
    assert copy.report["e2e_ms"]["p99"] == pytest.approx(run.report["e2e_ms"]["p99"], abs=0.01)
    compared = operator_client.get(f"/runs/compare/?run={run.pk}&run={copy.pk}").text
    assert "The SLOs differ" in compared
    assert "beyond the noise" not in compared


def stored_run(queue_run, stopped_at_s=None, **load):
    """Each request takes about a second, so some of the warm-up's end in the window."""
    run, rng = queue_run(rate_rps=10, arrivals="constant", warmup_s=2, **load), np.random.default_rng(0)
    store_records(run, records_of(rng.uniform(0.8, 1.2, 60)))
    run.row().update(state=State.COMPLETED, **report_fields(run, Conditions(stopped_at_s=stopped_at_s)))
    return Run.objects.get(pk=run.pk)


@pytest.mark.parametrize("ending", ["csv", "jsonl"])
@pytest.mark.parametrize("length", [{"duration_s": 4}, {"requests": 40}, {"duration_s": 30, "stopped_at_s": 6}])
def test_an_export_with_its_warm_up_keeps_its_window(queue_run, ending, length):
    run = stored_run(queue_run, **length)
    exported = io.BytesIO(b"".join(export_run(run, ending, with_warmup=True)))
    (copy,) = import_runs(exported, name="run", options=ReadOptions(), slo=run.slo, created_by="test")
    assert copy.load == run.load
    assert copy.report | {"warnings": copy.report["warnings"][:-1]} == run.report


def test_an_export_replays_without_its_warm_up(queue_run):
    exported = b"".join(export_run(stored_run(queue_run, duration_s=4), "csv", with_warmup=True))
    assert len(read_workload_file(io.BytesIO(exported)).data) == 40


def test_a_plain_export_holds_only_the_requests_that_the_latencies_describe(queue_run):
    run = stored_run(queue_run, duration_s=4)
    header, *rows = b"".join(export_run(run, "csv")).decode().splitlines()
    assert (header.endswith(",source,rate"), len(rows)) == (True, 40)


def test_a_file_from_a_later_release_is_refused(operator_client):
    upload(operator_client, TRACE)
    StoredFile.objects.update(format=99)
    stored = StoredWorkload.objects.get(name="mine")
    assert "newer tailtuner" in operator_client.get(stored.get_absolute_url(), follow=True).text
    with pytest.raises(BadInput, match="newer tailtuner"):
        with_data(stored.workload)


def test_comparing_needs_two_runs(operator_client):
    assert "Choose 2 to 8" in operator_client.get("/runs/compare/?run=1", follow=True).text


def test_a_sweep_draws_each_load(operator_client, chosen):
    url = operator_client.post(
        "/studies/new-sweep/", chosen | {"knob": "concurrency", "loads": "1..16", "points": 3}
    ).url
    execute(Study.objects.get())
    page = operator_client.get(url)
    assert "No knee up to concurrency 16" in page.text
    assert json.dumps([point["load"] for point in page.context["charts"]["sweep"]["points"]]) == "[1, 4, 16]"


def test_uploaded_sessions_are_described_and_replayed_with_their_history(operator_client, chosen):
    rows = ({"session_id": name, "input_length": 20, "output_length": 2, "delay": 10} for name in "aba")
    page = upload(operator_client, "\n".join(map(json.dumps, rows)).encode(), name="a.jsonl").text
    assert all(words in page for words in ("Turns in a session", "0.01 s", "26.82%", "no common clock"))
    operator_client.post(
        "/runs/new/", chosen | {"mode": "trace", "workload": StoredWorkload.objects.get(name="mine").pk}
    )
    execute(Run.objects.get())
    report = Run.objects.get().report
    assert (report["requests"]["ok"], report["sessions"]["completed"]) == (3, 2)
    assert report["prompt_tokens"] == pytest.approx(82, abs=3)


def test_a_file_in_format_1_still_opens(operator_client):
    upload(operator_client, TRACE)
    stored = StoredWorkload.objects.get(name="mine")
    about = {
        key: each for key, each in StoredFile.objects.get().description.items() if key not in ("sessions", "turns")
    }
    StoredFile.objects.update(format=1, description=about)
    assert "Mean rate" in operator_client.get(stored.get_absolute_url()).text
    assert list(with_data(stored.workload).data.prompts) == [20, 30, 50]
