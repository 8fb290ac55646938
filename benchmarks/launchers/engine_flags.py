"""Asks the installed engine which flags it has, so that no restart is spent on one that it lacks."""

import re
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import PurePath

from benchmarks.engines.base import Engine
from benchmarks.engines.command import Command
from benchmarks.errors import BadInput, Stopped
from benchmarks.launchers.supervisor import Supervised

HELP_TIMEOUT_S = 45.0
_FEWEST_FLAGS = 10  # A shorter help is an overview, or a stand-in's.


def installed_flags(
    engine: Engine, argv: list[str], env: Mapping[str, str], should_stop: Callable[[], bool]
) -> set[str] | None:
    """None when it cannot be told."""
    if not (asking := help_command(engine, argv)):
        return None
    with tempfile.TemporaryFile() as output:
        process = Supervised(asking, env=env, log=output)
        try:
            give_up_at = time.monotonic() + HELP_TIMEOUT_S
            while (status := process.exit_status) is None and time.monotonic() < give_up_at:
                if should_stop():
                    raise Stopped
                time.sleep(0.05)
        finally:
            process.end()
        output.seek(0)
        return flags_in_help(engine, output.read().decode(errors="replace")) if status == 0 else None


def help_command(engine: Engine, argv: list[str]) -> list[str] | None:
    """None for a wrapper script, which might start a server instead of printing help."""
    end = next((place for place, word in enumerate(argv) if PurePath(word).name in engine.programs), None)
    subcommand = list(engine.help_arguments[:-1])
    if end is None or argv[end + 1 : end + 1 + len(subcommand)] != subcommand:
        return None
    return [*argv[: end + 1], *engine.help_arguments]


def flags_in_help(engine: Engine, text: str) -> set[str] | None:
    flags = set(re.findall(r"(?<![\w-])--[a-z][a-z0-9-]*", text))
    return flags if engine.port_flag in flags and len(flags) >= _FEWEST_FLAGS else None


def require_flags(engine: Engine, command: Command, names: list[str], installed: Callable[[], set[str] | None]) -> None:
    engine.require_settable(command, names)
    command = engine.in_full(command)
    knobs = [knob for knob in engine.knobs if knob.name in names and knob.flag.startswith("--")]
    unproven = [knob for knob in knobs if not command.has(knob.flag)]
    flags = installed() if unproven else None
    if lacking := next((knob for knob in unproven if flags and knob.flag.partition(".")[0] not in flags), None):
        raise BadInput(
            f"The installed {engine.name} has no flag {lacking.flag}. "
            f"Leave the knob {lacking.name} out, or use a release that has it."
        )
