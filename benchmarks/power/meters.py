"""What every power meter offers, and the meter that reads a metrics page: dcgm-exporter's or Triton's."""

import math
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import httpx

from benchmarks.endpoint import trusting
from benchmarks.errors import CannotMeasure
from benchmarks.http_client import ask, guarded_client, ignored_proxy_note
from benchmarks.prometheus import samples_named
from benchmarks.server_info import EMULATOR_OWNER
from benchmarks.urls import shown_url

MOST_CARD_WATTS = 10_000.0  # Far above any card's draw, so a reading that implies more is a glitch.

_BLANK_FROM = 2.0**47  # DCGM's marks for "no value" start here.
_TIMEOUT_S = 2.0
# As a relay renames them, as dcgm-exporter writes them, and as it does with --use-old-namespace.
_POD_LABELS = (("exported_namespace", "exported_pod"), ("namespace", "pod"), ("pod_namespace", "pod_name"))
_REMEDY = "Check that the power URL is the /metrics of dcgm-exporter (usually on port 9400) or of Triton (8002)."


class MeterFailed(CannotMeasure):
    """One reading was lost. The next may succeed."""


class CardReading(NamedTuple):
    """One physical card. A value may be older than the moment it was read."""

    name: str  # Its UUID, where the meter gives one.
    gpu_index: str = ""
    counter_j: float | None = None  # From an arbitrary start.
    watts: float | None = None
    is_sliced: bool = False
    is_simulated: bool = False
    pods: frozenset[str] = frozenset()  # Those that hold it, as NAMESPACE/NAME, where the meter says.


class Meter(Protocol):
    kind: str  # Empty until a reading has found the meter.

    def read(self) -> list[CardReading]:
        """Each card once. Raises MeterFailed."""

    def close(self) -> None: ...


class PageMeter:
    """Knows nothing of the server's endpoint, so it cannot send the server's key or headers."""

    def __init__(self, url: str, *, ca_pem: str = "") -> None:
        self.kind = ""
        self._url, self._remedy = url, _REMEDY + ignored_proxy_note(url)
        self._subject = f"The power meter at {shown_url(url)}"
        self._client = guarded_client(verify=trusting(ca_pem) if url.startswith("https:") else False)

    def read(self) -> list[CardReading]:
        text = self._fetch()
        # The two counters start from different moments, so a meter stays with the kind that it found first.
        for kind in [self.kind] if self.kind else _PARSERS:
            if cards := _PARSERS[kind](text):
                self.kind = kind
                return cards
        raise MeterFailed(f"{self._subject} shows no GPU energy or power. {_REMEDY}")

    def close(self) -> None:
        self._client.close()

    def _fetch(self) -> str:
        try:
            answer = ask(self._client, self._url, timeout_s=_TIMEOUT_S)
        except httpx.TimeoutException:
            raise MeterFailed(f"{self._subject} did not answer within {_TIMEOUT_S:g} s. {self._remedy}") from None
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            raise MeterFailed(f"{self._subject} could not be read ({str(error)[:200]}). {self._remedy}") from None
        if answer.status != 200:
            raise MeterFailed(f"{self._subject} answered HTTP {answer.status}. {_REMEDY} No key is sent to it.")
        return answer.body.decode(errors="replace")


def dcgm_cards(text: str) -> list[CardReading]:
    cards: dict[str, CardReading] = {}
    for series, labels, value in _series(text, "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION", "DCGM_FI_DEV_POWER_USAGE"):
        index = labels.get("gpu", "")
        name = labels.get("uuid") or f"{labels.get('hostname', '')} {index}".strip()
        # Every MIG slice repeats its whole card's values, so series replace each other and never add up.
        card = cards.get(name) or CardReading(
            name, index, is_sliced="gpu_i_id" in labels, is_simulated=labels.get("modelname") == EMULATOR_OWNER
        )
        pods = [f"{labels[space]}/{labels[pod]}" for space, pod in _POD_LABELS if labels.get(space) and pod in labels]
        if pods and "dcgm-exporter" not in pods[0]:  # A relay labels a card that has no pod with the exporter's own.
            card = card._replace(pods=card.pods | {pods[0]})
        if series.endswith("POWER_USAGE"):
            if 0 <= value < MOST_CARD_WATTS:
                card = card._replace(watts=max(value, card.watts or 0.0))
        elif 0 <= value < _BLANK_FROM:
            card = card._replace(counter_j=max(value / 1000, card.counter_j or 0.0))  # It counts millijoules.
        cards[name] = card
    return [card for card in cards.values() if card.name] or list(cards.values())


def triton_cards(text: str) -> list[CardReading]:
    """Its counter is DCGM's, in joules and counted from Triton's start."""
    cards: dict[str, CardReading] = {}
    for series, labels, value in _series(text, "nv_energy_consumption", "nv_gpu_power_usage"):
        name = labels.get("gpu_uuid", "")
        card = cards.get(name) or CardReading(name)
        # Triton writes 0 for a power that it could not read, and its counter is 0 until it has been read twice.
        if series == "nv_gpu_power_usage":
            cards[name] = card._replace(watts=value if 0 < value < MOST_CARD_WATTS else None)
        else:
            cards[name] = card._replace(counter_j=value if 0 < value < math.inf else None)
    return list(cards.values())


_PARSERS = {"dcgm-exporter": dcgm_cards, "triton": triton_cards}


def _series(text: str, *names: str) -> Iterator[tuple[str, dict[str, str], float]]:
    """Exporters differ in the case of their labels, and in whether a counter's name ends in _total."""
    for sample in samples_named(text, [name + ending for name in names for ending in ("", "_total")]):
        labels = {label.lower(): said for label, said in sample.labels.items()}
        yield sample.name.removesuffix("_total"), labels, sample.value
