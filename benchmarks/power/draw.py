"""The power that cards drew: over a window and how far off that may be, when idle, and against time."""

import math
from bisect import bisect_right
from itertools import pairwise
from typing import NamedTuple

from benchmarks.errors import CannotMeasure
from benchmarks.power.log import CardLog, IdleLog, PowerLog, Span, target_cards
from benchmarks.units import format_span

_LEAST_SEEN_SHARE = 0.3
_LEAST_UNCERTAINTY = 0.01
_LEAST_POWER_UNCERTAINTY = 0.05  # A power sensor sees only part of the time.
_LEAST_SPREAD = 0.1
_FEW_SPANS = 3
_SPREAD_OF_FEW = 0.3  # Assumed, where there are too few spans to show it.
_SETTLING_SHARE = 1 / 3  # A card keeps its clocks up for some seconds after its last work.
_STEADY_WITHIN = 0.1
_LEAST_CHARTED_SHARE = 0.5
_LATEST_S = 1.0
_LONGEST_SILENCE_S = 3.0


class Draw(NamedTuple):
    watts: float
    uncertainty: float  # A share of `watts`.


def mean_draw(card: CardLog, start_s: float, end_s: float) -> Draw | None:
    """None without evidence. What the window's spans leave unseen is taken to draw their mean."""
    if card.unchanged_watts:
        return Draw(card.unchanged_watts, 1.0)  # Steady, or a reading from before the load: there is no telling.
    # A span that crosses an edge would bring in the idle time before or after the load.
    spans = [span for span in card.spans if start_s <= span.start_s < end_s]
    if spans and spans[-1].end_s > end_s:
        last = spans.pop()
        if not card.is_counted:  # A power reading is of its span's start, so it holds good up to the edge.
            spans.append(Span(last.start_s, end_s, last.watts * (end_s - last.start_s)))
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


def idle_watts(idle: IdleLog, names: list[str]) -> float:
    """Of the cards with these names. Raises CannotMeasure where the pause does not show it."""
    if idle.server_was_busy:
        raise CannotMeasure("The server had requests during the pause. Keep other traffic away from it.")
    cards = {card.name: card for card in idle.cards}
    if not all(name in cards and cards[name].read_s for name in names):
        raise CannotMeasure("The power meter could not be read during the pause. Check its log.")
    return sum(_settled_watts(cards[name], idle.length_s) for name in names)


def watts_between(log: PowerLog, start_s: float, end_s: float) -> float | None:
    return _total([_mean_watts(card, start_s, end_s) for card in _cards(log)])


def latest_watts(log: PowerLog, now_s: float) -> float | None:
    """Up to the meter's last update, so a slow meter's line lags by one update."""
    return _total([_latest_watts(card, now_s) for card in _cards(log)])


def _slack_s(spans: list[Span]) -> float:
    """Where two spans meet, what one loses the other gains."""
    gaps = [(one, next_) for one, next_ in pairwise(spans) if one.end_s != next_.start_s]
    at_gaps_s = sum(one.end_slack_s + next_.start_slack_s for one, next_ in gaps)
    return spans[0].start_slack_s + at_gaps_s + spans[-1].end_slack_s


def _settled_watts(card: CardLog, length_s: float) -> float:
    pause = f"a pause of {format_span(length_s)}"
    spans = [span for span in card.spans if span.start_s >= _SETTLING_SHARE * length_s]
    if len(spans) < 2:  # One value cannot show that the draw has stopped falling.
        raise CannotMeasure(f"The power meter updated too seldom for {pause}. Give it five updates or more (--idle).")
    earlier, later = _span_watts(spans[: len(spans) // 2]), _span_watts(spans[len(spans) // 2 :])
    if abs(earlier - later) > _STEADY_WITHIN * later:
        raise CannotMeasure(
            f"The draw did not settle in {pause} ({earlier:,.0f} W, then {later:,.0f} W). Give a longer one (--idle)."
        )
    return _span_watts(spans)


def _span_watts(spans: list[Span]) -> float:
    return sum(span.joules for span in spans) / sum(span.length_s for span in spans)


def _cards(log: PowerLog) -> list[CardLog]:
    try:
        return target_cards(log)[0]
    except CannotMeasure:  # The report says why.
        return []


def _total(watts: list[float | None]) -> float | None:
    """Where any card is unknown, so is their sum."""
    return round(sum(filter(None, watts)), 1) if watts and None not in watts else None


def _latest_watts(card: CardLog, now_s: float) -> float | None:
    if not card.spans or not card.read_s or now_s - card.read_s[1] > _LONGEST_SILENCE_S:
        return None
    last = card.spans[-1]
    if now_s - last.end_s > last.length_s + _LONGEST_SILENCE_S:  # It still answers, but its counter has stopped.
        return None
    return _mean_watts(card, last.end_s - _LATEST_S, last.end_s)


def _mean_watts(card: CardLog, start_s: float, end_s: float) -> float | None:
    seen_s = joules = 0.0
    for span in card.spans[bisect_right(card.spans, start_s, key=lambda span: span.end_s) :]:
        if span.start_s >= end_s:
            break
        if max(span.start_slack_s, span.end_slack_s) > max(span.length_s, end_s - start_s) / 2:
            continue  # A reading was held up, so its length is a guess, and so are its watts.
        shared_s = min(span.end_s, end_s) - max(span.start_s, start_s)
        seen_s, joules = seen_s + shared_s, joules + shared_s * span.watts
    return joules / seen_s if seen_s > _LEAST_CHARTED_SHARE * (end_s - start_s) else None
