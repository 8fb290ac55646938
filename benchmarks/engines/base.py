"""What tailtuner knows of an engine."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from benchmarks.engines.command import Command
from benchmarks.engines.declared import parse_declaration
from benchmarks.engines.knobs import LOAD_KNOBS, FlagKnob, Knob, Knobs
from benchmarks.errors import BadInput


@dataclass(frozen=True, kw_only=True)
class Engine:
    name: str
    knobs: tuple[FlagKnob, ...]  # In the order in which they are written.
    health_path: str
    api_key_variable: str
    programs: tuple[str, ...]  # Those known to print every flag for `help_arguments`.
    help_arguments: tuple[str, ...]

    def with_declared(self, declarations: Iterable[str]) -> "Engine":
        knobs = (*self.knobs, *map(parse_declaration, declarations))
        taken = [*LOAD_KNOBS, *(knob.name for knob in knobs), *dict.fromkeys(knob.flag for knob in self.knobs)]
        taken += [knob.flag for knob in knobs[len(self.knobs) :]]
        if repeated := next((name for name in taken if taken.count(name) > 1), None):
            raise BadInput(f"{repeated} is a knob already. Declare only new ones.", field="declared_knobs")
        return replace(self, knobs=knobs)

    def knob(self, name: str) -> Knob:
        known = LOAD_KNOBS | {knob.name: knob for knob in self.knobs}
        if name not in known:
            raise BadInput(
                f"{self.name} has no knob called {name!r}. Use one of {', '.join(known)}, or declare it as a knob."
            )
        return known[name]

    def parse_assignments(self, assignments: Iterable[str]) -> Knobs:
        pairs = (split_assignment(text, example="max_num_seqs=64") for text in assignments)
        return {name: self.knob(name).parse(value) for name, value in pairs}

    def apply(self, command: Command, knobs: Knobs) -> Command:
        for knob in self.knobs:
            if knob.name in knobs:
                command = knob.write(command, knobs[knob.name])
        return command

    def knobs_in(self, command: Command) -> Knobs:
        return {knob.name: value for knob in self.knobs if (value := knob.read(command)) is not None}


def split_assignment(text: str, *, example: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise BadInput(f"{text!r} has no value. Write it like {example}.")
    return name.strip().lstrip("-").replace("-", "_").lower(), value.strip()
