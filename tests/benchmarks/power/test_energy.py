"""The sampler and the report on a made-up clock, against meters whose draw is known."""

import math

import msgspec
import numpy as np
import pytest

from benchmarks.power.draw import latest_watts, watts_between
from benchmarks.power.log import CardLog, IdleLog, PowerLog, Span
from benchmarks.power.meters import CardReading, MeterFailed
from benchmarks.power.sampler import PowerSampler
from benchmarks.power.spec import MeterSpec
from benchmarks.workloads.spec import Load
from tests.support.measuring import codes, records_of, report_of


class MadeUpMeter:
    kind = "dcgm-exporter"

    def __init__(self, cards_at):
        self.cards_at, self.now_s = cards_at, 0.0

    def read(self):
        return self.cards_at(self.now_s)


def log_of(cards_at, *, until_s, warmup_s=0, **spec):
    meter = MadeUpMeter(cards_at)
    sampler = PowerSampler(meter, MeterSpec(url="", **spec), window_start_s=warmup_s)
    while meter.now_s < until_s:
        sampler.take(lambda: meter.now_s)
        meter.now_s += sampler.interval_s(meter.now_s) + 0.003
    return msgspec.json.decode(msgspec.json.encode(sampler.log()), type=PowerLog)


def energy_of(cards_at, *, duration_s=20, warmup_s=0, e2e_s=(0.05,), slo=(), idle=None, **spec):
    """At 10 req/s, with 11 output tokens each."""
    log = log_of(cards_at, until_s=warmup_s + duration_s + 1, warmup_s=warmup_s, **spec)
    log = msgspec.structs.replace(log, idle=idle)
    records = records_of(np.resize(e2e_s, (warmup_s + duration_s) * 10))
    report = report_of(records, *slo, load=Load(rate_rps=10, warmup_s=warmup_s, duration_s=duration_s), power=log)
    return report["energy"], {code for code in codes(report) if code.startswith("energy")}


def card(time_s, watts=300, index=0, **changes):
    return CardReading(f"GPU-a{index}", str(index), counter_j=1e6 + watts * time_s)._replace(**changes)


def last_update_s(time_s, period_s, phase=0.5):
    return (math.floor(time_s / period_s - phase) + phase) * period_s


def test_no_meter_gives_no_figure():
    assert report_of(records_of([0.5] * 9))["energy"] is None


def test_the_figures_are_the_draw_over_the_rates():
    energy, warned = energy_of(lambda t: [card(t, watts=300)], e2e_s=(0.01, 0.09, np.nan, 0.01), slo=["e2e:p99<=50ms"])
    assert energy.pop("uncertainty") < 0.02
    assert (energy.pop("source"), warned) == ("measured", set())
    assert [energy.pop(key) for key in ("meter", "gpus", "method")] == ["dcgm-exporter", 1, "counter"]
    assert (energy.pop("idle_watts"), energy.pop("joules_per_request_above_idle")) == (None, None)
    assert energy == pytest.approx(
        {
            "mean_watts": 300,
            "wh_per_1000_requests": 40 / 3.6,
            "joules_per_request": 40,
            "joules_per_output_token": 40 / 11,
            "joules_per_good_request": 60,
        },
        rel=0.001,
    )


def test_when_every_request_fails_there_are_watts_and_nothing_per_request():
    energy, _ = energy_of(lambda t: [card(t)], e2e_s=(np.nan,))
    assert (round(energy["mean_watts"]), energy["joules_per_request"]) == (300, None)


