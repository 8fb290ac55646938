import pytest

from benchmarks.endpoint import Endpoint
from benchmarks.power.log import PowerLog
from benchmarks.power.spec import MeterSpec
from benchmarks.records import Records
from benchmarks.reports.conditions import Conditions
from benchmarks.reports.summary import summarise
from benchmarks.server_info import EMULATOR_OWNER
from benchmarks.servers import metrics
from benchmarks.servers.discovery import discover
from benchmarks.servers.measurement import measure, with_idle_power
from benchmarks.workloads.spec import Load
from tests.support.measuring import SHORT, codes, measured
from tests.support.meters import DCGM, TRITON, exporter
from tests.support.scripted_server import HANG_UP, whole_reply


def metered(endpoint, power_url, **load):
    load, parts = Load(**load), []
    conditions, failure = measure(
        endpoint=endpoint,
        server=discover(endpoint),
        workload=SHORT,
        load=load,
        on_progress=lambda progress: parts.append(progress.records),
        should_stop=lambda: False,
        meter=MeterSpec(url=power_url),
    )
    assert failure is None
    return summarise(Records.join(parts), load=load, slo=(), conditions=conditions)


@pytest.mark.slow
@pytest.mark.parametrize(("page", "kind"), [(DCGM, "dcgm-exporter"), (TRITON, "triton")], ids=["dcgm", "triton"])
def test_a_run_reads_the_meter_and_sends_it_no_secret(serve, page, kind):
    endpoint = Endpoint(url=serve().url, api_key="key-secret", headers={"X-Team": "team-secret"})
    with exporter(page) as meter:
        report = metered(endpoint, meter.url, rate_rps=20, duration_s=3)
    energy = report["energy"]
    assert energy["mean_watts"] == pytest.approx(300, rel=max(0.03, energy["uncertainty"]))
    assert energy["joules_per_request"] == pytest.approx(energy["mean_watts"] / report["throughput_rps"])
    assert (energy["source"], energy["meter"], "secret" in "".join(meter.headers_seen)) == ("measured", kind, False)


@pytest.mark.parametrize(
    "steps",
    [[HANG_UP], [60], [whole_reply(401, {})], [whole_reply(200, {})]],
    ids=["hangs up", "hangs", "refuses", "is no meter"],
)
def test_a_meter_that_fails_costs_only_the_energy(serve, steps):
    meter = serve(routes={"/metrics": lambda: steps})
    report = metered(Endpoint(url=serve().url), f"{meter.url}/metrics?token=secret", concurrency=2, requests=20)
    assert (report["energy"], report["requests"]["ok"], "energy_meter_failed" in codes(report)) == (None, 20, True)
    assert "secret" not in str(report["warnings"])


def test_an_emulator_behind_a_proxy_has_no_energy_and_no_failed_meter(serve):
    models = whole_reply(200, {"data": [{"id": "m", "owned_by": EMULATOR_OWNER}]})
    proxy = serve(routes={"/v1/models": lambda: [models], "/metrics": lambda: [whole_reply(200, {})]})
    report, _ = measured(proxy.url, concurrency=2, requests=20)
    assert (report["source"], report["energy"], "energy_meter_failed" in codes(report)) == ("simulated", None, False)


@pytest.mark.slow
def test_a_busy_emulator_is_metered_unasked_and_labelled(emulator_url):
    energy = measured(emulator_url, concurrency=32, warmup_s=0.5, duration_s=2)[0]["energy"]
    assert energy["source"] == "simulated"
    assert 60 < energy["mean_watts"] <= 300 * (1 + energy["uncertainty"])


@pytest.mark.parametrize(
    ("running", "is_stopped", "was_busy"),
    [(0, False, False), (3, False, True), (0, True, None)],
    ids=["idle", "busy", "stopped"],
)
def test_a_pause_notices_other_traffic_and_a_stop(serve, monkeypatch, running, is_stopped, was_busy):
    monkeypatch.setattr(metrics, "_FIRST_INTERVAL_S", 0.05)
    page = b"vllm:num_requests_running %d\n" % running
    reply = b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%s" % (len(page), page)
    endpoint = Endpoint(url=serve(routes={"/metrics": lambda: [reply]}).url)
    with exporter() as meter:
        idle = with_idle_power(
            Conditions(power=PowerLog()),
            endpoint=endpoint,
            server=discover(endpoint),
            meter=MeterSpec(url=meter.url),
            idle_s=0.7,
            should_stop=lambda: is_stopped,
        ).power.idle
    assert (idle and idle.server_was_busy) == was_busy
