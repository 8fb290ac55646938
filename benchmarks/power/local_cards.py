"""Which of this machine's cards a server runs on."""

from collections.abc import Callable, Set
from typing import NamedTuple

from benchmarks.power.meter import MeterFailed
from benchmarks.power.spec import MeterSpec

_REMEDY = "List the target's GPUs as nvidia-smi -L shows them (--power-gpus)."


class LocalCard(NamedTuple):
    uuid: str
    nvml_index: int
    model: str
    pci_address: tuple[int, ...] = ()
    is_sliced: bool = False
    pids: frozenset[int] | None = None  # Of the processes that compute on it. None: NVML does not say.


def server_cards(
    cards: list[LocalCard], spec: MeterSpec, *, own_pids: Set[int], card_of_slice: Callable[[str], str]
) -> list[LocalCard]:
    """`own_pids` are those of a server that was launched. Raises MeterFailed where the answer would be a guess."""
    if spec.gpus:  # The report picks them, as it does from any meter.
        return cards
    if spec.cuda_visible_devices is not None:
        cards = _visible(cards, spec.cuda_visible_devices, spec.cuda_device_order, card_of_slice)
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


def _visible(cards: list[LocalCard], names: str, order: str, card_of_slice: Callable[[str], str]) -> list[LocalCard]:
    visible: list[LocalCard] = []
    for name in map(str.strip, names.split(",")):
        if name.isdecimal():
            found = _in_cuda_order(cards, order)[int(name) : int(name) + 1]
        else:
            uuid = name
            if name.startswith("MIG-"):  # Older drivers name a slice MIG-<the card's UUID>/<instance>/<instance>.
                uuid = name[4:].partition("/")[0] if name.startswith("MIG-GPU-") else card_of_slice(name)
            found = [card for card in cards if uuid.startswith("GPU-") and card.uuid.startswith(uuid)]
        if len(found) != 1:  # CUDA stops at the first name that it cannot place.
            break
        visible += found
    if not visible:
        raise MeterFailed(f"CUDA_VISIBLE_DEVICES={names[:200]} names no GPU of this machine. {_REMEDY}")
    return list(dict.fromkeys(visible))


def _in_cuda_order(cards: list[LocalCard], order: str) -> list[LocalCard]:
    """CUDA puts the fastest card first unless it is told otherwise, by a rule that it does not publish."""
    is_mixed = len({card.model for card in cards}) > 1 and order != "PCI_BUS_ID"
    if is_mixed or (len(cards) > 1 and any(card.is_sliced for card in cards)):
        raise MeterFailed(
            "CUDA_VISIBLE_DEVICES holds indexes, but this machine has unlike or sliced GPUs, which CUDA and NVML may "
            f"number differently. Give it UUIDs instead. Or: {_REMEDY}"
        )
    return sorted(cards, key=lambda card: card.pci_address)
