"""TPOT is known only from tokens that arrived apart."""

import io
import json

import numpy as np
import pytest

from benchmarks.files.record_files import export_records
from benchmarks.files.run_files import read_runs
from benchmarks.load.reply import Reply
from benchmarks.reports.footprint import cost_of
from benchmarks.reports.objectives import bad_requests, good_requests, verdict_on
from benchmarks.reports.timeline import whole_timeline
from benchmarks.reports.wording import why_inconclusive
from benchmarks.slo import parse_slo
from benchmarks.workloads.spec import Workload
from tests.support.measuring import codes, measured, records_of, report_of
from tests.support.scripted_server import DONE, END, SSE_HEAD, ScriptedServer, chunk, token, usage
from tuner.guard import probe_verdict

SLO = "tpot:p95<=50ms"


def records_from(arrivals, count=100):
    """Of that many replies alike. Each arrival is a time, and the tokens in each chunk that came then."""
    reply = Reply()
    for at, chunks in arrivals:
        reply.feed(b"".join(token(" a" * tokens) for tokens in chunks), at)
    tokens = sum(sum(chunks) for _, chunks in arrivals)
    reply.feed(usage(tokens) + DONE, reply.last_at)
    assert reply.close(whole=True) is None
    return records_of(
        [reply.last_at] * count, ttft_s=reply.first_at, output_tokens=tokens, burst_tokens=reply.burst_tokens
    )


@pytest.mark.parametrize(
    "arrivals",
    [
        pytest.param([(2.0, [1] * 32)], id="in one read"),
        pytest.param([(2.0, [32])], id="in one chunk"),
        pytest.param([(2.0 + place * 0.00005, [1]) for place in range(32)], id="relayed one by one"),
        pytest.param([(12.0 + place * 0.03, [1] * 40 * 2**place) for place in range(4)], id="in a few round trips"),
        pytest.param([(1.9, [1] * 30), (2.0, [1] * 2)], id="mostly in the first flush"),
        pytest.param([(1.9, [30]), (2.0, [2])], id="mostly in the first chunk"),
    ],
)
def test_a_reply_that_arrived_at_once_has_no_tpot_and_never_passes(arrivals):
    records = records_from(arrivals)
    report = report_of(records, SLO)
    assert (report["verdict"], report["within_slo"], codes(report)) == ("inconclusive", False, {"tpot_unmeasured"})
    assert [report[name] for name in ("tpot_ms", "goodput_rps", "attainment")] == [None] * 3
    assert (report["requests"]["ok"], report["tail"]["stage"]) == (100, None)
    assert "not known for 100 of 100" in why_inconclusive(report)
    assert probe_verdict([records], parse_slo([SLO]), 0) == "inconclusive"
    assert {point["goodput_rps"] for point in whole_timeline(records, parse_slo([SLO])) if point["ended"]} == {None}


@pytest.mark.parametrize(
    ("arrivals", "tpot_ms"),
    [
        pytest.param([(0.1 + place * 0.0004, [1]) for place in range(64)], 0.4, id="a very fast server"),
        pytest.param([(30 + place * 0.01, [1]) for place in range(4)], 10, id="a short reply after a long queue"),
        pytest.param([(0.1, [1]), *((0.1 + place * 0.03, [3]) for place in range(1, 9))], 10, id="speculation"),
        pytest.param([(0.1, [1]), (0.5, [20]), (0.9, [20])], 20, id="a server's stream interval"),
    ],
)
def test_a_sound_stream_keeps_its_tpot(arrivals, tpot_ms):
    report = report_of(records_from(arrivals), SLO)
    assert (report["verdict"], report["attainment"], codes(report)) == ("met", 1, set())
    assert report["tpot_ms"]["p50"] == pytest.approx(tpot_ms)


def test_behind_a_proxy_that_flushes_by_size_tpot_is_that_of_the_later_tokens_also_after_an_export():
    records = records_from([(0.06 * 16 * place, [1] * 16) for place in (1, 2, 3)])
    (imported,) = read_runs(io.BytesIO(b"".join(export_records(records, knobs={}, format="csv"))))
    for each in (records, imported.records):
        report = report_of(each, SLO)
        assert (report["verdict"], report["tpot_ms"]["p50"]) == ("missed", pytest.approx(60))


def test_the_gaps_in_a_result_of_vllm_show_a_flush_by_size():
    gaps_s = ([0.00003] * 15 + [0.96]) * 2 + [0.00003] * 15
    result = {"input_lens": [8], "output_lens": [48], "ttfts": [0.96], "itls": [gaps_s]}
    (run,) = read_runs(io.BytesIO(json.dumps(result).encode()))
    assert run.records.latency_s("tpot") == pytest.approx([0.06], rel=0.01)


@pytest.mark.parametrize(
    ("every", "tpot_s", "verdict"), [(2, 0.01, "inconclusive"), (200, 0.01, "met"), (2, 0.1, "missed")]
)
def test_where_only_some_replies_are_buffered_a_verdict_must_hold_whatever_they_took(every, tpot_s, verdict):
    buffered, e2e_s = np.arange(400) % every == 0, 0.1 + 10 * tpot_s
    records, slo = records_of([e2e_s] * 400, ttft_s=np.where(buffered, e2e_s, 0.1)), parse_slo([SLO])
    report = report_of(records, SLO)
    assert report["verdict"] == verdict_on([records], slo[0]) == verdict
    assert report["tpot_ms"]["mean"] == pytest.approx(tpot_s * 1000)
    assert not (good_requests(records, slo) | bad_requests(records, slo))[buffered].any()


@pytest.mark.parametrize("tokens", [1, 2])
def test_a_reply_of_one_word_has_no_say_in_tpot(tokens):
    short = np.arange(400) % 2 == 0
    records = records_of(np.where(short, 0.1, 0.2), ttft_s=0.1, output_tokens=np.where(short, tokens, 11))
    report = report_of(records, SLO)
    assert (report["verdict"], report["attainment"], codes(report)) == ("met", 1, set())


def test_buffering_does_not_touch_an_slo_on_e2e():
    report = report_of(records_from([(2.0, [1] * 32)]), "e2e:p95<=3s")
    assert (report["verdict"], report["attainment"], report["tpot_ms"]) == ("met", 1, None)


def test_a_real_load_through_a_buffer_measures_no_tpot():
    server = ScriptedServer(lambda request: [SSE_HEAD, 0.05, chunk(token() * 16 + usage(16) + DONE) + END])
    try:
        workload = Workload(prompt_tokens="8", output_tokens="16")
        report, records = measured(server.url, workload=workload, slo=[SLO], concurrency=30, requests=60)
    finally:
        server.close()
    assert (report["verdict"], report["tpot_ms"], set(records["burst_tokens"])) == ("inconclusive", None, {15})


def test_a_run_with_no_goodput_still_has_a_cost_but_none_for_good_tokens():
    cost = cost_of(report_of(records_from([(2.0, [32])]), SLO), price_per_hour=2.0)
    assert (cost.per_million_output_tokens > 0, cost.per_million_good_output_tokens) == (True, None)


def test_one_reply_in_hundreds_that_came_at_once_blames_no_proxy():
    records = records_of([1.0] * 350, ttft_s=[1.0] + [0.5] * 349, output_tokens=32)
    (warning,) = report_of(records, "tpot:p99<=50ms")["warnings"]
    assert (warning["code"], "proxy" in warning["message"]) == ("tpot_unmeasured", False)
