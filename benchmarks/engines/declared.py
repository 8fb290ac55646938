"""Knobs that an admin declares: any other flag or environment variable."""

import re

from benchmarks.engines.command import normal_flag
from benchmarks.engines.knobs import BareFlagKnob, FlagKnob, VariableKnob
from benchmarks.errors import BadInput

_DECLARATION = re.compile(
    r"([a-z][a-z0-9_]*)\s*=\s*(--[A-Za-z][\w.-]*|env:[A-Za-z_]\w*)((?:\s+(?:switch|changes-output))*)"
)
_SET_BY_LAUNCHER = ("--host", "--hostname", "--port", "--openai-port", "--uds", "--api-key")


def parse_declaration(text: str) -> FlagKnob:
    match = _DECLARATION.fullmatch(text.strip())
    if not match:
        raise BadInput(
            f"{text!r} does not declare a knob. Write NAME=--flag or NAME=env:VARIABLE, then 'switch' if it is on or "
            "off, and 'changes-output' if it can change what the model says.",
            field="declared_knobs",
        )
    name, where, traits = match[1], match[2], match[3].split()
    flag = where.removeprefix("env:") if where.startswith("env:") else normal_flag(where)
    if flag in _SET_BY_LAUNCHER:
        raise BadInput(f"tailtuner sets {flag} itself, so it cannot be a knob.", field="declared_knobs")
    is_switch = "switch" in traits
    knob_class = VariableKnob if where.startswith("env:") else BareFlagKnob if is_switch else FlagKnob
    kind = "switch" if is_switch else "any"
    return knob_class(name=name, flag=flag, kind=kind, changes_output="changes-output" in traits)  # type: ignore[arg-type]
