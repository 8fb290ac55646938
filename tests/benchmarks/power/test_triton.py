import pytest

from benchmarks.power.meters import CardReading, triton_cards


def test_a_zero_is_a_value_that_triton_could_not_read():
    text = 'nv_energy_consumption{gpu_uuid="GPU-a"} 0\nnv_gpu_power_usage{gpu_uuid="GPU-a"} 0\nnv_gpu_power_limit 70'
    assert triton_cards(text) == [CardReading("GPU-a")]


@pytest.mark.shared_data
def test_a_real_scrape(shared):
    assert triton_cards((shared / "data/metrics/triton.txt").read_text()) == [
        CardReading("GPU-951eeeeb-d284-d263-688e-d98a5306389b", counter_j=4879631.328000044, watts=32.09)
    ]
