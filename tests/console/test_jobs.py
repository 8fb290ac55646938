import threading
from datetime import timedelta

import pytest
from django.db import OperationalError, connection
from django.utils import timezone

from console.jobs import services
from console.jobs.claims import Claim, ClaimLost
from console.jobs.events import events_after
from console.jobs.workers import this_worker
from console.runs.models import Run
from console.runs.records import load_records, store_records
from console.targets.models import Target
from tests.support.commands import wait_for
from tests.support.measuring import records_of


def state_of(job):
    job.refresh_from_db()
    return job.state


def in_background(job):
    thread = threading.Thread(target=lambda: (services.execute(Run.objects.get(pk=job.pk)), connection.close()))
    thread.start()
    wait_for(lambda: any(event["kind"] == "tick" for event in events_after(job.stream, 0)))
    return thread


def test_a_job_delivered_twice_sends_its_load_once(queue_run, serve, queued):
    server = serve()
    run = queue_run(on=Target.objects.create(name="scripted", url=server.url))
    assert [services.execute(services.find_job(stream)) for stream in queued * 2] == [True, False]
    assert (state_of(run), len(server.requests)) == ("completed", 6)


def test_runs_on_one_target_take_turns_and_stop_keeps_the_records(queue_run, queued):
    first, second = queue_run(concurrency=2, duration_s=600), queue_run()
    thread = in_background(first)
    assert not services.execute(second)
    queued.clear()
    services.request_stop(first)
    thread.join()
    assert (state_of(first), first.report["verdict"], queued) == ("stopped", "inconclusive", [second.stream])
    assert len(load_records(first)) == first.report["requests"]["sent"] > 0
    assert services.execute(second)


def test_a_queued_job_stops_at_once(queue_run):
    run = queue_run()
    services.request_stop(run)
    assert (services.execute(run), state_of(run)) == (False, "stopped")


def test_a_vanished_workers_job_ends_with_its_records_and_the_worker_cannot_write_again(queue_run):
    run = queue_run()
    store_records(run, records_of([0.5] * 4))
    run.row().update(state="running", worker="elsewhere 1", heartbeat_at=timezone.now() - timedelta(seconds=10))
    services.end_vanished()
    assert state_of(run) == "running"
    run.row().update(heartbeat_at=timezone.now() - timedelta(seconds=50))
    services.end_vanished()
    assert (state_of(run), run.report["requests"]["ok"]) == ("failed", 4)
    with pytest.raises(ClaimLost):
        Claim(run).phase("still here")


def test_a_bug_errors_the_job_without_showing_a_traceback(queue_run, monkeypatch):
    monkeypatch.setattr(services, "executor_of", lambda _: lambda *_: 1 / 0)
    run = queue_run()
    services.execute(run)
    assert state_of(run) == "errored"
    assert run.error.startswith("tailtuner hit a bug of its own (ZeroDivisionError)")


def test_a_run_keeps_its_snapshot_when_the_target_goes(queue_run, target):
    run = queue_run()
    target.delete()
    services.execute(Run.objects.get())
    assert (state_of(run), run.spec.name) == ("completed", "emulated")


def test_a_write_whose_commit_went_through_unanswered_is_not_made_again(queue_run, monkeypatch):
    run, commit, failures = queue_run(), connection.commit, [OperationalError("the answer was lost")]
    run.row().update(state="running")

    def commit_and_fail_once():
        commit()
        if failures:
            raise failures.pop()

    monkeypatch.setattr(connection, "commit", commit_and_fail_once)
    Claim(run).phase("once")
    assert (failures, len(events_after(run.stream, 0))) == ([], 1)


def test_a_process_of_another_container_with_our_host_name_is_not_taken_for_dead(queue_run):
    run, (host, _, table) = queue_run(), this_worker().split(" ")
    for worker, state in ((f"{host} 4194303 another", "running"), (f"{host} 4194303 {table}", "failed")):
        run.row().update(state="running", worker=worker)
        services.end_vanished()
        assert state_of(run) == state
