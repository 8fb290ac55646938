"""Faults on the real stack. A server that counts its requests shows what was sent, and a browser what was seen."""

import re
import signal
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
import pytest
from playwright.sync_api import expect

from tests.support.commands import descendants_once, living, wait_for
from tests.support.fleet import LEASE_S, Fleet
from tests.support.scripted_server import steady
from tests.support.stack import Postgres, Redis

pytestmark = [pytest.mark.slow, pytest.mark.timeout(420)]

REPLY_S = 0.1
USERS = (2, 3)
STUDY = {"knobs": "concurrency=2,3", "start": {"concurrency": 2}, "duration_s": 5}
MOST_LOST_S = 5
MOST_ORPHANED_S = LEASE_S + 20  # As 60 s is to the usual lease.
EMULATOR = Path(sys.executable).with_name("tailtuner-emulator")
PATIENCE_S = 150
RESULT = re.compile("With .*, goodput|Nothing beat your settings")  # A busy machine can spoil the second trial.


@pytest.fixture(scope="module")
def whole_fleet(postgres, redis, tmp_path_factory):  # Those two only skip when a program is missing.
    with Postgres() as own_postgres, Redis() as own_redis:
        fleet = Fleet(tmp_path_factory.mktemp("fleet") / "home", own_postgres, own_redis)
        yield fleet
        fleet.close()


@pytest.fixture
def fleet(whole_fleet):
    whole_fleet.mend()
    return whole_fleet


@pytest.fixture
def server(fleet, serve, request):
    scripted = serve(steady(ttft_s=REPLY_S))
    scripted.name = f"target-{abs(hash(request.node.name))}"
    fleet.add_target(scripted.name, f"--url {scripted.url}")
    return scripted


@pytest.fixture
def tab(fleet, page):
    """Not `page` itself, which fails on the errors that a dropped WebSocket logs."""
    tab = page.context.browser.new_context().new_page()
    tab.set_default_timeout(PATIENCE_S * 1000)
    tab.goto(fleet.tailtuner.login_link(fleet.url))
    return tab


def study_row(fleet, number):
    return fleet.rows("SELECT * FROM studies_study WHERE id = %s", number)[0]


def trials_of(fleet, *numbers):
    stored = "(SELECT coalesce(sum(count), 0)::int FROM runs_recordchunk WHERE run_id = r.id) AS stored"
    return fleet.rows(f"SELECT r.*, {stored} FROM runs_run r WHERE study_id = ANY(%s) ORDER BY id", list(numbers))


def run_row(fleet, number):
    return fleet.rows("SELECT * FROM runs_run WHERE id = %s", number)[0]


def watched_study(fleet, server, tab, **changes):
    """Its page is live before it begins, however slowly that loads."""
    with fleet.jobs_held_back():
        (number,) = fleet.start_jobs(server.name, **STUDY | changes)
        with tab.expect_websocket():
            tab.goto(f"{fleet.url}/studies/{number}/", wait_until="commit")
    return number


def into_second_trial(fleet, number):
    """Gives the first."""
    wait_for(lambda: any(trial.number == 2 and trial.stored for trial in trials_of(fleet, number)), PATIENCE_S)
    return trials_of(fleet, number)[0]


def until_completed(fleet, number):
    wait_for(lambda: study_row(fleet, number).state not in ("queued", "running"), PATIENCE_S)
    assert (study_row(fleet, number).state, study_row(fleet, number).error) == ("completed", "")


def most_in_flight(server):
    times_s = np.sort([request.at for request in server.requests])
    return int((np.searchsorted(times_s, times_s + 0.95 * REPLY_S) - np.arange(len(times_s))).max())


def unrecorded_s(server, *, stored_before, stored_after=0):
    """The time over which the server got requests that no record tells of."""
    times_s = sorted(request.at for request in server.requests)
    assert stored_before + stored_after <= len(times_s)
    return np.ptp(times_s[stored_before : len(times_s) - stored_after] or [0])


def check_nothing_is_lost_or_doubled(fleet, number, server, first_trial, tab):
    """Gives the trials that were interrupted."""
    until_completed(fleet, number)
    trials = trials_of(fleet, number)
    counted, cut = ([trial for trial in trials if trial.counts == counts] for counts in (True, False))
    assert counted[0] == first_trial
    assert [trial.knobs["concurrency"] for trial in counted] == list(USERS)
    assert all(trial.stored == trial.report["requests"]["sent"] == trial.report["requests"]["ok"] for trial in counted)
    assert [trial.state for trial in trials if trial.state in ("queued", "running")] == []
    stored = [trial.stored for trial in trials]
    if cut:
        assert unrecorded_s(server, stored_before=sum(stored[:-1]), stored_after=stored[-1]) <= MOST_LOST_S
        assert [(trial.stored > 0, trial.report["verdict"]) for trial in cut] == [(True, "inconclusive")]
    else:
        assert sum(stored) == len(server.requests)
    assert most_in_flight(server) <= max(USERS)
    expect(tab.locator(".banner").first).to_contain_text(RESULT, timeout=PATIENCE_S * 1000)
    return cut


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM], ids=["SIGKILL", "SIGTERM"])
def test_a_study_goes_on_when_its_worker_is_ended_mid_trial(fleet, server, tab, ending):
    number = watched_study(fleet, server, tab)
    first = into_second_trial(fleet, number)
    fleet.worker_of(study_row(fleet, number)).send_signal(ending)
    ended_at = time.time()
    (cut,) = check_nothing_is_lost_or_doubled(fleet, number, server, first, tab)
    assert cut.ended_at.timestamp() - ended_at <= MOST_ORPHANED_S


