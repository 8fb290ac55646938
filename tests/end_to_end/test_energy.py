import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.emulators import EMULATOR
from tests.support.meters import build_nvml, exporter

UNMARKED = f"{sys.executable} {Path(__file__).parents[1] / 'support/unmarked_engine.py'} serve demo"
LOAD = "--rate 10 --arrivals constant --output-tokens 4 --warmup 0"


@pytest.mark.slow
def test_bench_reports_energy_carbon_and_cost_from_a_slow_counter(tailtuner, serve):
    with exporter(period_s=2) as meter:
        inputs = "--grid-intensity 400 --pue 1.5 --price-per-hour 3.6"
        report = tailtuner.json(f"bench --url {serve().url} {LOAD} --duration 12 --power-url {meter.url} {inputs}")
    energy = report["energy"]
    assert energy["mean_watts"] == pytest.approx(300, rel=max(0.03, energy["uncertainty"]))
    assert report["carbon"]["g_per_1000_requests"] == pytest.approx(energy["wh_per_1000_requests"] * 0.6)
    assert report["cost"]["per_1000_requests"] == pytest.approx(1 / report["throughput_rps"])


@pytest.mark.slow
def test_a_launched_server_is_metered_through_nvml_unasked(tailtuner, tmp_path):
    line = f"bench --launch 'CUDA_VISIBLE_DEVICES=0,1 {UNMARKED}' {LOAD} --duration 6"
    energy = tailtuner.json(line, prefix=["env", f"LD_LIBRARY_PATH={build_nvml(tmp_path).parent}"])["energy"]
    assert [energy[key] for key in ("source", "meter", "gpus", "method")] == ["measured", "nvml", 2, "counter"]
    assert energy["mean_watts"] == pytest.approx(600, rel=max(0.03, energy["uncertainty"]))


@pytest.mark.slow
def test_the_terminal_shows_idle_power_from_a_pause(tailtuner):
    printed = tailtuner.run(f"bench --launch '{EMULATOR}' --concurrency 4 --warmup 0 --duration 3 --idle 5s").stdout
    (line,) = (line for line in printed.splitlines() if line.startswith("Power"))
    assert float(line.split(" W idle")[0].split()[-1]) == pytest.approx(60, rel=0.1)
    assert line.endswith("J per request above idle (simulated)")


@pytest.mark.parametrize(
    ("flags", "said"),
    [("--idle 10s", "needs a meter"), ("--power-url nvml --idle 1", "4 to 600 s"), ("--pue 0.5", "PUE is 0.5")],
)
def test_an_input_that_cannot_work_is_refused(tailtuner, serve, flags, said):
    result = tailtuner.run(f"bench --url {serve().url} {LOAD} {flags}")
    assert (result.returncode, said in result.stderr) == (2, True)


@pytest.mark.slow
@pytest.mark.browser
def test_power_is_charted_live_and_afterwards_and_a_study_plots_energy(tailtuner, page, emulator_url):
    _, url = tailtuner.web()
    page.goto(tailtuner.login_link(url))
    bench = tailtuner.start(f"bench --url {emulator_url} {LOAD} --duration 12 --grid-intensity 400")
    assert "Run 1" in bench.stderr.readline()
    page.goto(f"{url}/runs/1/")
    expect(page.locator(".lane", has_text="GPU power (simulated)")).to_be_visible(timeout=30_000)
    expect(page.locator("#footprint")).to_contain_text("No PUE was entered", timeout=60_000)
    page.wait_for_function("() => document.getElementById('chart-power')?.data?.[0].y.some((watts) => watts > 50)")

    trials = "--strategy grid --knob concurrency=1,4 --duration 3 --warmup 0.2 --output-tokens 8"
    tailtuner.json(f"tune --url {emulator_url} --slo e2e:p99<=2s {trials}", statuses=[0, 98])
    page.goto(f"{url}/studies/1/")
    page.get_by_text("The trials against latency").click()
    expect(page.locator("#chart-energy-0")).to_contain_text("J per request (simulated)")
    expect(page.locator("#chart-energy-0")).to_contain_text("SLO: p99 e2e")
    expect(page.locator("#chart-power")).to_be_visible()
