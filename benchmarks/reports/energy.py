"""The GPU energy of a run's window. It covers all that the cards did, idling included."""

from typing import Any

from benchmarks.errors import CannotMeasure
from benchmarks.power.draw import idle_watts, mean_draw
from benchmarks.power.log import CardLog, PowerLog, describe_card, target_cards
from benchmarks.reports.conditions import Conditions, Window
from benchmarks.reports.footprint import JOULES_PER_WH
from benchmarks.reports.warnings import warning
from benchmarks.units import format_span

_ROUGH_ABOVE = 0.1
_MOST_UNREAD_SHARE = 0.2
_READING_GAP_S = 0.5  # Unread time that a healthy meter may leave at the edges.
_SLOW_METER_REMEDIES = {
    "dcgm-exporter": "Run for longer, or start dcgm-exporter with -c 1000: by default it updates every 30 s.",
    "triton": "Run for longer, or start Triton with a lower --metrics-interval-ms.",
}

Warnings = list[dict[str, str]]


def summarise_energy(
    conditions: Conditions, window: Window, rates: dict[str, Any]
) -> tuple[dict[str, Any] | None, Warnings]:
    """`rates` are the report's own, so that joules per request are exactly watts over throughput."""
    log = conditions.power
    if log is None or not window.span_s:
        return None, []
    if not log.cards:
        return _withheld("energy_meter_failed", log.failure or "The power meter did not answer. Check the power URL.")
    try:
        cards, doubts = target_cards(log)
    except CannotMeasure as error:
        return _withheld("energy_gpus", str(error))
    if lost := next((card for card in cards if _is_lost(card, window)), None):
        cause = log.failure or "Its values were blank, absent or late. Check the meter's log, or nvidia-smi."
        return _withheld("energy_meter_failed", f"Much of the window has no reading of {describe_card(lost)}. {cause}")
    draws = [draw for card in cards if (draw := mean_draw(card, window.start_s, window.end_s))]
    trouble = _trouble(log, cards)
    remedy = _SLOW_METER_REMEDIES.get(log.meter, "Run for longer.")
    if len(draws) < len(cards):
        cause = f"The power meter updated too seldom for a window of {format_span(window.span_s)}. {remedy}"
        return _withheld("energy_window_short", cause, *trouble)
    watts = sum(draw.watts for draw in draws)
    # One meter updates all its cards together, so their errors add up and do not cancel.
    uncertainty = sum(draw.watts * draw.uncertainty for draw in draws) / watts
    request_joules = _joules_each(watts, rates["throughput_rps"])
    idle, idle_warnings = _idle(log, cards, most_watts=watts * (1 + uncertainty))
    # A difference that is within the uncertainty is no measurement of the requests' share.
    extra_watts = watts - idle if idle is not None and watts - idle > watts * uncertainty else None
    energy = {
        "joules_per_request": request_joules,
        "joules_per_output_token": _joules_each(watts, rates["output_tokens_per_s"]),
        "joules_per_good_request": _joules_each(watts, rates["goodput_rps"]),
        "wh_per_1000_requests": request_joules and request_joules * 1000 / JOULES_PER_WH,
        "mean_watts": watts,
        "idle_watts": idle,
        "joules_per_request_above_idle": extra_watts and _joules_each(extra_watts, rates["throughput_rps"]),
        "uncertainty": uncertainty,
        "source": "simulated" if log.is_simulated else conditions.source,
        "meter": log.meter,
        "gpus": len(cards),
        "method": "counter" if all(card.is_counted for card in cards) else "power",
    }
    warnings = [warning("energy_gpus", doubt) for doubt in doubts] + trouble + idle_warnings
    if uncertainty > _ROUGH_ABOVE:
        warnings.append(_rough(cards, uncertainty, window, remedy))
    return energy, warnings


def _idle(log: PowerLog, cards: list[CardLog], *, most_watts: float) -> tuple[float | None, Warnings]:
    if log.idle is None:
        return None, []
    try:
        watts = idle_watts(log.idle, [card.name for card in cards])
    except CannotMeasure as error:
        cause = str(error)
    else:
        if watts <= most_watts:
            return watts, []
        cause = f"The GPUs drew more in the pause ({watts:,.0f} W) than under load. Check what else uses them."
    return None, [warning("energy_idle", f"Idle power is not measured. {cause}")]


def _joules_each(watts: float, per_s: float | None) -> float | None:
    return watts / per_s if per_s else None


def _withheld(code: str, cause: str, *others: dict[str, str]) -> tuple[None, Warnings]:
    return None, [warning(code, f"Energy is not measured. {cause}"), *others]


def _is_lost(card: CardLog, window: Window) -> bool:
    if card.read_s is None:
        return True
    unread_s = max(card.read_s[0] - window.start_s, 0) + max(window.end_s - card.read_s[1], 0)
    return unread_s > max(_MOST_UNREAD_SHARE * window.span_s, _READING_GAP_S)


def _trouble(log: PowerLog, cards: list[CardLog]) -> Warnings:
    messages = []
    if log.failed_readings:
        messages.append(f"{log.failed_readings:,} of the power readings failed. {log.failure}")
    if reset := next((card for card in cards if card.resets), None):
        messages.append(
            f"The energy counter of {describe_card(reset)} was reset or jumped, and that stretch is left out. "
            "Check whether the driver was reloaded."
        )
    return [warning("energy_gaps", message) for message in messages]


def _rough(cards: list[CardLog], uncertainty: float, window: Window, remedy: str) -> dict[str, str]:
    if any(card.unchanged_watts for card in cards):
        cause = "The power reading never changed, so it may date from before the load"
    else:
        cause = f"The power meter gave few values in a window of {format_span(window.span_s)}"
    return warning("energy_window_short", f"{cause}, and the energy may be off by {uncertainty:.0%}. {remedy}")
