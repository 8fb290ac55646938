"""What a meter said during a run, in a form that is stored with the run and is the same for every meter."""

import msgspec


class Span(msgspec.Struct, frozen=True, array_like=True):
    """The energy that a card used between two moments, counted from the start of the run."""

    start_s: float
    end_s: float
    joules: float
    start_slack_s: float = 0.0  # How far the true moment may lie from the one given, either way.
    end_slack_s: float = 0.0

    @property
    def length_s(self) -> float:
        return self.end_s - self.start_s

    @property
    def watts(self) -> float:
        return self.joules / self.length_s


class CardLog(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    gpu_index: str = ""
    is_sliced: bool = False
    read_s: tuple[float, float] | None = None  # Its first and last values. None: it only ever gave blanks.
    is_counted: bool = True  # The spans come from an energy counter, and not from power readings.
    spans: list[Span] = []  # In order, with gaps where nothing is known.
    unchanged_watts: float | None = None  # The power reading, if there is no counter and it never changed.
    resets: int = 0


class IdleLog(msgspec.Struct, frozen=True, kw_only=True):
    """A pause after the load, with times counted from its own start."""

    length_s: float
    cards: list[CardLog] = []
    server_was_busy: bool = False


class PowerLog(msgspec.Struct, frozen=True, kw_only=True):
    gpus: tuple[str, ...] = ()
    gpu_count: int | None = None
    meter: str = "dcgm-exporter"
    is_simulated: bool = False
    cards: list[CardLog] = []  # All that the meter showed, the target's or not.
    failed_readings: int = 0
    failure: str = ""  # The last one.
    idle: IdleLog | None = None
