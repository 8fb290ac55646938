import threading

import pytest
from django.db import connection

from console.jobs.services import execute
from console.studies.models import Study
from tests.support.commands import wait_for


@pytest.mark.slow
def test_a_paused_study_resumes_from_its_last_finished_trial_and_teaches_the_next(operator_client, chosen):
    form = chosen | {"strategy": "grid", "budget": "5m", "duration_s": "1.5", "knob_concurrency_values": "1,2,16"}
    page_url = operator_client.post("/studies/new/", form | {"knob_concurrency_start": 1}).url
    study = Study.objects.get()
    worker = threading.Thread(target=lambda: (execute(Study.objects.get()), connection.close()))
    worker.start()
    wait_for(lambda: study.trials.filter(number=2).exists())
    operator_client.post(f"/jobs/{study.stream}/stop/", {"pause": ""})
    worker.join()
    assert "Paused, with the target left as it was found" in operator_client.get(page_url).text

    operator_client.post(f"{page_url}resume/")
    assert "already queued" in operator_client.post(f"{page_url}resume/", follow=True).text
    execute(Study.objects.get())
    study.refresh_from_db()
    finished = study.trials.filter(counts=True).order_by("number")
    assert (study.state, [trial.knobs["concurrency"] for trial in finished]) == ("completed", [1, 2, 16])
    assert "worse in goodput" in operator_client.get(page_url).text

    operator_client.post("/studies/new/", form)
    assert study.best.knobs["concurrency"] > 1  # On a busy machine, the load generator may not keep up with 16.
    assert Study.objects.first().plan.lessons.winners == (study.best.knobs,)
