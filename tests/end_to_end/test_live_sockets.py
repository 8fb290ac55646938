"""The live socket on real PostgreSQL and Redis servers, which these tests stop and start."""

import contextlib
import json

import psycopg
import pytest
import redis

from console.jobs.consumers import EVENTS_PER_MESSAGE
from tests.support.commands import wait_for
from tests.support.live_job import live_job
from tests.support.stack import MissingProgram, Postgres, Redis

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with contextlib.ExitStack() as started:
        try:
            database, broker = started.enter_context(Postgres()), started.enter_context(Redis())
        except MissingProgram as missing:
            pytest.skip(str(missing))
        home = str(tmp_path_factory.mktemp("home"))
        env = {"TAILTUNER_HOME": home, "DATABASE_URL": database.url, "REDIS_URL": broker.url}
        yield started.enter_context(live_job(env)), database, broker


def messages_until(viewer, last):
    messages = [json.loads(viewer.recv(30))["events"]]
    while messages[-1][-1]["sequence"] < last:
        messages.append(json.loads(viewer.recv(30))["events"])
    return messages


def assert_receives(viewer, after, last):
    received = [event["sequence"] for message in messages_until(viewer, last) for event in message]
    assert received == list(range(after + 1, last + 1))


def test_each_viewer_gets_every_event_once_from_wherever_it_starts(stack):
    job, _, _ = stack
    early = job.emit(count=5)
    with job.viewer(after=10**8), job.viewer(after=early - 2) as first:
        assert_receives(first, early - 2, early)
        flood = job.emit(count=EVENTS_PER_MESSAGE + 50)
        assert_receives(first, early, flood)
        with job.viewer(after=1) as far_behind, job.viewer(after=flood - 3) as just_behind:
            last = job.emit(count=2)
            for viewer, after in ((first, flood), (far_behind, 1), (just_behind, flood - 3)):
                assert_receives(viewer, after, last)


def test_no_message_closes_with_an_end_that_the_job_has_resumed_from(stack):
    job, _, _ = stack
    start = job.emit()
    job.emit(count=EVENTS_PER_MESSAGE - 1)
    job.emit("end")
    last = job.emit("phase")
    with job.viewer(after=start) as viewer:
        kinds = [[event["kind"] for event in message] for message in messages_until(viewer, last)]
    assert kinds == [["tick"] * (EVENTS_PER_MESSAGE - 1), ["end", "phase"]]


def test_viewers_share_one_connection_which_closes_with_the_last(stack):
    job, database, _ = stack
    others = "FROM pg_stat_activity WHERE backend_type = 'client backend' AND pid != pg_backend_pid()"
    with psycopg.connect(database.url, autocommit=True) as observer:

        def readers():
            """The writer's last query is for the highest sequence number, and a reader's is for events."""
            return observer.execute(f"SELECT pid {others} AND query ~ 'ORDER BY'").fetchall()

        with contextlib.ExitStack() as opened:
            last, seen = job.emit(), set()
            viewers = [opened.enter_context(job.viewer(after=last)) for _ in range(10)]
            for _ in range(3):
                last = job.emit()
                for viewer in viewers:
                    assert_receives(viewer, last - 1, last)
                seen.update(wait_for(readers))
            assert len(seen) == 1
        wait_for(lambda: not readers())


def test_sockets_open_and_deliver_while_redis_is_down_and_listen_again_when_it_is_back(stack):
    job, _, broker = stack
    start = job.emit()
    with job.viewer(after=start) as early:
        broker.stop()
        try:
            assert_receives(early, start, job.emit(count=2))
            with job.viewer(after=start) as late:
                last = job.emit()
                assert_receives(late, start, last)
        finally:
            broker.start()
        with redis.Redis.from_url(broker.url) as client:
            wait_for(lambda: client.keys(f"*group:study-{job.number}"), timeout_s=60)
            assert_receives(early, start + 2, job.emit())
            wait_for(lambda: job.emit() and "cmdstat_eval" in client.info("commandstats"))  # The writer rings again.


def test_a_socket_outlasts_a_restart_of_the_database(stack):
    job, database, _ = stack
    start = job.emit()
    with job.viewer(after=start) as viewer:
        assert_receives(viewer, start, job.emit())
        job.emit()
        database.stop()
        database.start()
        assert_receives(viewer, start + 1, job.emit(count=3))
