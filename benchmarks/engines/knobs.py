"""Knobs: their values, and how each kind is written into a command."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from typing import Any, ClassVar, Literal

import msgspec

from benchmarks.engines.command import Command
from benchmarks.errors import BadInput
from benchmarks.units import parse_number
from benchmarks.workloads.spec import MAX_CONCURRENCY, MAX_RATE_RPS

_ON_WORDS, _OFF_WORDS = ("true", "on", "yes", "1"), ("false", "off", "no", "0")

Value = int | float | str | bool
Knobs = dict[str, Value]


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
            if word.lower() in _ON_WORDS + _OFF_WORDS:
                return word.lower() in _ON_WORDS
            raise BadInput(f"{word!r} is not a value for {self.name}. Give on or off.")
        number = parse_number(word)
        if not self.low <= number <= self.high or (self.kind == "int" and not number.is_integer()):
            sort = "a whole number" if self.kind == "int" else "a number"
            span = f"of {self.low:g} or more" if self.high == 2**31 else f"from {self.low:g} to {self.high:g}"
            raise BadInput(f"{word!r} is not a value for {self.name}. Give {sort} {span}.")
        return int(number) if self.kind == "int" else number


@dataclass(frozen=True, kw_only=True)
class FlagKnob(Knob):
    flag: str
    cap_flag: str = ""  # Holds the engine below `flag`, so where a command has it, it is the knob's real value.
    is_declarable: bool = False  # Newer than the first release, whose users may have declared it themselves.
    overrides_config: ClassVar[bool] = True  # A flag added to the command sets it, whatever a --config file holds.

    @property
    def flags(self) -> tuple[str, ...]:
        """All that it reads or writes."""
        return (self.flag, self.cap_flag) if self.cap_flag else (self.flag,)

    def write(self, command: Command, value: Value) -> Command:
        if command.value_of(self.cap_flag) == str(value):
            return command
        return command.without(self.cap_flag).with_option(self.flag, str(value))

    def read(self, command: Command) -> Value | None:
        return self._parsed(command.value_of(self.cap_flag) or command.value_of(self.flag))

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

    @property
    def flags(self) -> tuple[str, ...]:
        return (self.flag, self._off_flag)

    def write(self, command: Command, value: Value) -> Command:
        return command.without(*self.flags, takes_value=False).plus(self.flag if value else self._off_flag)

    def read(self, command: Command) -> Value | None:
        given = [flag for flag, _, _ in command.options() if flag in self.flags]
        return given[-1] == self.flag if given else None


@dataclass(frozen=True, kw_only=True)
class BareFlagKnob(FlagKnob):
    """A switch with one flag, whose absence means the opposite."""

    kind: Literal["switch"] = "switch"
    turns_on: bool = True  # False for a flag such as --disable-radix-cache.
    overrides_config = False

    def write(self, command: Command, value: Value) -> Command:
        command = command.without(self.flag, takes_value=False)
        return command.plus(self.flag) if bool(value) == self.turns_on else command

    def read(self, command: Command) -> Value | None:
        return any(flag == self.flag for flag, _, _ in command.options()) == self.turns_on


@dataclass(frozen=True, kw_only=True)
class VariableKnob(FlagKnob):
    """`flag` is the variable's name."""

    def write(self, command: Command, value: Value) -> Command:
        text = str(int(value)) if isinstance(value, bool) else str(value)
        return msgspec.structs.replace(command, env=command.env | {self.flag: text})

    def read(self, command: Command) -> Value | None:
        return self._parsed(command.env.get(self.flag))


@dataclass(frozen=True, kw_only=True)
class WidthKnob(FlagKnob):
    """The width of speculative decoding, on an engine that has a flag for each setting."""

    family: tuple[str, ...]  # How the flags begin that a width of 0 removes.
    drafter_flags: tuple[str, ...] = ()  # One of them must say what drafts, unless the engine needs none.
    ngram: tuple[str, ...] = ()  # What to add to a command that has no drafter.
    ngram_flag: str = ""  # Holds the width instead, under that drafter.
    plus_one_flag: str = ""  # Counts the token that is sure, too.
    wants: tuple[tuple[str, str], ...] = ()  # Flags that must be given beside it, with their usual values.
    low: float = 0
    high: float = 64
    overrides_config = False

    @property
    def flags(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.flag, *self.drafter_flags, self.plus_one_flag, *dict(self.wants))))

    def write(self, command: Command, value: Value) -> Command:
        if not value:
            return command.without(*(flag for flag, _, _ in command.options() if flag.startswith(self.family)))
        if not self._has_drafter(command):
            if not self.ngram:
                raise BadInput(f"{self.name} needs a draft model. Add {self.drafter_flags[0]} to the command.")
            command = command.plus(*self.ngram)
        for flag, usual in self.wants:
            command = command.with_option(flag, command.value_of(flag) or usual)
        command = command.with_option(self._width_flag(command), str(value))
        return command.with_option(self.plus_one_flag, str(int(value) + 1)) if self.plus_one_flag else command

    def read(self, command: Command) -> Value | None:
        return self._parsed(command.value_of(self._width_flag(command))) if self._has_drafter(command) else 0

    def _has_drafter(self, command: Command) -> bool:
        return not self.drafter_flags or command.value_of(*self.drafter_flags) is not None

    def _width_flag(self, command: Command) -> str:
        return self.ngram_flag if self.ngram_flag and command.value_of(self.ngram[0]) == self.ngram[1] else self.flag


