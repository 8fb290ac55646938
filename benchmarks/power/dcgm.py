"""NVIDIA's dcgm-exporter as a meter."""

import re

import httpx

from benchmarks.endpoint import trusting
from benchmarks.power.meter import MOST_CARD_WATTS, CardReading, MeterFailed
from benchmarks.server_info import EMULATOR_OWNER
from benchmarks.servers.control import ask

# Parsing the whole page would take milliseconds from the load, which may share this core.
_WANTED_LINE = re.compile(r"\nDCGM_FI_DEV_(TOTAL_ENERGY_CONSUMPTION|POWER_USAGE)(?:_total)?(\{.*\})?[ \t]+(\S+)")
_LABEL = re.compile(r'(\w+)="([^"\\]*(?:\\.[^"\\]*)*)"')
_BLANK_FROM = 2.0**47  # DCGM's marks for "no value" start here.
_TIMEOUT_S = 2.0
_REMEDY = "Check that the power URL is dcgm-exporter's /metrics, usually on port 9400."


def parse_cards(text: str) -> list[CardReading]:
    cards: dict[str, CardReading] = {}
    for field, label_text, value_text in _WANTED_LINE.findall("\n" + text):
        labels = {name.lower(): value for name, value in _LABEL.findall(label_text)}
        index = labels.get("gpu", "")
        name = labels.get("uuid") or f"{labels.get('hostname', '')} {index}".strip()
        # Every MIG slice repeats its whole card's values, so series replace each other and never add up.
        card = cards.get(name) or CardReading(
            name, index, is_sliced="gpu_i_id" in labels, is_simulated=labels.get("modelname") == EMULATOR_OWNER
        )
        if field == "POWER_USAGE":
            if (watts := _number(value_text, below=MOST_CARD_WATTS)) is not None:
                card = card._replace(watts=max(watts, card.watts or 0.0))
        elif (counter_mj := _number(value_text, below=_BLANK_FROM)) is not None:
            card = card._replace(counter_j=max(counter_mj / 1000, card.counter_j or 0.0))
        cards[name] = card
    return [card for card in cards.values() if card.name] or list(cards.values())


def _number(text: str, *, below: float) -> float | None:
    try:
        value = float(text)
    except ValueError:
        return None
    return value if 0 <= value < below else None


class DcgmMeter:
    """Knows nothing of the server's endpoint, so it cannot send the server's key or headers."""

    def __init__(self, url: str, *, ca_pem: str = "") -> None:
        self._url = url
        self._subject = f"The power meter at {url.partition('?')[0]}"  # A query may hold a token.
        self._client = httpx.Client(verify=trusting(ca_pem) if url.startswith("https:") else False, trust_env=False)

    def read(self) -> list[CardReading]:
        try:
            answer = ask(self._client, self._url, timeout_s=_TIMEOUT_S)
        except httpx.TimeoutException:
            raise MeterFailed(f"{self._subject} did not answer within {_TIMEOUT_S:g} s. {_REMEDY}") from None
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            raise MeterFailed(f"{self._subject} could not be read ({str(error)[:200]}). {_REMEDY}") from None
        if answer.status != 200:
            raise MeterFailed(f"{self._subject} answered HTTP {answer.status}. {_REMEDY} No key is sent to it.")
        if not (cards := parse_cards(answer.body.decode(errors="replace"))):
            raise MeterFailed(f"{self._subject} shows no GPU energy or power. {_REMEDY}")
        return cards

    def close(self) -> None:
        self._client.close()
