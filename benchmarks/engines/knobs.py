"""Knobs: their values, and how each kind is written into a command."""

import math
import re
from dataclasses import dataclass
from typing import Literal

import msgspec

from benchmarks.engines.command import Command
from benchmarks.errors import BadInput
from benchmarks.workloads.spec import MAX_CONCURRENCY, MAX_RATE_RPS

Value = int | float | str | bool
Knobs = dict[str, Value]

_SWITCH_WORDS = {
    "true": True,
    "on": True,
    "yes": True,
    "1": True,
    "false": False,
    "off": False,
    "no": False,
    "0": False,
}


@dataclass(frozen=True, kw_only=True)
class Knob:
    """A load knob. Its subclasses are the engine knobs."""

    name: str
    kind: Literal["int", "float", "switch", "text", "any"] = "int"
    low: float = 1
    high: float = 2**31
    changes_output: bool = False

    def parse(self, text: object) -> Value:
        word = str(text).strip()
        if self.kind == "any" and (match := re.fullmatch(r"-?\d{1,15}(\.\d+)?", word)):
            return float(word) if match[1] else int(word)
        if self.kind in ("text", "any"):
            if word and word.isprintable() and not word.startswith(("-", "$")):
                return word
            raise BadInput(f"{word!r} is not a value for {self.name}. Give text that does not start with - or $.")
        if self.kind == "switch":
            if word.lower() in _SWITCH_WORDS:
                return _SWITCH_WORDS[word.lower()]
            raise BadInput(f"{word!r} is not a value for {self.name}. Give on or off.")
        try:
            number = float(word)
        except ValueError:
            number = math.nan
        if not self.low <= number <= self.high or (self.kind == "int" and not number.is_integer()):
            sort = "a whole number" if self.kind == "int" else "a number"
            span = f"of {self.low:g} or more" if self.high == 2**31 else f"from {self.low:g} to {self.high:g}"
            raise BadInput(f"{word!r} is not a value for {self.name}. Give {sort} {span}.")
        return int(number) if self.kind == "int" else number


@dataclass(frozen=True, kw_only=True)
class FlagKnob(Knob):
    flag: str
    aliases: tuple[str, ...] = ()

    def write(self, command: Command, value: Value) -> Command:
        return command.without(*self.aliases).with_option(self.flag, str(value))

    def read(self, command: Command) -> Value | None:
        return self._parsed(command.value_of(self.flag, *self.aliases))

    def _parsed(self, text: object) -> Value | None:
        try:
            return None if text is None else self.parse(text)
        except BadInput:  # Such as vLLM's "8k": the engine understands it, and we leave it alone.
            return None


@dataclass(frozen=True, kw_only=True)
class SwitchKnob(FlagKnob):
    kind: Literal["switch"] = "switch"

    @property
    def _off_flag(self) -> str:
        return "--no-" + self.flag.removeprefix("--")

    def write(self, command: Command, value: Value) -> Command:
        return command.without(self.flag, self._off_flag, takes_value=False).plus(
            self.flag if value else self._off_flag
        )

    def read(self, command: Command) -> Value | None:
        given = [flag for flag, _, _ in command.options() if flag in (self.flag, self._off_flag)]
        return given[-1] == self.flag if given else None


@dataclass(frozen=True, kw_only=True)
class OffSwitchKnob(FlagKnob):
    """On unless its flag is there."""

    kind: Literal["switch"] = "switch"

    def write(self, command: Command, value: Value) -> Command:
        return command.without(self.flag, takes_value=False).plus(*[self.flag] * (not value))

    def read(self, command: Command) -> Value | None:
        return all(flag != self.flag for flag, _, _ in command.options())


@dataclass(frozen=True, kw_only=True)
class VariableKnob(FlagKnob):
    """`flag` is the variable's name."""

    def write(self, command: Command, value: Value) -> Command:
        text = str(int(value)) if isinstance(value, bool) else str(value)
        return msgspec.structs.replace(command, env=command.env | {self.flag: text})

    def read(self, command: Command) -> Value | None:
        return self._parsed(command.env.get(self.flag))


@dataclass(frozen=True, kw_only=True)
class BareFlagKnob(FlagKnob):
    """On when the flag is there, and off when it is not."""

    def write(self, command: Command, value: Value) -> Command:
        return command.without(self.flag, takes_value=False).plus(*[self.flag] * bool(value))

    def read(self, command: Command) -> Value | None:
        return any(flag == self.flag for flag, _, _ in command.options())


LOAD_KNOBS = {
    "concurrency": Knob(name="concurrency", high=MAX_CONCURRENCY),
    "rate": Knob(name="rate", kind="float", low=0.001, high=MAX_RATE_RPS),
}


def engine_part(knobs: Knobs) -> Knobs:
    return {name: value for name, value in knobs.items() if name not in LOAD_KNOBS}


def format_value(value: Value | None) -> str:
    if value is None:
        return "default"
    if isinstance(value, bool):
        return "on" if value else "off"
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def format_knobs(knobs: Knobs) -> str:
    return ", ".join(f"{name} {format_value(value)}" for name, value in knobs.items())
