"""What a form that starts a job says about the workload, the SLO and the settings that are typed into it."""

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile
from django.db import connection

from benchmarks.errors import BadInput
from console.cli import main
from console.runs.models import Run
from console.slos.models import StoredSlo
from console.targets.models import Target
from console.workloads.models import StoredWorkload
from tests.support.emulators import EMULATOR
from tests.support.forms import Sent


def benchmark(client, changes):
    return client.post("/runs/new/", Sent(client.get("/runs/new/")).values | changes, follow=True)


def test_what_reading_a_file_skipped_or_assumed_is_shown_with_the_job(operator_client, target):
    file = SimpleUploadedFile("day.csv", b"timestamp,prompt_tokens,output_tokens\n0,8,4\n1,0,0\n2,7,3\n3,7,3\n")
    page = benchmark(operator_client, {"workload": "new", "new_workload-source": "trace", "new_workload-upload": file})
    assert Run.objects.get().workload.file.count == 3
    assert "day.csv: Skipped 1 row, from line 3" in page.text
    assert ("was read as seconds" in page.text, "--time-unit" in page.text) == (True, False)


@pytest.mark.parametrize("objectives", ["ttft:p99<=500", "ttft:p99 < 500\r\ne2e:p99<=2s", "e2e:p99<=500@1..64"])
def test_a_limit_with_no_unit_is_refused(operator_client, target, objectives):
    page = benchmark(operator_client, {"slo": "new", "new_slo-objectives": objectives})
    assert ("Write 500ms or 500s." in page.text, StoredSlo.objects.exists()) == (True, False)


def test_an_unknown_knob_is_refused_beside_the_settings(operator_client):
    assert main.run(["target", "add", "managed", "--launch", f"{EMULATOR} serve demo"]) == 0
    page = benchmark(operator_client, {"settings": "max_batched_tokens=512"})
    assert "no knob called" in page.context["form"].errors["settings"][0]


def test_a_job_is_submitted_in_no_transaction_and_its_refusal_leaves_no_row(operator_client, emulator_url, monkeypatch):
    seen = []

    def stored():
        return [model.objects.count() for model in (Target, StoredWorkload, StoredSlo)]

    def refuse(**values):
        seen.append((connection.in_atomic_block, stored()))
        raise BadInput("The host does not answer.")

    monkeypatch.setattr("console.runs.services.start_run", refuse)
    page = benchmark(operator_client, {"new_target-url": emulator_url, "slo": "new"})
    assert (seen, stored(), "The host does not answer." in page.text) == ([(False, [1, 1, 1])], [0, 0, 0], True)


def test_the_demos_traffic_and_slo_are_not_preselected_for_a_real_target(operator_client, target):
    operator_client.post("/studies/demo/")
    values = Sent(operator_client.get("/studies/new/")).values
    assert [values[name] for name in ("target", "workload", "slo")] == [[str(target.pk)], ["new"], ["new"]]
