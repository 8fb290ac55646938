import math
import zlib
from itertools import cycle

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.endpoint import Endpoint
from benchmarks.engines.base import MetricNames
from benchmarks.engines.catalog import VLLM
from benchmarks.errors import CannotMeasure
from benchmarks.monitoring.counters import Cursor, advance
from benchmarks.monitoring.histograms import VITALS, Tally
from benchmarks.monitoring.samples import find_series, samples_in_reply, samples_on_page
from benchmarks.monitoring.scraping import scrape
from tests.support.metered_server import Counting, MeteredServer, reading_of


def busy(count, born_s=0.0):
    server = MeteredServer(born_s)
    server.serve(count)
    return server


def test_only_what_came_between_two_readings_counts():
    counting = Counting(server := busy(500))
    server.serve(30, decode_s=1.14)
    tally = counting.read(server)
    assert (tally["e2e"].counts, tally.rate_rps, tally.restarts) == ({(1.0, 1.5): 30}, 2, 0)
    assert tally["e2e"].mean == pytest.approx(1.2)


@pytest.mark.parametrize(("says_when", "served"), [(True, 20), (True, 900), (False, 20)])
def test_a_restart_neither_subtracts_nor_hides_requests_and_its_downtime_is_unseen(says_when, served):
    counting = Counting(busy(500, 0.0 if says_when else None))
    tally = counting.read(busy(served, counting.now_s + 5 if says_when else None), after_s=90)
    assert (tally.requests, tally.restarts, tally.seen_s) == (served, 1, 15)


def test_the_engines_state_is_a_mean_over_time_and_leaves_its_past_out():
    server = busy(500)
    server.preemptions.inc(900)
    server.prefix_queries.inc(10_000)
    counting, total = Counting(server), Tally()
    for running, hits, queries in ((10, 90, 100), (30, 30, 300)):
        server.running.set(running)
        server.kv_usage.labels("0").set(running / 100)
        server.kv_usage.labels("1").set(0.6)
        server.preemptions.inc(3)
        server.prefix_hits.inc(hits)
        server.prefix_queries.inc(queries)
        total += counting.read(server)
    expected = {"running": 20, "waiting": 0, "kv_usage": 0.4, "preemptions": 0.2, "prefix_hits": 0.3}
    assert {key: total.vital(key) for key in expected} == pytest.approx(expected)
    server.kv_usage.clear()
    late = counting.read(server, after_s=90)
    assert (late.vital("kv_usage"), late.vital("prefix_hits"), late.vitals["running_s"]) == (None, None, 15)


def test_totals_from_before_the_engines_state_was_kept_have_no_data_on_it_and_dilute_none():
    first, last = (
        Tally.decode(b"\x01" + zlib.compress(msgspec.msgpack.encode(({}, [seen_s, 0.0, 0, 0.0, 0.0, 0, 0]))))
        for seen_s in (15.0, 3600.0)
    )
    assert ((last - first).seen_s, {(last - first).vital(key) for key in VITALS}) == (3585, {None})
    counting = Counting(server := busy(5))
    server.running.set(8)
    upgraded = Tally.decode((last + counting.read(server)).encode())
    assert (upgraded - first).vital("running") == 8


def test_replicas_behind_one_address_never_add_their_whole_past():
    one, other = busy(5000, 1.0), busy(9000, 2.0)
    counting, total = Counting(one), Tally()
    for answering in (other, one, other, other, one):
        one.serve(10)
        other.serve(10)
        total += counting.read(answering)
    assert (total.requests, total.restarts) == (50 + 30, 0)


@pytest.mark.parametrize("counts", [(1000, 5000), (5000, 1000), (1000, 5000, 9000)])
def test_idle_replicas_with_no_start_time_count_nothing(counts):
    replicas = [busy(each, None) for each in counts]
    counting = Counting(replicas[0])
    total = sum((counting.read(each) for each in [*replicas[1:], *replicas * 3]), Tally())
    assert (total.requests, total.restarts, counting.cursor.replicas) == (0, 0, len(counts))


def test_busy_replicas_with_no_start_time_each_count_what_they_served(serve):
    replicas = [busy(40, None), busy(300, None)]
    turns = cycle(replicas)
    endpoint = Endpoint(url=serve(routes={"/metrics": lambda: next(turns).reply()}).url)
    _, cursor = advance(Cursor(), scrape(endpoint, VLLM.metrics, "", is_first=True), now_s=1000, interval_s=15)
    assert cursor.replicas == 2
    total = Tally()
    for now_s in range(1015, 1075, 15):
        replicas[0].serve(10)
        replicas[1].serve(5, queue_s=3)
        tally, cursor = advance(cursor, scrape(endpoint, VLLM.metrics, ""), now_s=now_s, interval_s=15)
        total += tally
    assert total["e2e"].counts == {(0.3, 0.5): 30, (2.5, 5.0): 20}


