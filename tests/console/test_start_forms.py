"""Forms that start a job: their defaults, the rows that they make, and what they are filled in with."""

import re
import shlex

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile
from msgspec.structs import replace

from console.accounts.roles import Role
from console.accounts.services import add_user
from console.cli import main
from console.core.flags import without_flags
from console.gateways.models import Gateway
from console.runs.models import Run
from console.schedules.models import Schedule
from console.slos.models import StoredSlo
from console.studies.models import Study
from console.targets.models import Server, Target
from console.workloads.models import StoredWorkload
from tests.support.emulators import EMULATOR
from tests.support.forms import Sent

TRACE = "start_s,prompt_tokens,output_tokens\n0,8,4\n1,9,5\n2,7,3\n"
NEW_ROWS = {
    "workload": "new",
    "new_workload-prompt_tokens": "33",
    "slo": "new",
    "new_slo-objectives": "e2e:p99<=7s",
}


@pytest.fixture
def admin(client):
    client.force_login(add_user("admin", role=Role.ADMIN, password=None))
    return client


@pytest.fixture
def managed():
    command(f"target add managed --launch '{EMULATOR} serve demo' --price-per-hour 2")
    return Target.objects.get(name="managed")


def command(line):
    assert main.run(shlex.split(line)) == 0


def send(client, path, changes=None):
    """The form as it opens, with those changes."""
    return client.post(path, Sent(client.get(path)).values | (changes or {}))


def accepted(response):
    assert response.status_code == 302, re.findall(r'role="alert">(.*?)<', response.text)


def tuned(study):
    return [each.name for each in study.plan.space]


def test_on_an_empty_console_a_url_is_all_that_a_study_needs(operator_client, emulator_url):
    accepted(send(operator_client, "/studies/new/", {"new_target-url": emulator_url}))
    study = Study.objects.get()
    assert (tuned(study), study.plan.start, study.plan.load.arrivals) == (["rate"], {"rate": 2}, "poisson")
    assert (study.target.url, study.slo) == (emulator_url, StoredSlo.objects.get().slo)
    assert study.workload == StoredWorkload.objects.get().workload


def test_the_engine_is_tuned_too_only_where_it_may_be_restarted(admin, chosen, managed):
    def tuned_by(path):
        accepted(send(admin, path))
        return tuned(Study.objects.latest("pk"))

    assert tuned_by(f"/studies/new/?target={managed.pk}")[:2] == ["rate", "max_num_seqs"]
    assert tuned_by(f"/studies/capacity/?target={managed.pk}") == ["rate"]
    assert tuned_by(f"/studies/new/?target={chosen['target']}") == ["rate"]
    Server.objects.create(target=managed)
    assert tuned_by(f"/studies/new/?target={managed.pk}") == ["rate"]


def test_sessions_begin_at_a_rate_that_allows_for_their_turns(admin, chosen):
    StoredWorkload.objects.update(turns="8")
    accepted(send(admin, "/studies/new/"))
    assert Study.objects.get().plan.start == {"rate": 0.25}


@pytest.mark.parametrize(
    ("path", "more"),
    [
        ("/runs/new/", {}),
        ("/studies/new-sweep/", {}),
        ("/choices/new/", {"precision": "float16"}),
        ("/rollouts/new/", {}),
        ("/what-if/new/", {"source": "textbook", "token_ms": "10"}),
        ("/schedules/new/benchmark/", {"name": "nightly"}),
        ("/schedules/new/study/", {"name": "nightly"}),
        ("/schedules/new/choice/", {"name": "nightly", "precision": "float16"}),
    ],
)
def test_every_start_form_makes_a_workload_and_an_slo(admin, managed, path, more):
    accepted(send(admin, path, NEW_ROWS | more))
    assert (StoredWorkload.objects.get().prompt_tokens, StoredSlo.objects.get().objectives) == ("33", "e2e:p99<=7s")


@pytest.mark.parametrize("wrong", [{"new_slo-objectives": "fast"}, {"budget": "soon"}, {"goal": "cost"}])
def test_a_refused_form_stores_nothing_and_keeps_what_was_given_even_a_file(operator_client, emulator_url, wrong):
    given = {"new_target-url": emulator_url, "new_workload-source": "trace", "new_slo-name": "mine"}
    upload = {"new_workload-upload": SimpleUploadedFile("day.csv", TRACE.encode())}
    opened = Sent(operator_client.get("/studies/new/")).values
    refused = operator_client.post("/studies/new/", opened | given | upload | wrong)
    assert not any(model.objects.exists() for model in (Target, StoredWorkload, StoredSlo, Study))
    assert "Give these again" not in refused.text

    accepted(operator_client.post("/studies/new/", Sent(refused).values | {name: opened[name] for name in wrong}))
    assert (Study.objects.get().workload.file.count, StoredSlo.objects.get().name) == (3, "mine")


