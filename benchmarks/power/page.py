"""A metrics page as a meter. Whose page it is shows from its content."""

import httpx

from benchmarks.endpoint import trusting
from benchmarks.guarded_http import guarded_client
from benchmarks.power import dcgm, triton
from benchmarks.power.meter import CardReading, MeterFailed
from benchmarks.power.spec import shown_power_url
from benchmarks.servers.control import ask

_PARSERS = {"dcgm-exporter": dcgm.parse_cards, "triton": triton.parse_cards}
_TIMEOUT_S = 2.0
_REMEDY = "Check that the power URL is the /metrics of dcgm-exporter (usually on port 9400) or of Triton (8002)."


class PageMeter:
    """Knows nothing of the server's endpoint, so it cannot send the server's key or headers."""

    def __init__(self, url: str, *, ca_pem: str = "") -> None:
        self.kind = ""
        self._url = url
        self._subject = f"The power meter at {shown_power_url(url)}"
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
            raise MeterFailed(f"{self._subject} did not answer within {_TIMEOUT_S:g} s. {_REMEDY}") from None
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            raise MeterFailed(f"{self._subject} could not be read ({str(error)[:200]}). {_REMEDY}") from None
        if answer.status != 200:
            raise MeterFailed(f"{self._subject} answered HTTP {answer.status}. {_REMEDY} No key is sent to it.")
        return answer.body.decode(errors="replace")
