import pytest

from benchmarks.errors import BadInput
from benchmarks.power.meters import CardReading, dcgm_cards
from benchmarks.power.spec import check_power_url, shown_power_url
from emulator.metrics import PowerModel

COUNTER, POWER = "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION", "DCGM_FI_DEV_POWER_USAGE"


def test_a_card_counts_once_however_many_slices_it_has():
    text = "\n".join(
        f'{name}{{gpu="0",UUID="GPU-a",GPU_I_ID="{number}",pod="a}} \\"b"}} {value} 1700000000000'
        for name, value in ((COUNTER, "5e3"), (POWER, 250))
        for number in range(3)
    )
    assert dcgm_cards(text) == [CardReading("GPU-a", "0", counter_j=5, watts=250, is_sliced=True)]


@pytest.mark.parametrize("blank", ["9223372036854775794", "140737488355328.000000", "NaN", "+Inf", "-1", "N/A"])
def test_a_blank_is_no_value(blank):
    text = f'{COUNTER}{{UUID="GPU-a"}} {blank}\r\n{POWER}{{UUID="GPU-a"}} {blank}\r\n'
    assert dcgm_cards(text) == [CardReading("GPU-a")]


def test_cards_without_a_uuid_are_told_apart_by_host():
    text = f'{POWER}{{gpu="0",Hostname="a"}} 1\n{POWER}{{gpu="0",hostname="b"}} 2\n{POWER}_LIMIT 9\n{POWER} 0'
    assert [(card.name, card.watts) for card in dcgm_cards(text)] == [("a 0", 1), ("b 0", 2)]


@pytest.mark.shared_data
def test_a_real_scrape(shared):
    cards = dcgm_cards((shared / "data/metrics/dcgm_exporter_t4.txt").read_text())
    assert cards == [CardReading("GPU-20c56d28-0da5-6d26-a36a-e7af1ce2586e", "0", counter_j=128996.013, watts=8.969)]


def test_the_emulator_draws_more_while_it_steps():
    model = PowerModel(iter([0, 10, 12, 13]).__next__)
    model.set_stepping(True)
    model.set_stepping(False)
    (card,) = dcgm_cards(model.text().decode())
    assert (card.counter_j, card.watts, card.is_simulated) == (13 * 60 + 2 * 240, 60, True)


@pytest.mark.parametrize(
    ("text", "url"),
    [
        (" gpu:9400 ", "http://gpu:9400/metrics"),
        ("https://gpu/", "https://gpu/metrics"),
        ("http://[::1]:9400/dcgm?node=1#top", "http://[::1]:9400/dcgm?node=1"),
    ],
)
def test_a_power_url_is_completed(text, url):
    assert check_power_url(text) == url


@pytest.mark.parametrize("text", ["", "ftp://gpu", "gpu:port", "http://a b", "http://[", "http://me:secret@gpu"])
def test_a_bad_power_url_names_its_field(text):
    with pytest.raises(BadInput) as raised:
        check_power_url(text)
    assert (raised.value.field, "secret" in str(raised.value)) == ("power_url", False)


def test_a_power_url_is_shown_without_what_can_hold_a_secret():
    assert shown_power_url("http://me:hush@gpu:9400/metrics?key=a@b") == "http://…@gpu:9400/metrics?…"
