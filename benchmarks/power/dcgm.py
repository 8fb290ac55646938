"""The cards on the page of NVIDIA's dcgm-exporter."""

from benchmarks.power.exposition import number, samples
from benchmarks.power.meter import MOST_CARD_WATTS, CardReading
from benchmarks.server_info import EMULATOR_OWNER

_BLANK_FROM = 2.0**47  # DCGM's marks for "no value" start here.


def parse_cards(text: str) -> list[CardReading]:
    cards: dict[str, CardReading] = {}
    for series, labels, value in samples(text, "DCGM_FI_DEV_(?:TOTAL_ENERGY_CONSUMPTION|POWER_USAGE)"):
        index = labels.get("gpu", "")
        name = labels.get("uuid") or f"{labels.get('hostname', '')} {index}".strip()
        # Every MIG slice repeats its whole card's values, so series replace each other and never add up.
        card = cards.get(name) or CardReading(
            name, index, is_sliced="gpu_i_id" in labels, is_simulated=labels.get("modelname") == EMULATOR_OWNER
        )
        if series.endswith("POWER_USAGE"):
            if (watts := number(value, below=MOST_CARD_WATTS)) is not None:
                card = card._replace(watts=max(watts, card.watts or 0.0))
        elif (counter_mj := number(value, below=_BLANK_FROM)) is not None:
            card = card._replace(counter_j=max(counter_mj / 1000, card.counter_j or 0.0))
        cards[name] = card
    return [card for card in cards.values() if card.name] or list(cards.values())
