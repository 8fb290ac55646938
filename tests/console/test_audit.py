import pytest
from django.db import transaction
from django.utils import timezone

from benchmarks.errors import Stopped
from console.accounts.services import set_password
from console.audit.models import Entry
from console.audit.services import changes_between
from console.cli import main
from console.factsheets.models import Link
from console.jobs import services
from console.jobs.services import execute, execute_inline
from console.slos.models import StoredSlo
from console.studies.models import Study
from console.targets.models import Target

FORM = {"name": "gpu", "start_timeout_s": 30, "access": "attached", "address": "127.0.0.1:1"}


def logged(**conditions):
    return [(entry.actor, entry.action, entry.kind) for entry in Entry.objects.filter(**conditions).reverse()]


def whole_log():
    return str(list(Entry.objects.values()))


def test_a_page_logs_who_changed_what_from_what_to_what(operator_client):
    operator_client.post("/slos/new/", {"name": "chat", "objectives": "e2e:p99<=2s"})
    page = f"/slos/{StoredSlo.objects.get().pk}"
    for objectives in ("e2e:p99<=2s", "nonsense", "e2e:p99<=3s"):
        operator_client.post(f"{page}/edit/", {"name": "chat", "objectives": objectives})
    operator_client.post(f"{page}/delete/")
    deleted, changed, created = Entry.objects.filter(kind="SLO")
    assert (changed.actor, changed.via, changed.address, changed.subject) == ("operator", "page", "127.0.0.1", "chat")
    assert changed.changes == {"objectives": ["e2e:p99<=2s", "e2e:p99<=3s"]}
    assert (created.changes["name"], deleted.changes["name"]) == ([None, "chat"], ["chat", None])


def test_a_command_and_a_job_are_logged_with_no_word_from_them(monkeypatch, queue_run):
    monkeypatch.setattr(main, "_get_ready", lambda handler: None)
    assert main.run(["target", "add", "typed", "--url", "127.0.0.1:1"]) == 0
    assert Entry.objects.get(subject="typed").via == "command line"
    typed = Target.objects.filter(name="typed")
    monkeypatch.setattr(services, "executor_of", lambda _: lambda *_: typed.update(gpu_count=4))
    execute(run := queue_run())
    entry = Entry.objects.get(action="changed")
    assert (entry.actor, entry.via, entry.changes) == ("test", str(run), {"gpu_count": [None, 4]})


def test_bulk_writes_are_logged_and_writes_that_were_not_made_are_not():
    (slo,) = StoredSlo.objects.bulk_create([StoredSlo(name="a", objectives="e2e:p99<=1s")])
    slo.name, slo.objectives = "b", "never saved"
    StoredSlo.objects.bulk_update([slo], ["name"])
    slo.save(update_fields=["name"])
    with transaction.atomic():
        StoredSlo.objects.update(name="undone")
        transaction.set_rollback(True)
    StoredSlo.objects.all().delete()
    assert [entry.changes["name"] for entry in Entry.objects.reverse()] == [[None, "a"], ["a", "b"], ["b", None]]


def test_no_secret_reaches_the_log(admin_client, admin_user, client):
    secrets = {"api_key": "hush-1", "headers": "X-Team: hush-2", "power_url": "127.0.0.1:2/metrics?token=hush-3"}
    admin_client.post("/targets/new/", FORM | secrets)
    target = Target.objects.get()
    edit = f"/targets/{target.pk}/edit/"
    admin_client.post(edit, FORM | secrets)
    admin_client.post(edit, FORM | secrets | {"api_key": "hush-4"})
    assert Entry.objects.get(action="changed").changes == {"api_key": ["(secret)", "(new secret)"]}
    admin_client.post(edit, FORM | {"access": "managed", "launch": "HF_TOKEN=hush-5 vllm serve m --api-key hush-6"})
    admin_client.post(f"/targets/{target.pk}/check/")
    admin_client.post(f"/targets/{target.pk}/delete/")
    set_password(admin_user, "hush-7 is long")
    client.post("/login/", {"username": "hush-8", "password": "hush-9"})
    assert "vllm serve m" in whole_log()
    assert not any(text in whole_log() for text in ("hush", target.sealed_secrets, admin_user.password))


@pytest.mark.parametrize("name", ["sealed_url", "signing_key", "token", "token_hash", "password"])
def test_a_field_that_is_named_like_a_secret_is_taken_for_one(name):
    assert changes_between({name: "old"}, {name: ""}) == {name: ["(secret)", None]}


def test_jobs_are_logged_as_they_start_pause_resume_and_stop(operator_client):
    operator_client.post("/studies/demo/")
    study = Study.objects.get()
    stop = f"/jobs/{study.stream}/stop/"
    for url, form in ((stop, {"pause": ""}), (f"/studies/{study.pk}/resume/", {}), (stop, {}), (stop, {})):
        operator_client.post(url, form)
    assert logged(kind="study") == [("operator", each, "study") for each in ("started", "paused", "resumed", "stopped")]


def test_a_command_that_is_interrupted_has_stopped_its_job(monkeypatch, queue_run):
    def interrupted(run, claim):
        raise Stopped

    monkeypatch.setattr(services, "executor_of", lambda _: interrupted)
    execute_inline(queue_run(), lambda kind, data: None)
    assert [action for _, action, _ in logged(kind="run")] == ["started", "stopped"]


def test_publishing_sharing_and_revoking_are_logged(operator_client, queue_run):
    execute(run := queue_run())
    operator_client.post(operator_client.post(f"/factsheets/runs/{run.pk}/").url + "share/")
    link = Link.objects.get()
    operator_client.post(f"/factsheets/links/{link.pk}/revoke/")
    assert [action for _, action, _ in logged(actor="operator", via="page")] == ["published", "shared", "revoked"]
    assert link.token not in whole_log()


def test_sign_ins_are_logged(client, admin_user):
    for password in ("wrong", "password"):
        client.post("/login/", {"username": "admin", "password": password})
    client.post("/logout/")
    assert logged(subject="admin", via="page") == [
        ("(visitor)", "failed to log in as", "user"),
        ("admin", "logged in", "user"),
        ("admin", "logged out", "user"),
    ]


def test_the_page_filters_and_keeps_text_as_text(admin_client, operator_client):
    operator_client.post("/slos/new/", {"name": "<b>bold</b>", "objectives": "e2e:p99<=2s"})
    admin_client.post("/targets/new/", FORM)

    def subjects(**query):
        return [entry.subject for entry in admin_client.get("/audit/", query).context["page"]]

    today = timezone.now().date()
    assert subjects(actor="OPER", action="created", start=today, end=today) == ["<b>bold</b>"]
    assert subjects(kind="target") == subjects(subject="GP") == ["gpu"]
    assert subjects(q="P99 operator") == ["<b>bold</b>"]
    assert subjects(sort="oldest") == subjects()[::-1] != subjects()
    assert subjects(end="2001-01-01") == subjects(start="soon") == subjects(actor="\0") == []
    page = admin_client.get("/audit/").text
    assert "&lt;b&gt;bold" in page
    assert "<b>bold" not in page