@pytest.mark.parametrize("part", ["redis", "postgres"])
def test_a_trial_rides_out_a_restart_of(fleet, server, tab, part):
    number = watched_study(fleet, server, tab)
    first = into_second_trial(fleet, number)
    getattr(fleet, part).stop()
    time.sleep(1.5)  # So that a write falls into it.
    getattr(fleet, part).start()
    assert check_nothing_is_lost_or_doubled(fleet, number, server, first, tab) == []


def test_a_job_whose_message_was_lost_with_redis_runs_all_the_same(fleet, server):
    fleet.redis.stop()
    (number,) = fleet.start_jobs(server.name, **STUDY | {"duration_s": 0.5})
    fleet.redis.start()
    until_completed(fleet, number)
    assert sum(trial.stored for trial in trials_of(fleet, number)) == len(server.requests)


def test_live_pages_catch_up_after_the_web_server_is_killed(fleet, server, emulator_url, tab):
    """One job ends while the web server is away, and the other goes on."""

    def ticks_s():
        query = "SELECT data FROM jobs_event WHERE stream = %s AND kind = 'tick' ORDER BY sequence"
        return [event.data["time_s"] for event in fleet.rows(query, f"run-{run}")]

    def wait_until_charted(times_s):
        shown = "() => document.getElementById('chart-in-flight')?.data?.[0].x ?? []"
        wait_for(lambda: len(chart.evaluate(shown)) >= len(times_s), PATIENCE_S)
        assert chart.evaluate(shown)[: len(times_s)] == times_s

    fleet.add_target("beside", f"--url {emulator_url}")
    (run,) = fleet.start_jobs("beside", concurrency=1, duration_s=400)
    chart = tab.context.new_page()
    chart.goto(f"{fleet.url}/runs/{run}/")
    wait_until_charted(wait_for(ticks_s, PATIENCE_S))
    chart.evaluate("window.neverReloaded = true")
    number = watched_study(fleet, server, tab, duration_s=3)
    first = into_second_trial(fleet, number)
    fleet.web.kill()
    fleet.web.wait()
    expect(chart.locator("#offline")).to_be_visible(timeout=PATIENCE_S * 1000)
    until_completed(fleet, number)
    fleet.start_web()
    wait_until_charted(ticks_s())
    assert chart.evaluate("window.neverReloaded")
    fleet.rows("UPDATE runs_run SET stop_requested = true WHERE id = %s RETURNING id", run)
    assert check_nothing_is_lost_or_doubled(fleet, number, server, first, tab) == []


def test_a_job_delivered_many_times_runs_once(fleet, server, tab):
    with fleet.jobs_held_back():  # So that the deliveries race for the claim.
        (number,) = fleet.start_jobs(server.name, **STUDY | {"duration_s": 2})
        fleet.call("deliver", f"study-{number}", times=6)
        wait_for(lambda: len(fleet.rows("SELECT 1 FROM pg_locks WHERE NOT granted")) > 1, PATIENCE_S)
    tab.goto(f"{fleet.url}/studies/{number}/", wait_until="commit")
    assert check_nothing_is_lost_or_doubled(fleet, number, server, into_second_trial(fleet, number), tab) == []


def test_two_studies_on_one_target_take_turns(fleet, server):
    with fleet.jobs_held_back():
        numbers = fleet.start_jobs(server.name, **STUDY | {"duration_s": 1}, copies=2)
    for number in numbers:
        until_completed(fleet, number)
    earlier, later = sorted((study_row(fleet, number) for number in numbers), key=lambda study: study.started_at)
    assert earlier.ended_at <= later.started_at
    assert most_in_flight(server) <= max(USERS)
    trials = trials_of(fleet, *numbers)
    assert (len(trials), sum(trial.stored for trial in trials)) == (2 * len(USERS), len(server.requests))


def test_a_frozen_workers_load_ends_before_another_takes_over_and_it_writes_nothing_on_waking(fleet, server, tab):
    number = watched_study(fleet, server, tab, duration_s=MOST_LOST_S + 3)
    first = into_second_trial(fleet, number)
    frozen = fleet.worker_of(study_row(fleet, number))
    frozen.send_signal(signal.SIGSTOP)
    frozen_at = time.time()
    wait_for(lambda: any(trial.stored for trial in trials_of(fleet, number)[2:]), PATIENCE_S)
    abandoned = trials_of(fleet, number)[1]
    frozen.send_signal(signal.SIGCONT)
    assert check_nothing_is_lost_or_doubled(fleet, number, server, first, tab) == [abandoned]
    assert abandoned.ended_at.timestamp() - frozen_at <= MOST_ORPHANED_S
    assert (frozen.poll(), fleet.worker_of(study_row(fleet, number)) is frozen) == (None, False)