@pytest.mark.parametrize("born_s", [None, 1005])
def test_a_restart_is_no_second_replica(born_s):
    counting = Counting(busy(500, born_s and 0.0))
    counting.read(server := busy(20, born_s), after_s=90)
    server.serve(7)
    assert (counting.read(server).requests, counting.cursor.replicas) == (7, 1)


def test_a_lasting_surge_with_no_start_time_costs_only_its_first_interval():
    counting, counted = Counting(server := busy(0, None)), []
    for _ in range(3):
        server.serve(1500)
        counted.append(counting.read(server).requests)
    assert (counted, counting.cursor.replicas) == ([0, 1500, 1500], 1)


def test_a_short_gap_is_bridged_and_a_long_one_is_missing():
    counting = Counting(server := busy(0))
    server.serve(60)
    assert counting.read(server, after_s=60).rate_rps == 1
    server.serve(3600)
    assert counting.read(server, after_s=3600) == Tally()


def test_our_probe_is_taken_out_even_if_a_later_reading_holds_it():
    counting = Counting(server := busy(0))
    counting.cursor = counting.cursor.with_probe({"e2e": 0.07, "output_tokens": 1}, counting.now_s)
    assert counting.read(server).requests == 0
    server.serve(1, decode_s=0, output_tokens=1)
    server.serve(2, queue_s=3)
    tally = counting.read(server)
    assert (tally["e2e"].counts, tally["output_tokens"].mean) == ({(2.5, 5.0): 2}, 31)


def test_a_growing_queue_counts_as_demand():
    counting = Counting(server := busy(0))
    server.serve(150)
    server.waiting.set(300)
    tally = counting.read(server)
    assert (tally.rate_rps, tally.demand_rps) == (10, 30)


@pytest.mark.slow
@given(st.lists(st.floats(0.001, 9000), min_size=1, max_size=40), st.floats(0.01, 100), st.sampled_from([50, 95, 99]))
def test_the_truth_always_lies_within_the_bounds(latencies_s, limit_s, percentile):
    counting = Counting(server := busy(0))
    for each in latencies_s:
        server.serve(1, queue_s=0, prefill_s=0, decode_s=each)
    histogram = counting.read(server)["e2e"]
    low, high = histogram.percentile(percentile)
    assert low < sorted(latencies_s)[math.ceil(len(latencies_s) * percentile / 100) - 1] <= (high or math.inf)
    _, surely, perhaps = histogram.lateness(limit_s)
    assert surely <= sum(each > limit_s - 1e-9 for each in latencies_s)
    assert perhaps >= sum(each > limit_s + 1e-9 for each in latencies_s)


def test_only_the_targets_model_counts_and_a_damaged_histogram_is_absent():
    page = busy(3).page()
    both = page + busy(70).page().replace('"chat"', '"other \\"model\\"}"')
    counts = [
        sorted(s.cumulative[-1] for s in reading_of(both, m).series.values() if s.key == "e2e") for m in ("chat", "")
    ]
    assert counts == [[3], [3, 70]]
    bucket = 'vllm:e2e_request_latency_seconds_bucket{le="+Inf",model_name="chat"} 3.0'
    for damage in ("", bucket[:-3] + "NaN", bucket[:-3] + "1", bucket.replace("+Inf", "x"), bucket[:-3] + "1e999"):
        assert {"e2e", "ttft"} & {each.key for each in reading_of(page.replace(bucket, damage)).series.values()} == {
            "ttft"
        }


@pytest.mark.parametrize("body", [b"<html>", b"[]", b'{"status":"error","error":"bad"}', b'{"status":"success"}'])
def test_an_answer_that_is_not_a_result_is_refused(body):
    with pytest.raises(CannotMeasure):
        samples_in_reply(body)


@pytest.mark.shared_data
@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("vllm_0.4_opt125m.txt", "vllm:e2e_request_latency_seconds"),
        ("vllm_0.4_opt125m.txt", "vllm:request_prompt_tokens"),
        ("tgi.txt", "tgi_request_inference_duration"),
    ],
)
def test_a_real_page_reads_as_prometheus_client_reads_it(shared, file, name):
    page, names = (shared / "data/metrics" / file).read_text(), MetricNames(histograms={"it": [name]})
    (series,) = find_series(samples_on_page(page, names), names).values()
    lines = "\n".join(line for line in page.splitlines() if line.startswith(name))
    samples = [sample for family in text_string_to_metric_families(lines) for sample in family.samples]
    buckets = {float(each.labels["le"]): each.value for each in samples if each.name == f"{name}_bucket"}
    assert dict(zip(series.bounds, series.cumulative, strict=True)) == buckets
    assert [series.total] == [each.value for each in samples if each.name == f"{name}_sum"]


@pytest.mark.shared_data
def test_what_a_real_page_lacks_is_absent(shared):
    keys = {
        file.name: {each.key for each in reading_of(file.read_text()).series.values()}
        for file in (shared / "data/metrics").iterdir()
    }
    assert keys.pop("vllm_0.4_opt125m.txt") == {"e2e", "ttft", "itl", "prompt_tokens", "output_tokens"}
    assert not any(keys.values())
