"""What every kind of power meter offers."""

from typing import NamedTuple, Protocol

from benchmarks.errors import CannotMeasure

MOST_CARD_WATTS = 10_000.0  # Far above any card's draw, so a reading that implies more is a glitch.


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


class Meter(Protocol):
    kind: str  # Empty until a reading has found the meter.

    def read(self) -> list[CardReading]:
        """Each card once. Raises MeterFailed."""

    def close(self) -> None: ...
