import os
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from benchmarks.deadlines import Deadline
from benchmarks.launchers.supervisor import Supervised
from tests.support.commands import wait_for
from tests.support.measuring import measured


def test_nothing_is_launched_on_a_deadline_that_has_run_out(tmp_path):
    with Deadline(time.monotonic() - 1).over_children():
        process = Supervised(["touch", str(tmp_path / "launched")], env=os.environ)
    wait_for(lambda: process.exit_status is not None)
    process.end()
    assert not (tmp_path / "launched").exists()


def test_a_server_ends_when_its_deadline_runs_out_though_its_parent_lives(tmp_path):
    with (deadline := Deadline(time.monotonic() + 600)).over_children():
        process = Supervised(["sh", "-c", f"touch {tmp_path}/launched; sleep 600"], env=os.environ)
    wait_for((tmp_path / "launched").exists)
    assert process.exit_status is None
    deadline.move(time.monotonic())
    wait_for(lambda: process.exit_status is not None)
    process.end()


def test_a_deadline_that_has_run_out_cannot_be_taken_up_again():
    deadline = Deadline(time.monotonic() - 1)
    deadline.move(time.monotonic() + 600)
    assert deadline.has_run_out


def test_a_process_that_stands_still_loses_a_shortened_deadline_and_the_whole_one(monkeypatch):
    deadline, clock = Deadline(time.monotonic() + 600), time.monotonic
    with deadline.shortened(60) as shorter:
        first = shorter.until
        wait_for(lambda: shorter.until > first)
        assert not deadline.has_run_out
        monkeypatch.setattr(time, "monotonic", lambda: clock() + 61)
        assert deadline.has_run_out
    monkeypatch.undo()
    assert deadline.has_run_out


@pytest.mark.slow
def test_a_load_process_that_stood_still_itself_goes_on(serve):
    server = serve()

    def hold_up():
        wait_for(lambda: server.requests)
        (load,) = (each for each in psutil.Process().children() if each not in before)
        load.suspend()
        time.sleep(4.5)
        load.resume()

    before = psutil.Process().children()
    with ThreadPoolExecutor() as pool, Deadline(time.monotonic() + 600).over_children():
        held = pool.submit(hold_up)
        report, _ = measured(server.url, rate_rps=10, requests=30, arrivals="constant")
        held.result()
    assert (report["requests"]["ok"], report["e2e_ms"]["max"] > 4000) == (30, True)
