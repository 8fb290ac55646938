"""Which of a meter's cards are the target's."""

from benchmarks.errors import CannotMeasure
from benchmarks.power.log import CardLog, PowerLog

_LISTED = 8


def target_cards(log: PowerLog) -> tuple[list[CardLog], list[str]]:
    """The cards, and the doubts about that choice. Raises CannotMeasure where their sum would miss a card."""
    doubts = []
    if log.gpus:
        cards = list({card.name: card for card in (_named(gpu, log.cards) for gpu in log.gpus)}.values())
    else:
        cards = [card for card in log.cards if card.read_s] or log.cards
        if log.gpu_count and len(cards) < log.gpu_count:
            raise CannotMeasure(
                f"The server uses {log.gpu_count} GPUs, but the power meter has values for {len(cards)}. "
                "Use a meter that shows them all, or correct the target's GPU count."
            )
        if log.gpu_count and len(cards) > log.gpu_count:
            doubts.append(
                f"The energy is that of all {len(cards)} GPUs on the power meter, but the server uses "
                f"{log.gpu_count}, so it is too high. List the target's GPUs, from {_listing(cards)}."
            )
        if blank := [card for card in log.cards if card not in cards]:
            doubts.append(
                f"The energy leaves out {_listing(blank)}, for which the power meter gave only blank values. "
                "It is too low if the server runs there. List the target's GPUs."
            )
    if sliced := [card for card in cards if card.is_sliced]:
        doubts.append(
            f"Power is metered for a whole card, so the energy includes every MIG slice of {_listing(sliced)}. "
            "Keep the other slices idle while you measure."
        )
    return cards, doubts


def describe_card(card: CardLog) -> str:
    return (
        f"GPU {card.gpu_index} ({card.name})"
        if card.gpu_index and card.gpu_index != card.name
        else card.name or "the GPU"
    )


def _named(gpu: str, cards: list[CardLog]) -> CardLog:
    wanted = gpu.strip().lower().removeprefix("gpu-")
    found = [card for card in cards if wanted in (card.gpu_index, card.name.lower().removeprefix("gpu-"))]
    if len(found) != 1:
        problem = f"{len(found)} cards called {gpu}" if found else f"no GPU {gpu}"
        raise CannotMeasure(f"The power meter shows {problem}. List the target's GPUs by UUID, from {_listing(cards)}.")
    return found[0]


def _listing(cards: list[CardLog]) -> str:
    more = f" and {len(cards) - _LISTED} more" if len(cards) > _LISTED else ""
    return ", ".join(map(describe_card, cards[:_LISTED])) + more