def test_a_frozen_workers_server_is_gone_before_the_next_starts_and_it_launches_none_on_waking(fleet):
    fleet.add_target("managed", f"--launch '{EMULATOR} serve demo'")
    (number,) = fleet.start_jobs("managed", knobs="max_num_seqs=1,2,3", concurrency=2, duration_s=25)
    wait_for(lambda: any(trial.stored for trial in trials_of(fleet, number)), PATIENCE_S)
    frozen = fleet.worker_of(study_row(fleet, number))
    children = descendants_once(frozen, "benchmarks.load")
    frozen.send_signal(signal.SIGSTOP)
    wait_for(lambda: len(trials_of(fleet, number)) == 2, PATIENCE_S)
    assert living(children) == []
    frozen.send_signal(signal.SIGCONT)
    wait_for(lambda: trials_of(fleet, number)[1].stored > 20, PATIENCE_S)
    assert living(psutil.Process(frozen.pid).children(recursive=True)) == []
    fleet.rows("UPDATE studies_study SET stop_requested = true WHERE id = %s RETURNING id", number)
    wait_for(lambda: study_row(fleet, number).state == "stopped", PATIENCE_S)


def test_a_benchmark_whose_worker_is_killed_keeps_its_records_and_is_not_sent_again(fleet, server):
    (number,) = fleet.start_jobs(server.name, concurrency=2, duration_s=600)
    wait_for(lambda: server.requests and server.requests[-1].at - server.requests[0].at > MOST_LOST_S + 1, PATIENCE_S)
    fleet.worker_of(run_row(fleet, number)).kill()
    killed_at = time.time()
    wait_for(lambda: run_row(fleet, number).report, PATIENCE_S)
    run = run_row(fleet, number)
    assert (run.state, run.ended_at.timestamp() - killed_at <= MOST_ORPHANED_S) == ("failed", True)
    assert unrecorded_s(server, stored_before=run.report["requests"]["sent"]) <= MOST_LOST_S


def test_a_targets_jobs_wait_for_its_own_queue_and_a_long_study_holds_up_no_housekeeping(fleet, serve):
    def wait_for_tidying():
        tidied = "SELECT max(seen_at) FROM jobs_worker WHERE queues::jsonb ? 'housekeeping'"
        before = fleet.rows(tidied)
        wait_for(lambda: fleet.rows(tidied) != before, PATIENCE_S)

    near = serve(steady(ttft_s=REPLY_S))
    fleet.add_target("near", f"--url {near.url} --queue rack-4")
    (number,) = fleet.start_jobs("near", **STUDY | {"duration_s": 300})
    wait_for_tidying()
    assert (study_row(fleet, number).state, near.requests) == ("queued", [])
    worker = fleet.add_worker("--queue rack-4 --concurrency 1")
    wait_for(lambda: near.requests, PATIENCE_S)
    stream = fleet.call("expire_an_old_job")
    wait_for_tidying()
    wait_for(lambda: not fleet.rows("SELECT 1 FROM jobs_event WHERE stream = %s", stream), PATIENCE_S)
    study = study_row(fleet, number)
    assert (study.state, fleet.worker_of(study)) == ("running", worker)
    worker.terminate()
    assert worker.wait(60) == 0


def test_a_benchmark_spread_over_two_workers_is_one_run_on_one_schedule(fleet, server):
    load = f"bench --target {server.name} --rate 20 --arrivals constant --requests 80 --warmup 0 --output-tokens 4"
    report = fleet.tailtuner.json(f"{load} --workers 2")
    assert (report["requests"]["ok"], len(server.requests), report["client"]["processes"]) == (80, 80, 2)
    shares = fleet.rows("SELECT * FROM runs_share WHERE run_id = %s", report["run"])
    assert (len({share.worker for share in shares}), {share.sealed_secrets for share in shares}) == (2, {""})
    # With a common start, the two workers' requests interleave evenly.
    assert np.median(np.abs(np.diff([request.at for request in server.requests]) - 0.05)) < 0.015
    assert max(Counter(request.prompt for request in server.requests).values()) == 1
    refused = fleet.tailtuner.run(f"{load} --workers 3")
    assert (refused.returncode, "which has 2" in refused.stderr) == (2, True)


def test_a_spread_benchmark_that_loses_a_worker_gives_no_verdict(fleet, server):
    bench = fleet.tailtuner.start(f"bench --target {server.name} --concurrency 2 --duration 300 --warmup 0 --workers 2")
    wait_for(lambda: len(server.requests) > 40, PATIENCE_S)
    fleet.worker_of(fleet.rows("SELECT worker FROM runs_share WHERE state = 'running'")[0]).kill()
    assert (bench.wait(PATIENCE_S), "dropped out" in bench.stderr.read()) == (1, True)
    (run,) = fleet.rows("SELECT report FROM runs_run ORDER BY id DESC LIMIT 1")
    assert "stopped_early" in [warning["code"] for warning in run.report["warnings"]]
