"""The values that a study may try."""

import re
from collections.abc import Iterable

import msgspec

from benchmarks.engines.base import Engine, split_assignment
from benchmarks.engines.knobs import LOAD_KNOBS, Knob, Value, format_value
from benchmarks.errors import BadInput


class Dimension(msgspec.Struct, frozen=True, kw_only=True):
    """One knob's range from `low` to `high`, or else its `choices`."""

    name: str
    low: int | float = 0
    high: int | float = 0
    choices: tuple[Value, ...] = ()

    @property
    def is_load(self) -> bool:
        return self.name in LOAD_KNOBS

    @property
    def is_whole(self) -> bool:
        return isinstance(self.low, int)

    def nearest(self, number: float) -> Value:
        """The allowed value nearest to a number."""
        if self.choices:
            return min(self.choices, key=lambda choice: 0 if isinstance(choice, str) else abs(choice - number))
        inside = min(max(number, self.low), self.high)
        return round(inside) if self.is_whole else min(max(float(f"{inside:.3g}"), self.low), self.high)

    def spread(self, count: int, *, geometric: bool) -> list[Value]:
        """Up to `count` values from end to end of a range; or all the choices."""
        if self.choices:
            return list(self.choices)
        shares = (step / max(count - 1, 1) for step in range(count))
        if geometric and self.low > 0:
            return list(dict.fromkeys(self.nearest(self.low * (self.high / self.low) ** share) for share in shares))
        return list(dict.fromkeys(self.nearest(self.low + (self.high - self.low) * share) for share in shares))

    def __contains__(self, value: Value) -> bool:
        if self.choices:
            return value in self.choices
        return not isinstance(value, str) and self.low <= value <= self.high

    @property
    def values_text(self) -> str:
        return ",".join(map(format_value, self.choices)) or f"{format_value(self.low)}..{format_value(self.high)}"

    def __str__(self) -> str:
        return f"{self.name}={self.values_text}"


Space = tuple[Dimension, ...]


def parse_space(specs: Iterable[str], engine: Engine) -> Space:
    pairs = [split_assignment(spec, example="max_num_seqs=4..64 or spec_width=0,4,8") for spec in specs]
    names = [name for name, _ in pairs]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise BadInput(f"The knob {repeated} is given twice. Give each knob once.")
    return tuple(parse_dimension(engine.knob(name), values) for name, values in pairs)


def parse_dimension(knob: Knob, text: str) -> Dimension:
    if knob.kind in ("int", "float") and (match := re.fullmatch(r"(.*?)\.\.(.*)", text)):
        low, high = knob.parse(match[1]), knob.parse(match[2])
        assert not isinstance(low, str)
        assert not isinstance(high, str)
        if low > high:
            raise BadInput(f"The range {text} of {knob.name} is empty. Put the smaller value first.")
        return Dimension(name=knob.name, low=low, high=high)
    choices = list(dict.fromkeys(map(knob.parse, text.split(","))))
    return Dimension(name=knob.name, choices=tuple(choices if knob.kind == "text" else sorted(choices)))
