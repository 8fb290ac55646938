"""The cards of this machine as a meter, through NVIDIA's management library."""

import contextlib
import socket
from collections.abc import Callable
from typing import Any

import psutil
import pynvml

from benchmarks.power.local_cards import LocalCard, server_cards
from benchmarks.power.meter import MOST_CARD_WATTS, CardReading, MeterFailed
from benchmarks.power.spec import NVML, MeterSpec

_NOT_ON_OFFER = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_NO_PERMISSION, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)


class NvmlMeter:
    """Starts NVML at the first reading, which is off the load's thread: waking a driver can take seconds."""

    def __init__(self, spec: MeterSpec, *, parent_pid: int | None = None) -> None:
        self.kind = ""
        self._spec, self._parent_pid = spec, parent_pid
        self._handles: dict[LocalCard, Any] = {}
        self._refusal = ""

    def read(self) -> list[CardReading]:
        if not self._handles and not self._refusal:
            try:
                self._open()
            except MeterFailed as error:  # It would fail the same way ten times a second.
                self._refusal = str(error)
        if self._refusal:
            raise MeterFailed(self._refusal)
        return [_reading(card, handle) for card, handle in self._handles.items()]

    def close(self) -> None:
        if self.kind:
            with contextlib.suppress(pynvml.NVMLError):
                pynvml.nvmlShutdown()  # NVML counts its users, so another run's meter goes on.

    def _open(self) -> None:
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
        chosen = server_cards(list(handles), self._spec, own_pids=own_pids, card_of_slice=_card_of_slice)
        self._handles = {card: handles[card] for card in chosen}


def _pids_below(parent_pid: int) -> set[int]:
    try:
        return {child.pid for child in psutil.Process(parent_pid).children(recursive=True)}
    except psutil.NoSuchProcess:
        return set()


def _all_cards() -> dict[LocalCard, Any]:
    handles = {}
    for index in range(pynvml.nvmlDeviceGetCount()):
        # The count includes cards that this process may not open.
        if (handle := _if_offered(pynvml.nvmlDeviceGetHandleByIndex, index)) is None:
            continue
        pci, mig = _if_offered(pynvml.nvmlDeviceGetPciInfo, handle), _if_offered(pynvml.nvmlDeviceGetMigMode, handle)
        processes = _if_offered(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
        card = LocalCard(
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


def _reading(card: LocalCard, handle: Any) -> CardReading:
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
