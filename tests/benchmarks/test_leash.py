import os
import time

from benchmarks.launchers.supervised import Supervised
from benchmarks.leash import Leash
from tests.support.commands import wait_for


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
