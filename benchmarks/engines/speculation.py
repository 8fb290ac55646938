"""The knobs of speculative decoding, each of which reaches into several flags."""

import json
from dataclasses import dataclass
from typing import Any

from benchmarks.engines.command import Command
from benchmarks.engines.knobs import FlagKnob, Value
from benchmarks.errors import BadInput


@dataclass(frozen=True, kw_only=True)
class WidthKnob(FlagKnob):
    """The width, on an engine that has a flag for each setting."""

    family: tuple[str, ...]  # How the flags begin that a width of 0 removes.
    drafter_flags: tuple[str, ...] = ()  # One of them must say what drafts, unless the engine needs none.
    ngram: tuple[str, ...] = ()  # What to add to a command that has no drafter.
    ngram_flag: str = ""  # Holds the width instead, under that drafter.
    plus_one_flag: str = ""  # Counts the token that is sure, too.
    wants: tuple[tuple[str, str], ...] = ()  # Flags that must be given beside it, with their usual values.
    low: float = 0
    high: float = 64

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
class SpeculationKnob(FlagKnob):
    """One key of vLLM's speculative settings, which a command can spell in four ways."""

    key: str
    flag: str = "--speculative-config"

    _SHORTHANDS = {"--spec-method": "method", "--spec-model": "model", "--spec-tokens": "num_speculative_tokens"}
    _NGRAM = {"method": "ngram", "prompt_lookup_min": 2, "prompt_lookup_max": 4}

    def write(self, command: Command, value: Value) -> Command:
        settings = self._settings(command)
        bare = command.without(self.flag, "-sc", *self._SHORTHANDS)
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
        settings: dict[str, Any] = {}
        for flag, value, _ in command.options():
            stem, _, key = flag.partition(".")
            if stem in (self.flag, "-sc") and not key:
                whole = _json_or_text(value)
                if Command((value or "",)).placeholders():
                    raise BadInput(
                        f"{stem} is kept secret, so it cannot be tuned. Give its token or login in a variable before "
                        "the program, and write the rest out.",
                        field="command",
                    )
                if not isinstance(whole, dict):
                    raise BadInput(f"{stem} is not a JSON object. Put its JSON in single quotes.", field="command")
                settings |= {name.replace("-", "_"): each for name, each in whole.items()}
            elif stem in (self.flag, "-sc") or stem in self._SHORTHANDS:
                settings[self._SHORTHANDS.get(stem, key.replace("-", "_"))] = _json_or_text(value)
        return settings


def _json_or_text(text: str | None) -> Any:
    try:
        return json.loads(text or "")
    except ValueError:
        return text
