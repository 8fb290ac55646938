"""The speculative width of an engine that spreads speculation over several flags."""

from dataclasses import dataclass

from benchmarks.engines.command import Command
from benchmarks.engines.knobs import FlagKnob, Value
from benchmarks.errors import BadInput


@dataclass(frozen=True, kw_only=True)
class WidthKnob(FlagKnob):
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
