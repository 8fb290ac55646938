"""The values that a study may try."""

import math
import re
from collections.abc import Iterable
from random import Random

import msgspec

from benchmarks.engines.base import Engine, split_assignment
from benchmarks.engines.knobs import LOAD_KNOBS, Knob, Value, format_value
from benchmarks.errors import BadInput, blaming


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

    @property
    def is_ordered(self) -> bool:
        return not any(isinstance(choice, str) for choice in self.choices)

    @property
    def lowest(self) -> float:
        return self._numbers[0]

    @property
    def highest(self) -> float:
        return self._numbers[-1]

    @property
    def _numbers(self) -> list[float]:
        return [choice for choice in self.choices if not isinstance(choice, str)] or [self.low, self.high]

    def position(self, number: float) -> float:
        """From 0 at the lowest value to 1 at the highest, by ratio, as most knobs act."""
        lowest, highest = self._scaled(self.lowest), self._scaled(self.highest)
        return (self._scaled(number) - lowest) / (highest - lowest or 1)

    def at(self, position: float) -> Value:
        scaled = self._scaled(self.lowest) + position * (self._scaled(self.highest) - self._scaled(self.lowest))
        return self.nearest(math.exp(scaled) - self._shift)

    def towards(self, here: float, there: float, share: float) -> Value:
        return self.at(share * self.position(there) + (1 - share) * self.position(here))

    def _scaled(self, number: float) -> float:
        return math.log(max(number + self._shift, 1e-9))

    @property
    def _shift(self) -> float:
        return 0 if self.lowest > 0 else 1 - self.lowest

    def draw(self, rng: Random) -> Value:
        return rng.choice(self.choices) if self.choices else self.at(rng.random())

    def at_most(self, number: float) -> float:
        """The highest allowed value that is no more than a number; the lowest if there is none."""
        if self.choices:
            return max((choice for choice in self._numbers if choice <= number * (1 + 1e-9)), default=self.lowest)
        inside = min(max(number, self.low), self.high)
        return math.floor(inside + 1e-6) if self.is_whole else float(self.nearest(inside))

    def beside(self, number: float, way: int) -> Value:
        """The next allowed value above (1) or below (-1) a number; the end of the range if there is none."""
        if self.choices:
            in_order = self._numbers[::way]
            return next((choice for choice in in_order if way * (choice - number) > 0), in_order[-1])
        return self.nearest(number + way * (1 if self.is_whole else (self.high - self.low) / 10))

    def rounded(self, value: Value) -> Value:
        return value if self.choices or isinstance(value, str) else self.nearest(value)

    def nearest(self, number: float) -> Value:
        """The allowed value nearest to a number."""
        if self.choices:
            return min(self._numbers, key=lambda choice: abs(choice - min(max(number, self.lowest), self.highest)))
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
    space = []
    for name, values in pairs:
        with blaming(f"space.{name}"):
            space.append(parse_dimension(engine.knob(name), values))
    return tuple(space)


def parse_dimension(knob: Knob, text: str) -> Dimension:
    if knob.kind in ("int", "float", "any") and (match := re.fullmatch(r"(.*?)\.\.(.*)", text)):
        low, high = knob.parse(match[1]), knob.parse(match[2])
        if isinstance(low, str) or isinstance(high, str):
            raise BadInput(f"The range {text} of {knob.name} is not of numbers. Give a list such as a,b,c instead.")
        if isinstance(high, float):
            low = float(low)
        if low > high:
            raise BadInput(f"The range {text} of {knob.name} is empty. Put the smaller value first.")
        return Dimension(name=knob.name, low=low, high=high)
    choices = list(dict.fromkeys(map(knob.parse, text.split(","))))
    has_text = any(isinstance(each, str) for each in choices)
    return Dimension(name=knob.name, choices=tuple(choices if has_text else sorted(choices)))
