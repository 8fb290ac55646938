"""The tags and filters of every page. A figure has its unit, and a missing one reads "no data", never 0."""

from collections.abc import Callable
from datetime import datetime
from typing import Any

from django import template

from benchmarks.engines.knobs import format_knobs
from benchmarks.reports import wording
from benchmarks.reports.footprint import format_figure
from benchmarks.units import format_ms, format_share, format_span
from console.core.flags import without_flags
from console.core.navigation import navigation

register = template.Library()


def _tolerant(write: Callable[[Any], str]) -> Callable[[Any], str]:
    return lambda value: "no data" if value in (None, "") else write(value)  # Templates turn a missing key into "".


ms = register.filter("ms", _tolerant(format_ms))
rate = register.filter("rate", _tolerant(wording.format_rate))
register.filter("share", _tolerant(format_share))
register.filter("span", _tolerant(format_span))
register.filter("count", _tolerant(lambda value: f"{value:,.0f}"))
register.filter("figure", _tolerant(format_figure))
register.filter("knobs", format_knobs)
register.filter("interval", wording.format_interval)
register.filter("headline", wording.headline)
register.filter("why_inconclusive", wording.why_inconclusive)
register.filter("without_flags", without_flags)
register.simple_tag(navigation)


@register.filter
def when(moment: datetime | None) -> str:
    return f"{moment.isoformat(' ')[:16]} UTC" if moment else "no data"


@register.filter
def verdict(word: str) -> str:
    return f"{wording.VERDICT_MARKS[word]} {word}"


@register.filter
def words(name: str) -> str:
    return name.replace("_", " ")
