"""The target's draw against time. Where any of its cards is unknown, so is their sum."""

from bisect import bisect_right

from benchmarks.errors import CannotMeasure
from benchmarks.power.cards import target_cards
from benchmarks.power.log import CardLog, PowerLog

_LEAST_SEEN_SHARE = 0.5
_LATEST_S = 1.0
_LONGEST_SILENCE_S = 3.0


def watts_between(log: PowerLog, start_s: float, end_s: float) -> float | None:
    return _total([_mean_watts(card, start_s, end_s) for card in _cards(log)])


def latest_watts(log: PowerLog, now_s: float) -> float | None:
    """Up to the meter's last update, so a slow meter's line lags by one update."""
    return _total([_latest_watts(card, now_s) for card in _cards(log)])


def _cards(log: PowerLog) -> list[CardLog]:
    try:
        return target_cards(log)[0]
    except CannotMeasure:  # The report says why.
        return []


def _total(watts: list[float | None]) -> float | None:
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
        shared_s = min(span.end_s, end_s) - max(span.start_s, start_s)
        seen_s, joules = seen_s + shared_s, joules + shared_s * span.watts
    return joules / seen_s if seen_s > _LEAST_SEEN_SHARE * (end_s - start_s) else None
