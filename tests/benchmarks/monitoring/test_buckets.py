import json
import shlex

import httpx
import pytest

from benchmarks.endpoint import Endpoint
from benchmarks.engines.catalog import VLLM
from benchmarks.monitoring.buckets import exact_flag, shared_bounds
from benchmarks.monitoring.compliance import late_share
from benchmarks.monitoring.counters import Cursor, advance
from benchmarks.monitoring.scraping import scrape
from benchmarks.slo import parse_slo
from tests.support.emulators import running_emulator
from tests.support.metered_server import Counting, MeteredServer, reading_of

USUAL = VLLM.metrics.usual_bounds
FINER = {"e2e": sorted([*USUAL["e2e"], 1.2])}
(OBJECTIVE,) = parse_slo(["e2e:p99<=1.2s"])


def families_for(slo, bounds=USUAL):
    name, families = shlex.split(exact_flag("vllm", parse_slo([slo]), bounds))
    assert name == "--custom-histogram-buckets"
    return json.loads(families)


def served(server):
    """Ten on time and five late, all in the usual bucket from 1 s to 1.5 s."""
    server.serve(10, decode_s=1.04)
    server.serve(5, decode_s=1.34)
    return server


def test_the_flag_adds_each_limit_to_its_family_and_loses_no_bound():
    families = families_for("e2e:p99<=1.2s, e2e:p50<=1200ms, e2e:p99.9<=9000s, tpot:p99<=30ms, itl:p99<=45ms")
    assert families == {
        "request_latency": [*FINER["e2e"], 9000],
        "inter_token_latency": sorted([*USUAL["itl"], 0.03, 0.045]),
    }


def test_the_flag_repeats_a_family_that_the_server_has_changed():
    families = families_for(
        "e2e:p99<=1.2s",
        USUAL | {"ttft": (0.2, 0.4), "e2e": (1, 7), "queue": (1, 7)} | {"prefill": (1, 7), "decode": (1, 7)},
    )
    assert families == {"request_latency": [1, 1.2, 7], "time_to_first_token": [0.2, 0.4]}


@pytest.mark.parametrize(
    ("engine", "slo"),
    [("sglang", "e2e:p99<=1.2s"), ("vllm", "e2e:p99<=1500ms"), ("vllm", "max_itl:p99<=7s, e2e:p99<=7s@1..9")],
)
def test_there_is_no_flag_where_it_would_not_help(engine, slo):
    assert exact_flag(engine, parse_slo([slo]), USUAL) == ""


@pytest.mark.slow
def test_the_emulator_takes_the_flag_and_its_limits_are_then_exact():
    slo = parse_slo(["e2e:p99<=1.2s, ttft:p99<=450ms, tpot:p99<=30ms"])
    with running_emulator(*shlex.split(exact_flag("vllm", slo, USUAL))) as url:
        httpx.post(f"{url}/v1/completions", json={"model": "demo", "prompt": "hi", "max_tokens": 2}, trust_env=False)
        bounds = shared_bounds(scrape(Endpoint(url=url), VLLM.metrics, "").series.values())
    assert (exact_flag("vllm", slo, bounds), list(bounds["queue"])) == ("", FINER["e2e"])


@pytest.mark.parametrize("says_when", [True, False])
def test_buckets_that_change_at_a_restart_leave_only_the_earlier_requests_in_doubt(says_when):
    counting = Counting(old := MeteredServer(0.0 if says_when else None))
    before = counting.read(served(old))
    after = counting.read(served(MeteredServer(counting.now_s + 5 if says_when else None, FINER)), after_s=90)
    assert (late_share(before, OBJECTIVE), late_share(after, OBJECTIVE)) == ((0, 1), (5 / 15, 5 / 15))
    both = before + after
    assert (both["e2e"].lateness(1.2), both["e2e"].percentile(50)) == ((30, 5, 20), (1.0, 1.5))
    assert (both - before)["e2e"].counts == after["e2e"].counts


def test_replicas_whose_buckets_differ_each_count_by_their_own_and_share_only_common_bounds():
    def reading(*servers):
        """As a Prometheus gives them."""
        pages = (each.page().replace("model_name=", f'instance="{n}",model_name=') for n, each in enumerate(servers))
        return reading_of("".join(pages))

    for replicas in ([MeteredServer(), MeteredServer(0.0, FINER)], [MeteredServer(0.0, FINER), MeteredServer()]):
        _, cursor = advance(Cursor(), reading(*replicas), now_s=1000, interval_s=15)
        tally, _ = advance(cursor, now := reading(*map(served, replicas)), now_s=1015, interval_s=15)
        assert (tally["e2e"].lateness(1.2), shared_bounds(now.series.values())["e2e"]) == ((30, 5, 20), USUAL["e2e"])
