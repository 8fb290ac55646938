"""The cards of this machine that a server runs on, as a meter, through NVIDIA's management library."""

import contextlib
import socket
from collections.abc import Callable, Set
from typing import Any, NamedTuple

import psutil
import pynvml

from benchmarks.power.meters import MOST_CARD_WATTS, CardReading, MeterFailed
from benchmarks.power.spec import NVML, MeterSpec

_REMEDY = "List the target's GPUs as nvidia-smi -L shows them (--power-gpus)."
_NOT_ON_OFFER = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_NO_PERMISSION, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)


class _Card(NamedTuple):
    uuid: str
    nvml_index: int
    model: str
    pci_address: tuple[int, ...] = ()
    is_sliced: bool = False
    pids: frozenset[int] | None = None  # Of the processes that compute on it. None: NVML does not say.


class NvmlMeter:
    """Starts NVML at the first reading, which is off the load's thread: waking a driver can take seconds."""

    def __init__(self, spec: MeterSpec, *, parent_pid: int | None = None) -> None:
        self.kind = ""
        self._spec, self._parent_pid = spec, parent_pid
        self._handles: dict[_Card, Any] = {}
        self._refusal = ""

    def read(self) -> list[CardReading]:
        if not self._handles and not self._refusal:
            try:
                self._handles = self._open()
            except MeterFailed as error:  # It would fail the same way ten times a second.
                self._refusal = str(error)
        if self._refusal:
            raise MeterFailed(self._refusal)
        return [_reading(card, handle) for card, handle in self._handles.items()]

    def close(self) -> None:
        if self.kind:
            with contextlib.suppress(pynvml.NVMLError):
                pynvml.nvmlShutdown()  # NVML counts its users, so another run's meter goes on.

    def _open(self) -> dict[_Card, Any]:
        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError as error:
            raise MeterFailed(
                f"NVML cannot be used on {socket.gethostname()} ({error}). Check that nvidia-smi works there, "
                "or give a dcgm-exporter's URL instead."
            ) from None
        self.kind = NVML
        try:
            handles = _all_cards()
        except pynvml.NVMLError as error:
            raise MeterFailed(f"NVML could not list the GPUs ({error}). Check that nvidia-smi works.") from None
        if not handles:
            raise MeterFailed(f"NVML shows no GPU on {socket.gethostname()}. Give a dcgm-exporter's URL instead.")
        own_pids = _pids_below(self._parent_pid) if self._parent_pid else set()
        return {card: handles[card] for card in _server_cards(list(handles), self._spec, own_pids=own_pids)}


def _server_cards(cards: list[_Card], spec: MeterSpec, *, own_pids: Set[int]) -> list[_Card]:
    """`own_pids` are those of a server that was launched. Raises MeterFailed where the answer would be a guess."""
    if spec.gpus:  # The report picks them, as it does from any meter.
        return cards
    if spec.cuda_visible_devices is not None:
        cards = _visible(cards, spec.cuda_visible_devices, spec.cuda_device_order)
    # A server need not use all that it can see.
    if own := [card for card in cards if own_pids & (card.pids or set())]:
        return own
    if spec.is_automatic and spec.cuda_visible_devices is None:
        raise MeterFailed(
            f"NVML does not show the server's process on any GPU, as can happen in a container. {_REMEDY}"
        )
    if in_use := [card for card in cards if card.pids is None or card.pids]:
        return in_use
    raise MeterFailed(f"NVML shows no process on the GPUs that the server can use on this machine. {_REMEDY}")


def _visible(cards: list[_Card], names: str, order: str) -> list[_Card]:
    visible: list[_Card] = []
    for name in map(str.strip, names.split(",")):
        if name.isdecimal():
            found = _in_cuda_order(cards, order)[int(name) : int(name) + 1]
        else:
            uuid = name
            if name.startswith("MIG-"):  # Older drivers name a slice MIG-<the card's UUID>/<instance>/<instance>.
                uuid = name[4:].partition("/")[0] if name.startswith("MIG-GPU-") else _card_of_slice(name)
            found = [card for card in cards if uuid.startswith("GPU-") and card.uuid.startswith(uuid)]
        if len(found) != 1:  # CUDA stops at the first name that it cannot place.
            break
        visible += found
    if not visible:
        raise MeterFailed(f"CUDA_VISIBLE_DEVICES={names[:200]} names no GPU of this machine. {_REMEDY}")
    return list(dict.fromkeys(visible))


def _in_cuda_order(cards: list[_Card], order: str) -> list[_Card]:
    """CUDA puts the fastest card first unless it is told otherwise, by a rule that it does not publish."""
    is_mixed = len({card.model for card in cards}) > 1 and order != "PCI_BUS_ID"
    if is_mixed or (len(cards) > 1 and any(card.is_sliced for card in cards)):
        raise MeterFailed(
            "CUDA_VISIBLE_DEVICES holds indexes, but this machine has unlike or sliced GPUs, which CUDA and NVML may "
            f"number differently. Give it UUIDs instead. Or: {_REMEDY}"
        )
    return sorted(cards, key=lambda card: card.pci_address)


def _pids_below(parent_pid: int) -> set[int]:
    try:
        return {child.pid for child in psutil.Process(parent_pid).children(recursive=True)}
    except psutil.NoSuchProcess:
        return set()


def _all_cards() -> dict[_Card, Any]:
    handles = {}
    for index in range(pynvml.nvmlDeviceGetCount()):
        # The count includes cards that this process may not open.
        if (handle := _if_offered(pynvml.nvmlDeviceGetHandleByIndex, index)) is None:
            continue
        pci, mig = _if_offered(pynvml.nvmlDeviceGetPciInfo, handle), _if_offered(pynvml.nvmlDeviceGetMigMode, handle)
        processes = _if_offered(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
        card = _Card(
            uuid=pynvml.nvmlDeviceGetUUID(handle),
            nvml_index=index,
            model=pynvml.nvmlDeviceGetName(handle),
            pci_address=(pci.domain, pci.bus, pci.device) if pci else (),
            is_sliced=bool(mig) and mig[0] == pynvml.NVML_DEVICE_MIG_ENABLE,
            pids=None if processes is None else frozenset(process.pid for process in processes),
        )
        handles[card] = handle
    return handles


def _card_of_slice(uuid: str) -> str:
    try:
        card = pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(pynvml.nvmlDeviceGetHandleByUUID(uuid))
        return str(pynvml.nvmlDeviceGetUUID(card))
    except pynvml.NVMLError:
        return ""


def _reading(card: _Card, handle: Any) -> CardReading:
    """A card that is lost gives blanks, so that it costs the figure only if it is the target's."""
    counter_mj = power_mw = None
    with contextlib.suppress(pynvml.NVMLError):  # Cards before Volta have no counter.
        counter_mj = pynvml.nvmlDeviceGetTotalEnergyConsumption(handle)
    with contextlib.suppress(pynvml.NVMLError):
        power_mw = pynvml.nvmlDeviceGetPowerUsage(handle)
    return CardReading(
        card.uuid,
        str(card.nvml_index),
        counter_j=None if counter_mj is None else counter_mj / 1000,
        watts=power_mw / 1000 if power_mw and power_mw / 1000 < MOST_CARD_WATTS else None,
        is_sliced=card.is_sliced,
    )


def _if_offered(ask: Callable[[Any], Any], subject: Any) -> Any:
    try:
        return ask(subject)
    except pynvml.NVMLError as error:
        if error.value in _NOT_ON_OFFER:
            return None
        raise
