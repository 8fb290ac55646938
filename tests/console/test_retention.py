import hashlib
import json
from datetime import timedelta
from importlib import import_module

import pytest
from django.conf import settings
from django.contrib.sessions.models import Session
from django.utils import timezone

from benchmarks.errors import BadInput
from benchmarks.workloads.spec import Load
from console.cli.parsers import parser
from console.core.retention import Rule
from console.factsheets.builders import run_factsheet
from console.factsheets.inputs import Inputs
from console.factsheets.services import publish
from console.jobs.events import add_event, events_after
from console.jobs.models import Event
from console.retention.services import count_due, expire
from console.retention.tasks import expire_old
from console.runs.expiry import RECORDS
from console.runs.models import RecordChunk, Run
from console.runs.records import export_run, load_records, store_records
from console.studies.services import resume_study, start_study
from console.whatif.bases import runs_basis, target_basis
from tests.support.crowding import SLO, done, finished_study
from tests.support.measuring import SHORT
from tuner.searches import SearchSpec
from tuner.space import parse_dimension


@pytest.fixture
def ninety_days(monkeypatch):
    monkeypatch.setenv("TAILTUNER_KEEP_RECORDS_DAYS", "90")


@pytest.fixture
def old_run(queue_run):
    return aged(done(queue_run()), days=91)


@pytest.fixture
def command(capsys):
    def run(line):
        options = parser().parse_args(line.split())
        module, _, function = options.handler.partition(":")
        getattr(import_module(f"console.cli.{module}"), function)(options)
        return capsys.readouterr().out

    return run


def aged(job, *, days, **changes):
    job.row().update(ended_at=timezone.now() - timedelta(days=days), **changes)
    job.refresh_from_db()
    return job


def test_beat_is_set_to_run_it():
    assert expire_old.name in [entry["task"] for entry in settings.CELERY_BEAT_SCHEDULE.values()]
    assert expire_old.name.removesuffix(".tasks.expire_old") in settings.INSTALLED_APPS  # Where Celery looks.


def test_by_default_old_events_go_and_records_stay(queue_run):
    old, recent = aged(done(queue_run()), days=3000), aged(done(queue_run()), days=29)
    recent_events = events_after(recent.stream, 0)
    expire_old()
    assert (events_after(old.stream, 0), events_after(recent.stream, 0)) == ([], recent_events)
    assert (recent_events[-1]["kind"], len(load_records(old))) == ("end", 6)


def test_a_run_keeps_its_figures_charts_hash_and_factsheet(ninety_days, old_run, queue_run, operator_client):
    recent, shown = aged(done(queue_run()), days=89), aged(done(queue_run()), days=91)
    version = publish(run_factsheet(shown, Inputs()), published_by="test")
    published_url = f"{version.get_absolute_url()}?format=json"
    published, csv = operator_client.get(published_url).content, b"".join(export_run(old_run, "csv"))
    expire_old()
    after = Run.objects.get(pk=old_run.pk)
    assert set(RecordChunk.objects.values_list("run", flat=True)) == {recent.pk}
    assert (after.report, after.charts) == (old_run.report, old_run.charts)
    assert operator_client.get(published_url).content == published
    result = run_factsheet(after, Inputs()).result
    assert result.records_sha256 == hashlib.sha256(csv).hexdigest()
    assert "records_expired" in [warning.code for warning in result.warnings]
    assert operator_client.get(f"/runs/compare/?run={after.pk}&run={recent.pk}").status_code == 200
    tomorrow = recent.ended_at + timedelta(days=90)
    assert f"Kept until {tomorrow:%Y-%m-%d}" in operator_client.get(recent.get_absolute_url()).text


def test_whatever_needs_expired_records_says_so(ninety_days, old_run, target, operator_client, command, tmp_path):
    expire_old()
    page = operator_client.get(old_run.get_absolute_url()).text
    assert ("Its records expired on" in page, "records.csv" in page) == (True, False)
    download = operator_client.get(f"/runs/{old_run.pk}/records.csv")
    assert (download.status_code, "expired on" in download.text) == (410, True)
    (earlier := tmp_path / "earlier.csv").write_text("an earlier export")
    for action in (
        lambda: command(f"export {old_run.pk} --output {earlier}"),
        lambda: runs_basis([old_run.pk]),
        lambda: target_basis(target),
    ):
        with pytest.raises(BadInput, match="expired"):
            action()
    assert earlier.read_text() == "an earlier export"
    assert json.loads(command("runs --json"))["runs"][0]["records_expired_at"]