def test_a_gateway_makes_its_slo_in_place(admin, target):
    given = {"name": "chat", "replicas": target.pk, "stored_slo": "new", "new_stored_slo-objectives": "e2e:p99<=7s"}
    assert (send(admin, "/gateways/new/", given | {"chosen": "spill=on"}).status_code, StoredSlo.objects.count()) == (
        200,
        0,
    )
    accepted(send(admin, "/gateways/new/", given))
    assert Gateway.objects.get().stored_slo.objectives == "e2e:p99<=7s"


def test_a_new_row_takes_no_name_that_is_in_use(admin, chosen):
    for _ in range(2):
        accepted(send(admin, "/runs/new/", NEW_ROWS))
    assert sorted(StoredSlo.objects.values_list("name", flat=True)) == ["5 s", "SLO", "SLO 2"]
    assert "already exists" in send(admin, "/runs/new/", NEW_ROWS | {"new_slo-name": "5 s"}).text


@pytest.mark.parametrize(
    ("path", "hidden"),
    [
        ("/runs/new/", {"mode": "closed", "rate_rps": "fast", "trace_to_s": "noon", "new_slo-objectives": "fast"}),
        ("/studies/new/", {"rounds": "x", "knob_rate_step": "x", "knob_concurrency_values": "x"}),
        ("/what-if/new/", {"source": "profile", "token_ms": "x", "spare": "x"}),
        ("/targets/new/", {"name": "a", "address": "127.0.0.1:2", "start_timeout_s": "-1"}),
    ],
)
def test_a_hidden_field_that_is_wrong_stops_no_form(admin, chosen, path, hidden):
    accepted(send(admin, path, hidden))


def test_a_refusal_names_the_field_of_this_form_or_of_the_target(admin, chosen, managed):
    Server.objects.create(target=managed)
    refused = send(admin, "/studies/new/", {"knob_max_num_seqs_values": "4..8"}).context["form"]
    assert refused.errors["may_restart"][0].endswith("restarts (“Restart the target even if it is serving”).")
    refused = send(
        admin, "/studies/new/", {"target": chosen["target"], "goal": "energy", "keeps_settings": "on"}
    ).context["form"]
    assert refused.errors["goal"][0].endswith("Give one (the target's “Power meter URL”).")


@pytest.mark.parametrize(
    ("message", "on_a_page"),
    [
        ("Give --live auto instead.", "Give “Change knobs live: Where the server can” instead."),
        ("Give the image with --docker IMAGE, and", "Give the image with the target's “Image”, and"),
        ("Done. --concurrency or --rate paces them.", "Done. “Concurrency” or “Rate (req/s)” paces them."),
        ("Restart the server (in vLLM, --max-model-len 9).", None),
        ("Start more with: tailtuner worker --queue gpu", None),
        ("Run `bench with --model m`, or restart vLLM with --seed 1.", None),
        ("It died.\nerror: give --model", None),
    ],
)
def test_our_flags_become_fields_and_other_programs_flags_stay(admin, message, on_a_page):
    admin.get("/studies/new/")
    assert without_flags(message) == (on_a_page or message)


@pytest.mark.parametrize(
    ("kind", "job"),
    [
        ("benchmark", "bench --rate 2.5 --arrivals gamma --burstiness 0.5 --duration 90s --set max_num_seqs=8"),
        ("benchmark", "bench --concurrency 3 --requests 40 --timeout 7s --warmup 0 --allow-restart"),
        ("study", "tune --knob rate=1..9 --knob max_num_seqs=4,8 --start prefix_caching=off --budget 20m --live off"),
        ("study", "tune --strategy hill-climb --knob concurrency=2..8 --step concurrency=3 --rounds 2 --duration 9s"),
        ("study", "tune --start rate=4 --goal latency --knob max_num_seqs=4..8"),
        ("choice", "choose --vary precision=float16 --vary max_num_seqs=8 --rate 30 --spare 2 --budget 2h"),
    ],
)
def test_replacing_a_schedules_job_opens_on_that_job(admin, chosen, managed, kind, job):
    command(f"schedule add n --cron @daily -- {job} --target managed --workload short --slo e2e:p99<=5s")
    before = Schedule.objects.get()
    StoredSlo.objects.create(name="newer", objectives="ttft:p50<=1s")
    StoredWorkload.objects.create(name="newer")
    accepted(send(admin, f"/schedules/{before.pk}/{kind}/?read=again"))  # Then the job is read from its fields.
    assert Schedule.objects.get().job == before.job


