from types import SimpleNamespace

import pytest

from benchmarks.errors import BadInput, CannotMeasure
from benchmarks.launchers.settings import Kubernetes, LauncherSettings
from benchmarks.power.log import target_cards
from benchmarks.power.meters import CardReading, dcgm_cards
from benchmarks.power.sampler import PowerSampler
from benchmarks.power.spec import MeterSpec, check_power_url
from console.jobs.target_spec import TargetSpec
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


def metered(*labels, **spec):
    """The indexes of the cards that count, and the doubts. Each of `labels` is one series of that card."""
    text = "\n".join(f'{POWER}{{gpu="{index}",UUID="GPU-{index}",{more}}} 100' for index, more in labels)
    meter = SimpleNamespace(kind="dcgm-exporter", read=lambda: dcgm_cards(text), close=lambda: None)
    cards, doubts = target_cards(PowerSampler(meter, MeterSpec(url="", **spec), window_start_s=0).read_once())
    return [card.gpu_index for card in cards], doubts


OURS, THEIRS = 'namespace="llm",pod="vllm-5d8f7c9b4-x2k9p"', 'namespace="train",pod="vllm-5d8f7c9b4-q7w2z"'


@pytest.mark.parametrize(
    "ours",
    [
        OURS,
        'pod_namespace="llm",pod_name="vllm-5d8f7c9b4-x2k9p"',
        'namespace="gpu-operator",pod="dcgm-1",exported_namespace="llm",exported_pod="vllm-5d8f7c9b4-x2k9p"',
    ],
)
def test_only_the_cards_of_the_deployments_own_pods_count(ours):
    sibling, idle = 'namespace="llm",pod="vllm-large-5d8f7c9b4-x2k9p"', 'namespace="",pod=""'
    assert metered((0, THEIRS), (1, ours), (2, sibling), (3, idle), deployment="llm/vllm") == (["1"], [])


def test_a_pod_is_known_by_a_name_that_kubernetes_has_cut():
    name = "n" * 55
    assert metered((0, THEIRS), (1, f'namespace="llm",pod="{name}-5dx2k9p"'), deployment=f"llm/{name}") == (["1"], [])


def test_a_card_that_other_pods_share_counts_with_a_doubt():
    cards, (doubt,) = metered((0, THEIRS), (0, OURS), deployment="llm/vllm")
    assert (cards, "Other pods also use GPU 0" in doubt) == (["0"], True)


@pytest.mark.parametrize(
    ("labels", "spec", "said"),
    [
        ([(0, THEIRS), (1, "")], {"deployment": "llm/vllm"}, "No GPU on the power meter is held"),
        ([(0, THEIRS), (1, OURS)], {"deployment": "llm/vllm", "gpus": ("0",)}, "other pods than the Deployment's"),
        ([(0, THEIRS), (1, OURS)], {}, "Pods of 2 namespaces"),
    ],
)
def test_other_tenants_energy_is_never_given_as_the_servers(labels, spec, said):
    with pytest.raises(CannotMeasure, match=said):
        metered(*labels, **spec)


def test_cards_count_as_before_where_labels_say_nothing_against_them():
    assert metered((0, ""), (1, ""), deployment="llm/vllm") == (["0", "1"], [])
    assert metered((0, 'namespace="gpu-operator",pod="nvidia-dcgm-exporter-x"'), deployment="llm/vllm") == (["0"], [])
    assert metered((0, OURS), (1, OURS)) == (["0", "1"], [])
    assert metered((0, THEIRS), (1, OURS), gpus=("1",)) == (["1"], [])


def test_a_deployments_meter_knows_whose_cards_to_count():
    launcher = LauncherSettings(kubernetes=Kubernetes(namespace="llm", deployment="vllm", url="http://vllm"))
    assert TargetSpec(power_url="http://node:9400", launcher=launcher).meter.deployment == "llm/vllm"
