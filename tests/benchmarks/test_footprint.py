import math

import pytest

from benchmarks.errors import BadInput
from benchmarks.reports.footprint import carbon_of, cost_of, footprint_facts, format_figure
from benchmarks.workloads.spec import Load
from console.targets.requests import Footprint
from tests.support.measuring import records_of, report_of
from tuner.goals import GOALS

# As reports were stored before they named their meter.
ENERGY = {
    "joules_per_request": 36.0,
    "joules_per_output_token": 0.36,
    "joules_per_good_request": 72.0,
    "mean_watts": 360.0,
    "uncertainty": 0.02,
    "source": "measured",
}
REPORT = {
    "source": "measured",
    "requests": {"ok": 300},
    "prompt_tokens": 300 * 400,
    "throughput_rps": 10.0,
    "goodput_rps": 5.0,
    "goodput_interval_rps": [4.0, 8.0],
    "output_tokens_per_s": 1000.0,
    "energy": ENERGY,
}


def test_cost_is_the_price_over_the_work_of_an_hour():
    cost = cost_of(REPORT, price_per_hour=3.6)
    figures = (cost.per_million_output_tokens, cost.per_million_total_tokens, cost.per_1000_requests)
    assert figures == pytest.approx((1, 0.2, 0.1))


def test_a_study_tunes_the_cost_of_good_requests_only():
    value, interval = GOALS["cost"].figure(REPORT | {"good_output_tokens_per_s": 250.0}, 3.6)
    assert (value, *interval) == pytest.approx((4, 2.5, 5))


def test_long_replies_that_were_late_do_not_make_good_tokens_cheap():
    records = records_of([0.5, 1.5], due_s=[1.0, 1.0], output_tokens=[10, 990])
    report = report_of(records, "e2e:p99<=1s", load=Load(rate_rps=1, warmup_s=1, duration_s=2))
    cost = cost_of(report, price_per_hour=3.6)
    assert (cost.per_million_output_tokens, cost.per_million_good_output_tokens) == pytest.approx((2, 200))


def test_a_stored_report_without_a_count_of_good_tokens_uses_the_mean_length():
    assert cost_of(REPORT, price_per_hour=3.6).per_million_good_output_tokens == pytest.approx(2)


@pytest.mark.parametrize(
    ("changes", "price"), [({}, None), ({"throughput_rps": 0}, 1), ({"scenario": {"fleet": 4}}, 1)]
)
def test_there_is_no_cost_without_a_price_or_work_or_for_a_simulated_fleet(changes, price):
    assert cost_of(REPORT | changes, price_per_hour=price) is None


def test_carbon_is_energy_times_pue_times_intensity():
    carbon = carbon_of(REPORT, grid_g_per_kwh=400, pue=1.5)
    figures = (carbon.g_per_request, carbon.g_per_1000_requests, carbon.g_per_million_output_tokens)
    assert figures == pytest.approx((0.006, 6, 60))
    assert "PUE" not in carbon.leaves_out


def test_carbon_without_a_pue_adds_nothing_and_says_so():
    carbon = carbon_of(REPORT, grid_g_per_kwh=400, pue=None)
    assert (carbon.g_per_1000_requests, "No PUE was entered" in carbon.leaves_out) == (pytest.approx(4), True)


def test_there_is_no_carbon_without_energy_or_an_intensity():
    assert carbon_of(REPORT | {"energy": None}, grid_g_per_kwh=400, pue=1.2) is None
    assert carbon_of(REPORT, grid_g_per_kwh=None, pue=1.2) is None


@pytest.mark.parametrize(
    ("field", "value"),
    [("price_per_hour", -1), ("price_per_hour", math.inf), ("grid_g_per_kwh", math.nan), ("pue", 0.9), ("pue", 120)],
)
def test_an_impossible_input_names_its_field(field, value):
    with pytest.raises(BadInput) as raised:
        Footprint.of({"price_per_hour": 0, "grid_g_per_kwh": 0, "pue": 1, field: value})
    assert raised.value.field == field


def test_an_older_report_is_still_put_in_words():
    energy, power = footprint_facts(ENERGY, None, None)
    assert energy.text.endswith("72.0 J per good request, 0.360 J per output token, 10.0 Wh per 1,000 requests")
    assert power.text == "360 W ±2% under load; idle power not measured"


def test_every_figure_from_simulated_work_says_so():
    report = REPORT | {"source": "simulated", "energy": ENERGY | {"source": "simulated"}}
    carbon, cost = carbon_of(report, grid_g_per_kwh=400, pue=None), cost_of(report, price_per_hour=1)
    assert ["(simulated)" in fact.text for fact in footprint_facts(report["energy"], carbon, cost)] == [True] * 4


def test_a_small_figure_never_reads_as_zero():
    assert [format_figure(value) for value in (0.0000123456, 12345.6, 0)] == ["0.0000123", "12,346", "0"]
