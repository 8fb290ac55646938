"""A card's mean power over a window, and how far off that may be."""

import math
from itertools import pairwise
from typing import NamedTuple

from benchmarks.power.log import CardLog, Span

_LEAST_SEEN_SHARE = 0.3
_LEAST_UNCERTAINTY = 0.01
_LEAST_POWER_UNCERTAINTY = 0.05  # A power sensor sees only part of the time.
_LEAST_SPREAD = 0.1
_FEW_SPANS = 3
_SPREAD_OF_FEW = 0.3  # Assumed, where there are too few spans to show it.


class Draw(NamedTuple):
    watts: float
    uncertainty: float  # A share of `watts`.


def mean_draw(card: CardLog, start_s: float, end_s: float) -> Draw | None:
    """None without evidence. What the window's spans leave unseen is taken to draw their mean."""
    if card.unchanged_watts:
        return Draw(card.unchanged_watts, 1.0)  # Steady, or a reading from before the load: there is no telling.
    # A span that crosses an edge would bring in the idle time before or after the load.
    spans = [span for span in card.spans if start_s <= span.start_s < end_s]
    spans = [span for span in spans if span.end_s <= end_s] if card.is_counted else _cut(spans, end_s)
    seen_s, joules = sum(span.length_s for span in spans), sum(span.joules for span in spans)
    if not joules or seen_s < _LEAST_SEEN_SHARE * (end_s - start_s):
        return None
    watts = joules / seen_s
    spread = math.sqrt(sum(span.length_s * (span.watts / watts - 1) ** 2 for span in spans) / seen_s)
    spread = max(spread, _SPREAD_OF_FEW if len(spans) < _FEW_SPANS else 0.0)
    unseen = (1 - seen_s / (end_s - start_s)) * max(3 * spread, _LEAST_SPREAD)
    if card.is_counted:
        reading = max(_slack_s(spans) / seen_s, _LEAST_UNCERTAINTY)
    else:
        reading = max(2 * spread / math.sqrt(len(spans)), _LEAST_POWER_UNCERTAINTY)
    return Draw(watts, min(math.hypot(reading, unseen), 1.0))


def _cut(spans: list[Span], end_s: float) -> list[Span]:
    """A power reading is of its span's start, so it holds good even where the span runs past the window."""
    return [
        span if span.end_s <= end_s else Span(span.start_s, end_s, span.watts * (end_s - span.start_s))
        for span in spans
    ]


def _slack_s(spans: list[Span]) -> float:
    """Where two spans meet, what one loses the other gains."""
    at_gaps_s = sum(
        one.end_slack_s + next_.start_slack_s for one, next_ in pairwise(spans) if one.end_s != next_.start_s
    )
    return spans[0].start_slack_s + at_gaps_s + spans[-1].end_slack_s