@pytest.mark.parametrize(
    ("kind", "job"),
    [
        ("benchmark", "bench --url http://127.0.0.1:9 --model other --rate 8 --prompt-tokens 300"),
        ("benchmark", f"bench --launch '{EMULATOR}' --rate 2 --preset chat --price-per-hour 3"),
        ("study", "tune --target managed --model other --set max_num_seqs=8"),
        ("choice", "choose --target managed --vary precision=float16 --rate 30 --turns 2..4"),
    ],
)
def test_a_schedules_job_that_is_saved_untouched_loses_nothing(admin, managed, kind, job):
    command(f"schedule add n --cron @daily -- {job} --slo e2e:p99<=5s")
    before = Schedule.objects.get()
    accepted(send(admin, f"/schedules/{before.pk}/{kind}/", {"cron": "0 4 * * *"}))
    after = Schedule.objects.get()
    assert (after.job_snapshot, after.target, after.cron) == (before.job_snapshot, before.target, "0 4 * * *")
    assert (StoredWorkload.objects.count(), StoredSlo.objects.count(), Target.objects.count()) == (0, 0, 1)


def test_an_edited_job_keeps_the_server_settings_that_the_form_cannot_show(admin, chosen, managed):
    command("schedule add n --cron @daily -- bench --target managed --rate 2 --model m --set max_num_seqs=8")
    path = f"/schedules/{Schedule.objects.get().pk}/benchmark/"
    accepted(send(admin, path, {"settings": ""}))
    assert Schedule.objects.get().job.target_fields == {"model": "m"}
    accepted(send(admin, path, {"target": Target.objects.exclude(name="managed").get().pk}))
    assert Schedule.objects.get().job.target_fields == {}


def test_what_a_schedules_job_holds_and_no_row_does_is_offered_as_new_or_named(admin, managed, tmp_path):
    (trace := tmp_path / "day.csv").write_text(TRACE)
    command(f"schedule add n --cron @daily -- tune --target managed --trace {trace} --slo ttft:p90<=1s --model other")
    before = Schedule.objects.get().job
    path = f"/schedules/{Schedule.objects.get().pk}/study/"
    assert "settings of its own (model). They stay unless you choose another target" in admin.get(path).text
    accepted(send(admin, path, {"budget": "2h"}))
    after = Schedule.objects.get().job
    assert (after.slo, after.load, replace(after.workload, name="")) == (before.slo, before.load, before.workload)
    assert [each.name for each in after.request.space][:1] == ["max_num_seqs"]


@pytest.mark.parametrize(("findings", "rate_rps", "said"), [({"proved": 2}, 7.25, "proved"), ({}, 9, "best")])
def test_a_benchmark_opens_on_a_studys_winner(admin, chosen, managed, findings, rate_rps, said):
    accepted(send(admin, "/studies/new/"))
    study = Study.objects.get()
    best, _ = (
        Run.objects.create(
            **study.snapshot_fields(),
            study=study,
            number=number,
            knobs={"rate": rate, "max_num_seqs": 48},
            load_snapshot={"rate_rps": rate, "duration_s": 100.2, "warmup_s": 0.3, "timeout_s": 10},
        )
        for number, rate in ((1, 9), (2, 7.25))
    )
    path = f"/runs/new/?study={study.pk}"
    assert "found no load within the SLO" in admin.get(path).text
    Study.objects.update(best=best, findings=findings)
    StoredWorkload.objects.update(prompt_tokens="999")
    Target.objects.create(name="newer", url="http://127.0.0.1:2")
    assert f"at its {said} load" in admin.get(path).text

    accepted(send(admin, path))
    run = Run.objects.get(study=None)
    assert (run.target, run.slo, run.workload.prompt_tokens) == (managed, study.slo, "8")
    assert (run.load.rate_rps, run.load.duration_s, run.load.timeout_s) == (rate_rps, 101, 600)
    assert (run.knobs["max_num_seqs"], Target.objects.get(pk=managed.pk).knobs) == (48, {})