@pytest.mark.parametrize(("period_s", "duration_s"), [(0.1, 5), (0.3, 5), (1, 6), (3, 10), (5, 15), (30, 90)])
def test_a_slow_counter_is_within_3_percent_and_leaves_out_the_warm_up(period_s, duration_s):
    def cards_at(time_s, phase):
        updated_s = last_update_s(time_s, period_s, phase)
        return [card(0, counter_j=1e6 + 50 * updated_s + 250 * min(max(updated_s - 5, 0), duration_s))]

    for phase in np.arange(0, 1, 0.04).tolist():
        energy, _ = energy_of(lambda t, phase=phase: cards_at(t, phase), warmup_s=5, duration_s=duration_s)
        assert abs(energy["mean_watts"] / 300 - 1) <= min(0.03, energy["uncertainty"])


@pytest.mark.parametrize("phase", [0.1, 0.9])
def test_a_window_with_under_two_updates_gives_no_figure(phase):
    def cards_at(time_s):
        return [card(last_update_s(time_s, 30, phase))._replace(watts=50 if time_s < 30 * phase else 300)]

    assert energy_of(cards_at, duration_s=10) == (None, {"energy_window_short"})


def test_a_window_with_two_updates_gives_a_figure_and_a_warning():
    energy, warned = energy_of(lambda t: [card(last_update_s(t, 10))])
    assert (energy["mean_watts"], warned) == (pytest.approx(300, rel=0.03), {"energy_window_short"})


def test_the_counter_is_preferred_to_the_power():
    energy, _ = energy_of(lambda t: [card(t)._replace(watts=100 + t)])
    assert energy["mean_watts"] == pytest.approx(300, rel=0.001)


@pytest.mark.parametrize("counter_j", [None, 0.0])
def test_power_is_integrated_where_no_counter_moves(counter_j):
    energy, warned = energy_of(lambda t: [CardReading("GPU-a", counter_j=counter_j, watts=200 + 10 * t)])
    assert (energy["mean_watts"], warned) == (pytest.approx(300, rel=0.01), set())


