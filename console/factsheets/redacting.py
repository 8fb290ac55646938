"""The factsheet that a shared link shows: no launch command, address, host name or path, and no server's own words."""

import re
from collections.abc import Iterable
from urllib.parse import urlsplit

from msgspec.structs import replace

from console.factsheets.document import Factsheet, Measurement, with_text_changed
from console.jobs.target_spec import TargetSpec

WITHHELD = "[withheld]"

_PLACES = (
    r"\b[a-z][a-z0-9+.-]{1,20}://\S*[^\s.,;)]",
    r"\b\d{1,3}(?:\.\d{1,3}){3}(?::\d+)?\b",
    r"\[[0-9a-f:]*:[0-9a-f:]*\](?::\d+)?",
    r"\b(?:[a-z][\w-]*\.){2,}[a-z]{2,}\b(?::\d+)?",
    r"\b[a-z][\w-]*\.(?:internal|local|localdomain|lan|corp|svc|com|net|org|io)\b(?::\d+)?",
    r"\bGPU-[0-9a-f-]{8,}",
)
_LIKE_A_FIGURE = re.compile(r"[\d.,]{0,5}")  # Such as a header's "1", which would be cut out of "1,000 ms".
_LIKE_A_HOST = re.compile(r"\S*[\d.-]\S*")
_FOLDERS = re.compile(r"(?<![\w/])~?(?:/[\w.@+-]+)+/(?=[\w.@+-])")  # A model's own folder name is kept.


def redacted(sheet: Factsheet, specs: list[TargetSpec], *, private_words: Iterable[str]) -> Factsheet:
    words = {*private_words, *(urlsplit(url).hostname for spec in specs for url in (spec.url, spec.power_url))}
    words |= {spec.name for spec in specs if _LIKE_A_HOST.fullmatch(spec.name) and spec.name != sheet.subject.model}
    longest_first = sorted((word for word in words if word and not _LIKE_A_FIGURE.fullmatch(word)), key=len)[::-1]
    known = [rf"(?<![\w-]){re.escape(word)}(?![\w-])(?::\d+)?" for word in longest_first]
    private = re.compile("|".join([*_PLACES, *known]), re.IGNORECASE)
    sheet = with_text_changed(sheet, lambda text: _FOLDERS.sub("…/", private.sub(WITHHELD, text)))
    return replace(
        sheet,
        command=None,
        subject=replace(sheet.subject, target=""),  # A target is often named after its host.
        result=_without_examples(sheet.result),
        before=sheet.before and _without_examples(sheet.before),
    )


def _without_examples(result: Measurement) -> Measurement:
    return replace(result, errors=[replace(each, example="") for each in result.errors])
