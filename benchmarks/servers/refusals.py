"""A server that turns requests away, and what its user can do about it."""

import re
from collections import Counter

import numpy as np

from benchmarks.endpoint import Endpoint
from benchmarks.errors import CannotMeasure
from benchmarks.load.generator import Progress

_HOPELESS_AFTER = 5  # Requests.
_ABOUT_CONTENT = {"http_400", "http_413", "http_422"}
_ABOUT_A_FIELD = re.compile(
    r"(unknown|unrecogni[sz]ed|unexpected|extra|additional) (\w+ )?(field|input|argument|param|propert|key)",
    re.IGNORECASE,
)
_TURNED_AWAY = {"connection", "not_a_stream", *_ABOUT_CONTENT} | {
    f"http_{status}" for status in (301, 302, 307, 308, 401, 403, 404, 405)
}


def refusal(status: int, complaint: str, endpoint: Endpoint) -> CannotMeasure:
    if status in (401, 403):
        cause = "refused the API key" if endpoint.api_key else "wants an API key, and none was given"
        return CannotMeasure(f"{endpoint.url} {cause} (HTTP {status}). Give the key that the server was started with.")
    if 300 <= status < 400:
        return CannotMeasure(f"{endpoint.url} redirects (HTTP {status}), which is not followed. Give the final URL.")
    if status in (404, 405):
        remedy = "Check the URL and the model's name, or choose the other API (chat or completions)."
    elif status < 500 and status != 429:
        remedy = "Change the workload to suit; a model with no chat template needs the completions API."
    else:
        remedy = "Check the server's log, and try again when it is healthy."
    said = f": {endpoint.redact(complaint).rstrip('.')}" if complaint else ""
    return CannotMeasure(f"{endpoint.url} answered HTTP {status}{said}. {remedy}")


class RefusalWatch:
    """Notices that no request gets in at all, which says nothing about latency and is not worth waiting out."""

    def __init__(self, endpoint: Endpoint, *, droppable: tuple[str, ...]) -> None:
        self._endpoint, self._droppable = endpoint, droppable
        # The optional fields for which a server that we do not know turned the first requests away.
        self.refused_fields: list[str] = []
        self._refusals: Counter[tuple[str, str]] = Counter()
        self._admitted = self.is_hopeless = False

    def add(self, progress: Progress) -> None:
        if self._admitted or self.is_hopeless or self.refused_fields:
            return
        records = progress.records
        for status, error in np.column_stack([records["status"], records["error"]]).tolist():
            if records.labels[status] not in _TURNED_AWAY:
                self._admitted = True
                return
            self._refusals[records.labels[status], records.labels[error]] += 1
        said = " ".join(message for kind, message in self._refusals if kind in _ABOUT_CONTENT)
        self.refused_fields = [name for name in self._droppable if name in said] or list(
            self._droppable[:1] if _ABOUT_A_FIELD.search(said) else ()
        )
        # A refusal of one request's content is quick, while the requests that got in may still be under way.
        about_content = any(kind in _ABOUT_CONTENT for kind, _ in self._refusals)
        needed = _HOPELESS_AFTER * (1 + 4 * progress.in_flight if about_content else 1)
        self.is_hopeless = self._refusals.total() >= needed

    def failure(self) -> CannotMeasure | None:
        if self._admitted or not self._refusals:
            return None
        (kind, message), _ = self._refusals.most_common(1)[0]
        if kind.startswith("http_"):
            return refusal(int(kind.removeprefix("http_")), message, self._endpoint)
        return CannotMeasure(
            f"No request to {self._endpoint.url} got through. {message} "
            "Check that the server is running and streams OpenAI-style replies."
        )
