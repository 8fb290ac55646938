"""No job waits long for a server that is running and answers nothing."""

import os
import signal
import threading
import time

import pytest
from django.conf import settings

from benchmarks.engines.command import parse_command
from benchmarks.launchers.local import LocalDaemon
from console.jobs.claims import process_is_ending
from console.jobs.services import execute
from console.rollouts.services import return_to
from console.targets import servers
from console.targets.models import Target
from console.targets.services import start_upkeep
from tests.support.commands import end_lasting_servers
from tests.support.emulators import EMULATOR
from tests.support.scripted_server import whole_reply
from tests.support.staged_rollouts import OLD, Seen, Stage


@pytest.fixture
def stage(serve, monkeypatch):
    return Stage(serve(), monkeypatch)


@pytest.fixture
def ctrl_c_soon():
    (timer := threading.Timer(0.3, process_is_ending.set)).start()
    yield
    timer.join()
    process_is_ending.clear()


@pytest.mark.slow
def test_a_frozen_server_is_replaced_by_a_restore_and_not_by_a_benchmark(monkeypatch, queue_run):
    monkeypatch.setattr(servers, "_FROZEN_AFTER_S", 0.5)
    target = Target.objects.create(name="prod", command=parse_command(EMULATOR)[0].stored())
    daemon = LocalDaemon(settings.HOME / "servers" / str(target.pk))
    try:
        execute(return_to(target.history.get(), created_by="test"))
        target.refresh_from_db()
        os.killpg(frozen := daemon.group, signal.SIGSTOP)

        execute(run := queue_run(on=target))
        assert ("tailtuner target restore prod" in run.row().get().error, daemon.group) == (True, frozen)
        execute(upkeep := start_upkeep(target, created_by="test"))
        assert (upkeep.row().get().state, daemon.lives, daemon.group != frozen) == ("completed", True, True)
    finally:
        end_lasting_servers(settings.HOME)


def test_a_server_that_is_only_slow_to_answer_is_kept(stage):
    stage.server.routes["/v1/models"] = lambda: [0.2, whole_reply(200, {"data": [{"id": "scripted"}]})]
    assert (stage.finish(start_upkeep(stage.target, created_by="test")).state, stage.starts) == ("completed", [])


@pytest.mark.parametrize("route", ["/v1/models", "/v1/completions"])
def test_ctrl_c_ends_a_restore_that_waits_for_its_server(stage, route, ctrl_c_soon):
    stage.server.routes[route] = lambda: [60]
    began_at = time.monotonic()
    upkeep = stage.finish(start_upkeep(stage.target, created_by="test"))
    assert (upkeep.state, stage.knobs, time.monotonic() - began_at < 4) == ("stopped", OLD, True)


def test_a_stop_during_the_drain_restarts_nothing(stage):
    def stop_once_draining(should_stop, **_):
        process_is_ending.set()
        assert should_stop()

    servers.drain_requested.connect(stop_once_draining)
    try:
        rollout = stage.roll_out(Seen())
    finally:
        servers.drain_requested.disconnect(stop_once_draining)
        process_is_ending.clear()
    assert (rollout.outcome, stage.starts) == ("rolled_back", [])
