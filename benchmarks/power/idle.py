"""What cards draw with the model loaded and no request, from a pause after the load."""

from benchmarks.errors import CannotMeasure
from benchmarks.power.log import CardLog, IdleLog, Span
from benchmarks.units import format_span

_SETTLING_SHARE = 1 / 3  # A card keeps its clocks up for some seconds after its last work.
_STEADY_WITHIN = 0.1


def idle_watts(idle: IdleLog, names: list[str]) -> float:
    """Of the cards with these names. Raises CannotMeasure where the pause does not show it."""
    if idle.server_was_busy:
        raise CannotMeasure("The server had requests during the pause. Keep other traffic away from it.")
    cards = {card.name: card for card in idle.cards}
    if not all(name in cards and cards[name].read_s for name in names):
        raise CannotMeasure("The power meter could not be read during the pause. Check its log.")
    return sum(_settled_watts(cards[name], idle.length_s) for name in names)


def _settled_watts(card: CardLog, length_s: float) -> float:
    pause = f"a pause of {format_span(length_s)}"
    spans = [span for span in card.spans if span.start_s >= _SETTLING_SHARE * length_s]
    if len(spans) < 2:  # One value cannot show that the draw has stopped falling.
        raise CannotMeasure(f"The power meter updated too seldom for {pause}. Give it five updates or more (--idle).")
    earlier, later = _watts(spans[: len(spans) // 2]), _watts(spans[len(spans) // 2 :])
    if abs(earlier - later) > _STEADY_WITHIN * later:
        raise CannotMeasure(
            f"The draw did not settle in {pause} ({earlier:,.0f} W, then {later:,.0f} W). Give a longer one (--idle)."
        )
    return _watts(spans)


def _watts(spans: list[Span]) -> float:
    return sum(span.joules for span in spans) / sum(span.length_s for span in spans)
