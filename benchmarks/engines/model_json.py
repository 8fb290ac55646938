"""Knobs that live in a Triton model's model.json. A command carries them in a variable until it is launched."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from benchmarks.engines.command import Command
from benchmarks.engines.knobs import FlagKnob, Value
from benchmarks.errors import BadInput

CHANGES_VARIABLE = "MODEL_JSON_CHANGES"


@dataclass(frozen=True, kw_only=True)
class ModelJsonKnob(FlagKnob):
    """`flag` is the key in the file."""

    def write(self, command: Command, value: Any) -> Command:
        if not command.value_of("--model-repository"):
            raise BadInput(f"{self.name} is set in a model's model.json. Add --model-repository DIR to the command.")
        changes = _changes_in(command) | {self.flag: value}
        return replace(command, env=command.env | {CHANGES_VARIABLE: json.dumps(changes, sort_keys=True)})

    def read(self, command: Command) -> Value | None:
        return self._parsed(_changes_in(command).get(self.flag))


@dataclass(frozen=True, kw_only=True)
class ModelJsonWidthKnob(ModelJsonKnob):
    def read(self, command: Command) -> Value | None:
        changes = _changes_in(command)
        return (changes[self.flag] or {}).get("num_speculative_tokens", 0) if self.flag in changes else None

    def write(self, command: Command, value: Value) -> Command:
        return super().write(command, {"num_speculative_tokens": value} if value else None)


def with_changed_repository(command: Command) -> Command:
    """The script travels in the command, so that it works wherever the command runs. Triton's frontend has Python."""
    if CHANGES_VARIABLE not in command.env:
        return command
    script = Path(__file__).with_name("repository_copy.py").read_text()
    return replace(command, argv=("python3", "-c", script, *command.argv))


def _changes_in(command: Command) -> dict[str, Any]:
    try:
        return dict(json.loads(command.env.get(CHANGES_VARIABLE, "{}")))
    except (ValueError, TypeError):
        raise BadInput(f"{CHANGES_VARIABLE} is not a JSON object. Leave it out.", field="command") from None
