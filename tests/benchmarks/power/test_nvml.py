"""The real nvidia-ml-py, over a stand-in for the driver's library."""

import contextlib
import ctypes
import shutil
import subprocess
import uuid

import pynvml
import pytest

from benchmarks.engines.catalog import VLLM
from benchmarks.engines.command import parse_command
from benchmarks.launchers.address import steady_address
from benchmarks.launchers.base import Placement
from benchmarks.launchers.local import LocalLauncher
from benchmarks.power.meters import MeterFailed
from benchmarks.power.nvml import NvmlMeter
from benchmarks.power.sampler import PowerSampler, power_sampler
from benchmarks.power.spec import NVML, MeterSpec
from benchmarks.server_info import ServerInfo
from tests.benchmarks.launchers.stub_server import STUB_SERVER
from tests.support.hosts import never, processes_with
from tests.support.meters import build_nvml


class Card(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_uint)
        for name in ("watts", "bus", "model", "pid", "has_counter", "is_sliced", "is_forbidden", "is_lost")
    ]


@pytest.fixture(scope="module")
def built_driver(tmp_path_factory):
    return build_nvml(tmp_path_factory.mktemp("nvml"))


@pytest.fixture
def driver(built_driver, tmp_path, monkeypatch):
    library = ctypes.CDLL(shutil.copy(built_driver, tmp_path))  # A copy has its own state.
    monkeypatch.setattr(pynvml, "nvmlLib", library)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    return library


@pytest.fixture
def cards(driver):
    return (Card * 3).in_dll(driver, "cards")


def read(**spec):
    with contextlib.closing(NvmlMeter(MeterSpec(url=NVML, **spec))) as meter:
        return meter.read()


def watts(**spec):
    return [card.watts for card in read(**spec)]


def test_a_reading_names_each_card_and_leaves_nvml_shut_down(driver):
    assert [(card.name, card.gpu_index, card.watts) for card in read()] == [
        ("GPU-100-aa", "0", 100),
        ("GPU-200-aa", "1", 200),
        ("GPU-400-aa", "2", 400),
    ]
    assert ctypes.c_int.in_dll(driver, "users").value == 0


def test_a_card_without_a_counter_still_gives_its_power(cards):
    cards[0].has_counter = 0
    assert [(card.counter_j is None, card.watts) for card in read()][:2] == [(True, 100), (False, 200)]


def test_a_lost_card_is_blank_and_a_forbidden_one_is_absent(cards):
    cards[0].is_forbidden = cards[1].is_lost = 1
    assert watts() == [None, 400]


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        ("0", [200]),
        ("2, 0", [100, 200]),
        ("1,-1,0", [400]),
        ("GPU-100-aa,GPU-4", [100, 400]),
        ("MIG-5", [400]),
        ("MIG-GPU-200-aa/1/0,MIG-GPU-200-aa/2/0", [200]),
    ],
)
def test_visible_devices_are_read_as_cuda_reads_them(driver, visible, expected):
    assert watts(cuda_visible_devices=visible) == expected


@pytest.mark.parametrize("visible", ["", "-1", "3", "GPU-", "MIG-6", "all"])
def test_visible_devices_that_name_no_card_never_fall_back_to_all(driver, visible):
    with pytest.raises(MeterFailed, match="names no GPU"):
        read(cuda_visible_devices=visible)


def test_an_index_among_unlike_cards_needs_a_known_order(cards):
    cards[2].model = 2
    with pytest.raises(MeterFailed, match="number differently"):
        read(cuda_visible_devices="0")
    assert watts(cuda_visible_devices="0", cuda_device_order="PCI_BUS_ID") == [200]


def test_a_sliced_card_is_marked_though_it_hides_its_processes(cards):
    cards[2].is_sliced = 1
    assert [card.is_sliced for card in read(cuda_visible_devices="MIG-5", is_automatic=True)] == [True]


def test_a_card_on_which_nothing_computes_counts_only_if_it_is_listed(cards):
    cards[1].pid = 0
    assert (watts(), watts(gpus=("1",))) == ([100, 400], [100, 200, 400])


@pytest.mark.parametrize("how", ["start", "serve"])
def test_a_launched_server_is_metered_on_its_cards_and_not_on_another_jobs(cards, tmp_path, how):
    mark, placement = uuid.uuid4().hex, Placement(steady_address(), tmp_path)
    command = parse_command(f"{STUB_SERVER} --served-model-name {mark}")[0]
    launcher = LocalLauncher(engine=VLLM, command=command, start_timeout_s=60, placement=placement)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as another_jobs_server:
        try:
            endpoint = getattr(launcher, how)({}, never)
            (server,) = (each for each in processes_with(mark) if not each.children())
            cards[0].pid, cards[1].pid = another_jobs_server.pid, server.pid
            log = power_sampler(MeterSpec(url=NVML, is_automatic=True), endpoint, ServerInfo(model=mark)).read_once()
        finally:
            launcher.stop()
            launcher.retire()
    assert [card.name for card in log.cards] == ["GPU-200-aa"]


def test_other_peoples_cards_are_not_metered_unasked(driver):
    with pytest.raises(MeterFailed, match="does not show the server's process"):
        read(is_automatic=True)


def test_a_missing_driver_is_a_failure_only_for_one_who_asked(driver):
    ctypes.c_int.in_dll(driver, "init_status").value = pynvml.NVML_ERROR_DRIVER_NOT_LOADED
    asked, unasked = (
        PowerSampler(NvmlMeter(spec), spec, window_start_s=0).read_once()
        for spec in (MeterSpec(url=NVML), MeterSpec(url=NVML, is_automatic=True))
    )
    assert "(Driver Not Loaded). Check that nvidia-smi works" in asked.failure
    assert unasked is None