def test_a_power_reading_from_before_the_load_is_left_out():
    energy, _ = energy_of(lambda t: [CardReading("GPU-a", watts=50 if t < 4 else 300 + t // 4 / 100)])
    assert energy["mean_watts"] == pytest.approx(300, rel=0.001)


def test_a_power_reading_that_never_changes_is_not_trusted():
    energy, warned = energy_of(lambda t: [CardReading("GPU-a", watts=250)])
    assert (energy["mean_watts"], energy["uncertainty"], warned) == (250, 1, {"energy_window_short"})


@pytest.mark.parametrize(
    ("counter_j", "warnings"),
    [
        (lambda t: 1e6 + 300 * t if t < 9 else 300 * (t - 9), {"energy_gaps"}),
        (lambda t: 0 if 9 < t < 10 else 1e6 + 300 * t, {"energy_gaps"}),
        (lambda t: None if 5 < t < 12 else 1e6 + 300 * t, set()),
    ],
    ids=["reset", "glitch", "blanks"],
)
def test_a_broken_stretch_does_not_move_the_figure(counter_j, warnings):
    energy, warned = energy_of(lambda t: [card(t, counter_j=counter_j(t))])
    assert (energy["mean_watts"], warned) == (pytest.approx(300, rel=0.03), warnings)


def test_a_meter_that_dies_midway_gives_no_figure():
    def cards_at(time_s):
        if time_s > 12:
            raise MeterFailed("Gone.")
        return [card(time_s)]

    assert energy_of(cards_at) == (None, {"energy_meter_failed"})


@pytest.mark.parametrize(
    ("spec", "watts", "warnings"),
    [
        ({}, 700, set()),
        ({"gpu_count": 1}, 700, {"energy_gpus"}),
        ({"gpu_count": 4}, None, {"energy_gpus"}),
        ({"gpus": ("0", "gpu-A2", "2")}, 500, set()),
        ({"gpus": ("0", "7")}, None, {"energy_gpus"}),
    ],
)
def test_only_the_targets_gpus_count(spec, watts, warnings):
    energy, warned = energy_of(lambda t: [card(t, 100 * 2**index, index) for index in range(3)], **spec)
    assert (energy and round(energy["mean_watts"]), warned) == (watts, warnings)


def test_an_index_that_two_hosts_share_is_refused():
    assert energy_of(lambda t: [card(t), card(t, name="GPU-b")], gpus=("0",)) == (None, {"energy_gpus"})


def test_a_blank_card_is_never_left_out_silently():
    def cards_at(time_s):
        return [card(time_s), CardReading("GPU-b", "1")]

    assert energy_of(cards_at, gpus=("0", "1")) == (None, {"energy_meter_failed"})
    assert energy_of(cards_at)[1] == {"energy_gpus"}


def test_a_long_run_keeps_a_short_log_with_all_its_energy():
    (logged,) = log_of(lambda t: [card(t)], until_s=6 * 3600).cards
    assert len(logged.spans) <= 750
    assert sum(span.joules for span in logged.spans) == pytest.approx(300 * 6 * 3600, rel=0.001)


def pause(counter_j, *, length_s=10, period_s=0.1, **facts):
    log = log_of(lambda t: [card(0, counter_j=2e6 + counter_j(last_update_s(t, period_s)))], until_s=length_s)
    return IdleLog(length_s=length_s, cards=log.cards, **facts)


@pytest.mark.parametrize(("period_s", "length_s"), [(0.1, 10), (2, 10), (5, 25)])
def test_idle_power_leaves_out_the_seconds_in_which_a_card_winds_down(period_s, length_s):
    idle = pause(lambda t: 60 * t + 100 * min(t, 3), period_s=period_s, length_s=length_s)
    energy, warned = energy_of(lambda t: [card(t)], idle=idle)
    assert (energy["idle_watts"], energy["joules_per_request_above_idle"]) == pytest.approx((60, 24), rel=0.03)
    assert (energy["joules_per_request"], warned) == (pytest.approx(30, rel=0.01), set())


@pytest.mark.parametrize(
    "idle",
    [
        pause(lambda t: 60 * t + 100 * min(t, 6)),
        pause(lambda t: 60 * t, period_s=7),
        pause(lambda t: 60 * t, server_was_busy=True),
        pause(lambda t: 400 * t),
        IdleLog(length_s=10),
    ],
    ids=["still falling", "slow meter", "other traffic", "other tenant", "meter gone"],
)
def test_idle_power_is_never_guessed(idle):
    energy, warned = energy_of(lambda t: [card(t)], idle=idle)
    assert (energy["idle_watts"], energy["joules_per_request_above_idle"], warned) == (None, None, {"energy_idle"})
    assert energy["mean_watts"] == pytest.approx(300, rel=0.01)


def test_a_chart_shows_the_targets_cards_and_a_gap_where_one_is_unknown():
    def cards_at(time_s):
        return [card(time_s, 100), card(time_s, 200, 1), *[card(time_s, 400, 2)] * (time_s < 10)]

    log = log_of(cards_at, until_s=20, gpus=("0", "2"))
    assert (watts_between(log, 4, 5), watts_between(log, 14, 15)) == (pytest.approx(500, rel=0.03), None)
    assert latest_watts(log, 20) is None


def test_a_chart_leaves_out_a_reading_that_was_held_up():
    spans = [Span(0.9, 1.9, 30, 0.9, 0.05), *(Span(at / 10, at / 10 + 0.1, 30, 0.05, 0.05) for at in range(19, 30))]
    log = PowerLog(cards=[CardLog(name="GPU-a", read_s=(0, 3), spans=spans)])
    assert (watts_between(log, 1, 2), watts_between(log, 2, 3)) == (None, 300)


def test_a_live_chart_holds_a_slow_meters_value_until_its_counter_has_stopped():
    def live_watts(now_s):
        return latest_watts(log_of(lambda t: [card(last_update_s(min(t, 20), 5))], until_s=now_s), now_s)

    assert [live_watts(now_s) for now_s in (4, 12, 30)] == [None, pytest.approx(300, rel=0.03), None]
