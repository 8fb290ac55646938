import os
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from benchmarks.launchers.supervised import Supervised
from benchmarks.leash import Leash
from tests.support.commands import wait_for
from tests.support.measuring import measured


def test_nothing_is_launched_on_a_leash_that_has_run_out(tmp_path):
    with Leash(time.monotonic() - 1).over_children():
        process = Supervised(["touch", str(tmp_path / "launched")], env=os.environ)
    wait_for(lambda: process.exit_status is not None)
    process.end()
    assert not (tmp_path / "launched").exists()


def test_a_server_ends_when_its_leash_runs_out_though_its_parent_lives(tmp_path):
    with (leash := Leash(time.monotonic() + 600)).over_children():
        process = Supervised(["sh", "-c", f"touch {tmp_path}/launched; sleep 600"], env=os.environ)
    wait_for((tmp_path / "launched").exists)
    assert process.exit_status is None
    leash.move(time.monotonic())
    wait_for(lambda: process.exit_status is not None)
    process.end()


def test_a_leash_that_has_run_out_cannot_be_taken_up_again():
    leash = Leash(time.monotonic() - 1)
    leash.move(time.monotonic() + 600)
    assert leash.has_run_out


def test_a_process_that_stands_still_loses_a_shortened_leash_and_the_whole_one(monkeypatch):
    leash, clock = Leash(time.monotonic() + 600), time.monotonic
    with leash.shortened(60) as shorter:
        first = shorter.until
        wait_for(lambda: shorter.until > first)
        assert not leash.has_run_out
        monkeypatch.setattr(time, "monotonic", lambda: clock() + 61)
        assert leash.has_run_out
    monkeypatch.undo()
    assert leash.has_run_out


def test_a_load_process_that_stood_still_itself_goes_on(serve):
    server = serve()

    def hold_up():
        wait_for(lambda: server.requests)
        (load,) = (each for each in psutil.Process().children() if each not in before)
        load.suspend()
        time.sleep(4.5)
        load.resume()

    before = psutil.Process().children()
    with ThreadPoolExecutor() as pool, Leash(time.monotonic() + 600).over_children():
        held = pool.submit(hold_up)
        report, _ = measured(server.url, rate_rps=10, requests=30, arrivals="constant")
        held.result()
    assert (report["requests"]["ok"], report["e2e_ms"]["max"] > 4000) == (30, True)
