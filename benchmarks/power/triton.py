"""The cards on Triton's metrics page. Its counter is DCGM's, in joules and counted from Triton's start."""

import math

from benchmarks.power.exposition import number, samples
from benchmarks.power.meter import MOST_CARD_WATTS, CardReading


def parse_cards(text: str) -> list[CardReading]:
    cards: dict[str, CardReading] = {}
    for series, labels, value in samples(text, "nv_energy_consumption|nv_gpu_power_usage"):
        name = labels.get("gpu_uuid", "")
        card = cards.get(name) or CardReading(name)
        # Triton writes 0 for a power that it could not read, and its counter is 0 until it has been read twice.
        if series == "nv_gpu_power_usage":
            cards[name] = card._replace(watts=number(value, below=MOST_CARD_WATTS) or None)
        else:
            cards[name] = card._replace(counter_j=number(value, below=math.inf) or None)
    return list(cards.values())
