"""A load process that is paused or killed is tailtuner's own fault, and ends the run."""

import signal
import subprocess
import sys
import time

import pytest

from benchmarks.endpoint import Endpoint
from benchmarks.errors import Disturbed, Stopped
from benchmarks.load import generator as generator_module
from benchmarks.load.generator import LoadGenerator
from benchmarks.load.messages import Plan
from benchmarks.records import Records
from benchmarks.workloads.spec import Load
from tests.support.commands import wait_for
from tests.support.measuring import SHORT
from tests.support.scripted_server import steady


@pytest.fixture
def children(monkeypatch):
    started, popen = [], subprocess.Popen

    def start(*arguments, **options):
        started.append(popen(*arguments, **options))
        return started[-1]

    monkeypatch.setattr(subprocess, "Popen", start)
    return started


def plan_for(server, *, model="m", **load):
    load = Load(**{"concurrency": 2, "duration_s": 30} | load)
    return Plan(endpoint=Endpoint(url=server.url), model=model, workload=SHORT, load=load)


def run_out(generator):
    while not generator.finished:
        generator.collect(0.05)


@pytest.mark.parametrize(("processes", "stops"), [(1, False), (2, False), (1, True)])
def test_a_frozen_process_ends_the_load_by_itself_or_on_stop(serve, children, monkeypatch, processes, stops):
    with LoadGenerator(plan_for(serve(), processes=processes)) as generator:
        generator.collect(0.2)
        children[0].send_signal(signal.SIGSTOP)
        frozen_at_s = generator.elapsed_s
        if stops:
            monkeypatch.setattr(generator_module, "_MOST_SILENCE_AFTER_STOP_S", 0.6)
            generator.stop()
        else:
            generator._most_silence_s = 0.6
        run_out(generator)
    assert isinstance(generator.failure, Disturbed)
    assert "stopped responding" in str(generator.failure)
    assert generator.stopped_at_s < frozen_at_s + 0.4  # The silence is no part of the window.
    assert all(child.poll() is not None for child in children)


def test_a_short_pause_or_our_own_absence_is_no_freeze(serve, children):
    with LoadGenerator(plan_for(serve(), duration_s=0.3)) as generator:
        generator._most_silence_s = 0.6
        children[0].send_signal(signal.SIGSTOP)
        time.sleep(0.7)
        generator.collect(0.1)
        children[0].send_signal(signal.SIGCONT)
        run_out(generator)
    assert (generator.failure, generator.stopped_at_s) == (None, None)


@pytest.mark.slow
def test_tokens_that_came_while_we_were_paused_are_not_taken_for_a_stall_and_a_burst(serve, children):
    def script(request):
        children[0].send_signal(signal.SIGSTOP)
        return steady(gap_s=0.05)(request)

    server, parts = serve(script), []
    with LoadGenerator(plan_for(server, concurrency=1, duration_s=None, requests=1)) as generator:
        wait_for(lambda: server.requests)
        time.sleep(0.6)
        children[0].send_signal(signal.SIGCONT)
        while not generator.finished:
            parts.append(generator.collect(0.05).records)
    records = Records.join(parts)
    assert records["output_tokens"][0] == 4
    assert records["gap_lag_s"][0] > 0.1
    assert 0 not in records.gaps()[0]


def test_a_killed_process_is_not_the_servers_fault(serve, children):
    with LoadGenerator(plan_for(serve())) as generator:
        children[0].kill()
        run_out(generator)
    assert isinstance(generator.failure, Disturbed)


def test_stop_does_not_wait_for_a_process_that_never_reads_its_plan(serve, children, monkeypatch):
    monkeypatch.setattr(
        generator_module, "python_module", lambda _: [sys.executable, "-c", "import time; time.sleep(60)"]
    )
    more_than_a_pipe_holds = plan_for(serve(), model="m" * 2**21)
    with pytest.raises(Stopped), LoadGenerator(more_than_a_pipe_holds, should_stop=lambda: True):
        pass
    assert children[0].returncode == -signal.SIGKILL
