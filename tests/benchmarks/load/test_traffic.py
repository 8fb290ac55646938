"""Load that goes on from one measurement to the next."""

import io
import time
from functools import partial

import numpy as np
import pytest

from benchmarks.endpoint import Endpoint
from benchmarks.files.record_files import RunWindow, export_records
from benchmarks.files.run_files import read_runs
from benchmarks.load.feeds import Feed
from benchmarks.load.messages import Plan
from benchmarks.load.traffic import Traffic
from benchmarks.records import Records
from benchmarks.reports.summary import summarise
from benchmarks.reports.timeline import whole_timeline
from benchmarks.servers.discovery import discover
from benchmarks.servers.measurement import measure
from benchmarks.workloads.data import Prompt, PromptSet
from benchmarks.workloads.spec import Load, Workload
from tests.support.measuring import codes, records_of, report_of
from tests.support.scripted_server import steady

LONG = Workload(prompt_tokens="8", output_tokens="16")


@pytest.fixture
def traffic():
    traffic = Traffic(Load(concurrency=6, processes=2))
    yield traffic
    traffic.end()


def trial(traffic, server, *, workload=LONG, is_glimpse=False, should_stop=lambda: False, **load):
    endpoint, load, parts = Endpoint(url=server.url), Load(**load), []
    conditions, failure = measure(
        endpoint=endpoint,
        server=discover(endpoint),
        workload=workload,
        load=load,
        on_progress=lambda progress: parts.append(progress.records),
        should_stop=should_stop,
        new_generator=partial(traffic.generator, is_glimpse=is_glimpse, should_stop=should_stop),
        flowing=traffic.plan,
    )
    assert not failure
    records = Records.join(parts)
    assert whole_timeline(records, ())[-1]["in_flight"] == 0
    return summarise(records, load=load, slo=(), conditions=conditions), records


@pytest.mark.slow
def test_users_carry_on_between_trials_and_come_and_go_as_asked(serve, traffic):
    server = serve(steady(0.05, 0.02))
    first, records = trial(traffic, server, concurrency=1, duration_s=0.5)
    assert (first["client"]["processes"], first["requests"]["unfinished"], records.unfinished.sum()) == (2, 0, 1)
    sent = len(server.requests)
    time.sleep(0.8)
    assert len(server.requests) > sent

    glimpse, records = trial(traffic, server, concurrency=6, duration_s=0.4, is_glimpse=True)
    inherited = records.where(np.flatnonzero(records["due_s"] < 0))
    assert (len(inherited), records.unfinished.sum(), "cut_off" in codes(glimpse)) == (1, 6, True)
    assert inherited["e2e_s"][0] >= 0.35
    assert inherited.gaps()[1].sum() <= inherited["ended_s"][0] / 0.02 + 2

    last, records = trial(traffic, server, concurrency=2, duration_s=0.8)
    assert ((records["due_s"] < 0).sum(), records.unfinished.sum(), last["requests"]["unfinished"]) == (6, 2, 0)
    assert len({request.prompt for request in server.requests}) == len(server.requests)
    traffic.end()
    time.sleep(0.1)
    sent = len(server.requests)
    time.sleep(0.5)
    assert len(server.requests) == sent


@pytest.mark.slow
def test_sessions_outlast_a_trial_that_is_stopped_and_arrivals_take_the_new_rate(serve, traffic):
    server, talk = (
        serve(steady(0.01, 0.005)),
        Workload(prompt_tokens="8", output_tokens="4", turns="6", think_time="0.1s"),
    )
    even = {"workload": talk, "arrivals": "constant"}
    lost, _ = trial(traffic, server, rate_rps=20, duration_s=60, should_stop=lambda: len(server.requests) > 9, **even)
    assert "stopped_early" in codes(lost)
    report, records = trial(traffic, server, rate_rps=4, duration_s=1, **even)
    assert (report["sessions"]["started"], "stopped_early" in codes(report)) == (4, False)
    assert set(records["session"][records["turn"] > 1]) - set(records["session"][records["turn"] == 1])


def test_a_steered_load_sends_the_users_prompts_under_a_new_salt():
    workload, load = (
        Workload(data=PromptSet(prompts=[Prompt(messages=[{"role": "user", "content": "Hi"}])])),
        Load(rate_rps=1),
    )
    feed = Feed(
        Plan(
            endpoint=Endpoint(url="http://127.0.0.1:9"), model="m", workload=workload, load=load, fields=("cache_salt",)
        )
    )
    before = feed.take().payload
    feed.steer(load, 1.0)
    assert feed.take().payload != before


def test_inherited_requests_keep_their_place_through_an_export():
    load = Load(rate_rps=10, duration_s=3)
    records = records_of(np.full(40, 1.05), due_s=np.arange(-10, 30) / 10)
    exported = b"".join(export_records(records, knobs={"rate": 10}, format="csv", window=RunWindow.of(load, None)))
    [run] = read_runs(io.BytesIO(exported), name="trial.csv")
    there, here = (report_of(each, load=its) for each, its in ((run.records, run.load), (records, load)))
    assert (there["requests"]["sent"], there["throughput_rps"]) == (30, here["throughput_rps"])
