"""Token counts, numbers of turns and think times, fixed or drawn from a distribution."""

import contextlib
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from random import Random
from typing import Literal

from benchmarks.errors import BadInput
from benchmarks.units import DAY_S, parse_duration_s

MAX_TOKENS = 2_000_000
MAX_TURNS = 1000
Z_99 = 2.3263  # The 99th percentile of a standard normal distribution.


@dataclass(frozen=True, slots=True)
class Lengths:
    kind: Literal["uniform", "lognormal"]
    first: int  # The shortest of a uniform range; the median of a lognormal.
    longest: int  # A lognormal is cut at its 99th percentile, so that every request is known to fit the context.

    def drawn(self, rng: Random) -> Iterator[int]:
        first, longest = self.first, self.longest
        while first == longest:
            yield first
        while self.kind == "uniform":
            yield rng.randrange(first, longest + 1)
        middle, sigma = math.log(first), math.log(longest / first) / Z_99
        while True:
            tokens = round(math.exp(rng.normalvariate(middle, sigma)))
            yield longest if tokens > longest else tokens or 1

    @property
    def typical(self) -> int:
        return (self.first + self.longest) // 2 if self.kind == "uniform" else self.first


def parse_lengths(text: str, *, field: str) -> Lengths:
    compact = "".join(text.lower().split())
    if match := re.fullmatch(r"(\d{1,9})(?:\.\.(\d{1,9}))?", compact):
        lengths = Lengths("uniform", int(match[1]), int(match[2] or match[1]))
    elif match := re.fullmatch(r"lognormal:(\d{1,9}),(\d{1,9})", compact):
        lengths = Lengths("lognormal", int(match[1]), int(match[2]))
    else:
        raise BadInput(
            f"{text!r} is not a length in tokens. Write a count (256), a range (64..512), "
            "or lognormal:MEDIAN,LONGEST (lognormal:300,2000).",
            field=field,
        )
    if not 1 <= lengths.first <= lengths.longest <= MAX_TOKENS:
        raise BadInput(f"{text!r} is out of range. Use 1 to {MAX_TOKENS:,} tokens, the smaller first.", field=field)
    return lengths


def parse_turns(text: str) -> Lengths:
    match = re.fullmatch(r"(\d{1,9})(?:\.\.(\d{1,9}))?", "".join(text.split()))
    if not (match and 1 <= int(match[1]) <= int(match[2] or match[1]) <= MAX_TURNS):
        message = f"{text!r} is not a number of turns. Write a count (4) or a range (2..8), from 1 to {MAX_TURNS:,}."
        raise BadInput(message, field="turns")
    return Lengths("uniform", int(match[1]), int(match[2] or match[1]))


def parse_think_ms(text: str) -> Lengths:
    is_lognormal = text.startswith("lognormal:")
    with contextlib.suppress(BadInput):
        parts = text.removeprefix("lognormal:").split("," if is_lognormal else "..", 1)
        first, longest = (round(1000 * parse_duration_s(each)) for each in (parts[0], parts[-1]))
        if is_lognormal <= first <= longest <= 1000 * DAY_S:
            return Lengths("lognormal" if is_lognormal else "uniform", first, longest)
    raise BadInput(
        f"{text!r} is not a think time of up to a day. Write a duration (2s), a range (1s..5s), "
        "or lognormal:MEDIAN,LONGEST (lognormal:10s,1m).",
        field="think_time",
    )