def test_half_deleted_records_are_never_read_and_the_next_round_finishes(ninety_days, old_run):
    records = load_records(old_run)
    for _ in range(70):
        store_records(old_run, records)
    assert expire(RECORDS, within_s=0) == 0
    assert 0 < old_run.chunks.count() < 70
    with pytest.raises(BadInput, match="expired"):
        load_records(old_run)  # Which was loaded before they expired.
    assert (expire(RECORDS), old_run.chunks.count(), count_due(RECORDS)) == (1, 0, 0)


def test_records_that_cannot_be_hashed_are_kept_and_hold_up_no_others(ninety_days, old_run, queue_run):
    other = aged(done(queue_run()), days=91)
    old_run.chunks.update(data=b"damaged")
    assert (expire(RECORDS), old_run.chunks.exists(), other.chunks.exists()) == (1, True, False)


def test_records_that_were_never_reported_on_are_first(ninety_days, old_run):
    aged(old_run, days=91, state="failed", report=None, charts=None)
    expire_old()
    old_run.refresh_from_db()
    assert (old_run.report["requests"]["sent"], old_run.chunks.exists()) == (6, False)


def test_trials_go_by_their_study_which_resumes_if_its_search_needs_no_records(ninety_days, target):
    study = finished_study(target)
    for trial in study.trials.all():
        aged(trial, days=200)
    for days, state, due in ((1, "stopped", 0), (91, "paused", 0), (91, "running", 0), (91, "stopped", 2)):
        aged(study, days=days, state=state)
        assert count_due(RECORDS) == due
    expire_old()
    assert done(resume_study(study.pk, inline=True)).trials.count() == 2


def test_a_search_that_reads_records_refuses_to_resume_without_them(ninety_days, target, old_run):
    request = SearchSpec(space=(parse_dimension(target.spec.engine.knob("rate"), "2..40"),))
    study = start_study(request, target=target, slo=SLO, workload=SHORT, load=Load(duration_s=9), created_by="test")
    old_run.row().update(study=aged(study, days=91, state="stopped"), number=1, counts=True)
    expire_old()
    with pytest.raises(BadInput, match="records, which have expired"):
        resume_study(study.pk)
    assert study.row().get().state == "stopped"


def test_a_long_study_keeps_a_thinner_chart_with_every_mark(target, operator_client):
    study = finished_study(target)

    def charted(*kinds):
        events = operator_client.get(study.get_absolute_url()).context["charts"]["events"]
        return [event["sequence"] for event in events if event["kind"] in kinds]

    Event.objects.bulk_create(Event(stream=study.stream, sequence=n, kind="tick", data={}) for n in range(100, 5000))
    add_event(study.stream, "end", {"state": "completed"})
    marks = charted("trial", "standing")
    aged(study, days=31)
    expire_old()
    assert (len(marks), charted("trial", "standing"), charted("phase", "end")) == (4, marks, [])
    assert 500 <= len(charted("tick")) <= 1000
    assert charted("tick")[-1] > 4990


@pytest.mark.parametrize("text", ["0", "-1", "nan", "inf", "90d", "1e9"])
def test_a_setting_that_is_no_number_of_days_deletes_nothing(text, old_run, monkeypatch, command, operator_client):
    monkeypatch.setenv("TAILTUNER_KEEP_RECORDS_DAYS", text)
    with pytest.raises(BadInput, match="TAILTUNER_KEEP_RECORDS_DAYS is"):
        command("expire")
    expire_old()
    assert (old_run.chunks.exists(), events_after(old_run.stream, 0)) == (True, [])
    assert operator_client.get(old_run.get_absolute_url()).status_code == 200


def test_a_dry_run_counts_what_the_command_then_deletes(ninety_days, old_run, command):
    assert json.loads(command("expire --dry-run --json"))["records"] == {"days": 90, "unit": "runs", "due": 1}
    assert "runs: 1" in command("expire")
    assert [each["due"] for each in json.loads(command("expire --dry-run --json")).values() if each["due"]] == []


def test_a_rule_needs_only_to_say_what_is_old():
    dates = (timezone.now() - timedelta(days=8 if n else 6) for n in range(601))
    Session.objects.bulk_create(Session(session_key=f"key {n}", expire_date=date) for n, date in enumerate(dates))
    rule = Rule(name="keys", unit="keys", default_days=7, due=lambda at: [Session.objects.filter(expire_date__lt=at)])
    assert (expire(rule, within_s=0), expire(rule), Session.objects.get().pk) == (500, 100, "key 0")
