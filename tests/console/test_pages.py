import pytest

from console.alerts.services import fire, resolve
from console.jobs.services import execute
from console.runs.models import Run
from console.slos.models import StoredSlo
from console.studies.models import Study
from console.workloads.models import StoredWorkload


@pytest.mark.parametrize(
    "path", ["/studies/", "/runs/", "/targets/", "/slos/", "/workloads/", "/rollouts/new/", "/gateways/shifts/new/"]
)
def test_an_empty_console_says_what_to_do(operator_client, path):
    assert 'class="card empty"' in operator_client.get(path).text


def test_slos_and_workloads_are_stored_checked_and_deleted(operator_client):
    assert "is not an objective" in operator_client.post("/slos/new/", {"name": "a", "objectives": "fast"}).text
    saved = operator_client.post("/slos/new/", {"name": "a", "objectives": "E2E:p99 <= 2000ms"})
    slo = StoredSlo.objects.get()
    assert (saved.url, slo.objectives) == ("/slos/", "e2e:p99<=2s")
    form = {
        "name": "w",
        "source": "synthetic",
        "prompt_tokens": "64..32",
        "output_tokens": "8",
        "shared_prefix_tokens": 0,
        "api": "chat",
    }
    assert "prompt_tokens" in operator_client.post("/workloads/new/", form).context["form"].errors
    assert operator_client.post("/workloads/new/", form | {"prompt_tokens": "32..64"}).url == "/workloads/"
    operator_client.post(f"/workloads/{StoredWorkload.objects.get().pk}/delete/")
    assert not StoredWorkload.objects.exists()


def test_a_benchmark_goes_from_form_to_report_to_factsheet(operator_client, chosen, queued):
    form = chosen | {"mode": "open", "rate_rps": 40, "arrivals": "constant"}
    page_url = operator_client.post("/runs/new/", form).url
    run = Run.objects.get()
    assert queued == [run.stream]
    assert "Waiting for a worker" in operator_client.get(page_url).text
    execute(run)
    page = operator_client.get(page_url).text
    assert page.index("? Inconclusive (simulated)") < page.index('id="timeline"')
    sheet = operator_client.get(f"/factsheets/runs/{run.pk}/").text
    assert all(text in sheet for text in ("constant arrivals at 40 req/s", "of 20", "J per output", "simulated server"))
    assert page_url in operator_client.get("/runs/").text


def test_a_bad_load_keeps_the_form_and_starts_nothing(operator_client, chosen):
    response = operator_client.post("/runs/new/", chosen | {"mode": "closed", "concurrency": 10**6})
    assert "from 1 to 20,000" in response.context["form"].errors["concurrency"][0]
    assert not Run.objects.exists()


def test_an_attached_target_is_tuned_over_its_load(operator_client, chosen):
    form = chosen | {"strategy": "hill-climb", "budget": "1m", "rounds": 1, "knob_concurrency_values": "1,8"}
    assert (
        "cannot be restarted" in operator_client.post("/studies/new/", form | {"knob_max_num_seqs_values": "1..4"}).text
    )
    page_url = operator_client.post("/studies/new/", form | {"knob_concurrency_start": 1}).url
    execute(Study.objects.get())
    study = Study.objects.get()
    assert (study.baseline.knobs, study.best.knobs) == ({"concurrency": 1}, {"concurrency": 8})
    assert "Admit at most" not in operator_client.get(page_url).text  # No higher load was seen to miss.
    assert page_url in operator_client.get("/").text


def test_every_page_counts_what_is_firing(operator_client, target):
    assert "firing</b>" not in operator_client.get("/runs/").text
    for key in ("a", "b", "c"):
        fire(key, target=target, kind="burn", severity="page", title="Late")
    resolve("c")
    assert "<b>2 firing</b>" in operator_client.get("/runs/").text