@dataclass(frozen=True, kw_only=True)
class JsonKeyKnob(FlagKnob):
    """`flag` is --flag.key. That would replace the whole of a JSON given to --flag, so the key goes inside one."""

    overrides_config = False

    @property
    def flags(self) -> tuple[str, ...]:
        return (self.flag.partition(".")[0],)

    def write(self, command: Command, value: Value) -> Command:
        stem, *path = self.flag.split(".")
        if command.value_of(stem) is None:
            return super().write(command, value)
        settings = _with_key(_json_settings(command, stem), path, _json_or_text(str(value)))
        return command.with_option(stem, json.dumps(settings, separators=(",", ":")))

    def read(self, command: Command) -> Value | None:
        stem, *path = self.flag.split(".")
        with suppress(BadInput, KeyError, TypeError):
            found: Any = reduce(getitem, path, _json_settings(command, stem))
            return self._parsed(json.dumps(found) if isinstance(found, bool) else found)
        return None


@dataclass(frozen=True, kw_only=True)
class SpeculationKnob(FlagKnob):
    """One key of vLLM's speculative settings, which a command can spell in four ways."""

    key: str
    flag: str = "--speculative-config"
    overrides_config = False

    _SHORTHANDS = {"--spec-method": "method", "--spec-model": "model", "--spec-tokens": "num_speculative_tokens"}
    _NGRAM = {"method": "ngram", "prompt_lookup_min": 2, "prompt_lookup_max": 4}

    @property
    def flags(self) -> tuple[str, ...]:
        return (self.flag, *self._SHORTHANDS)

    def write(self, command: Command, value: Value) -> Command:
        settings = self._settings(command)
        bare = command.without(*self.flags)
        if not value or (self.key == "method" and not settings):  # vLLM refuses a width of 0.
            return bare
        if self.key == "method" and value == "ngram" != settings.get("method"):
            settings.pop("model", None)
        settings = (settings or self._NGRAM) | {self.key: value}
        return bare.plus(self.flag, json.dumps(settings, separators=(",", ":")))

    def read(self, command: Command) -> Value | None:
        settings = self._settings(command)
        return self._parsed(settings.get(self.key)) if settings or self.kind == "text" else 0

    def _settings(self, command: Command) -> dict[str, Any]:
        settings = {name.replace("-", "_"): each for name, each in _json_settings(command, self.flag).items()}
        given = {self._SHORTHANDS[flag]: value for flag, value, _ in command.options() if flag in self._SHORTHANDS}
        return settings | {key: _json_or_text(value) for key, value in given.items()}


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


def _json_settings(command: Command, flag: str) -> dict[str, Any]:
    """As vLLM has it: keys that are given one by one replace the whole JSON, and so does a later JSON."""
    by_key: dict[str, Any] = {}
    for name, value, _ in command.options():
        if name.startswith(f"{flag}."):
            by_key = _with_key(by_key, name.split(".")[1:], _json_or_text(value))
    if by_key or (text := command.value_of(flag)) in (None, "", "None"):
        return by_key
    if Command((text or "",)).placeholders():
        raise BadInput(
            f"{flag} is kept secret, or is a variable, so it cannot be tuned. Write it out, and give any token or "
            "login in a variable before the program.",
            field="command",
        )
    if not isinstance(whole := _json_or_text(text), dict):
        raise BadInput(f"{flag} is not a JSON object. Put its JSON in single quotes.", field="command")
    return whole


def _with_key(settings: Any, path: list[str], value: Any) -> Any:
    known = settings if isinstance(settings, dict) else {}
    return known | {path[0]: _with_key(known.get(path[0]), path[1:], value)} if path else value


def _json_or_text(text: str | None) -> Any:
    try:
        return json.loads(text or "")
    except ValueError:
        return text
