"""Asks the installed engine which flags it has, so that no restart is spent on one that it lacks."""

import re
import tempfile
from collections.abc import Callable, Mapping
from pathlib import PurePath

from benchmarks.deadlines import polling
from benchmarks.engines.base import Engine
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
            for _ in polling(should_stop, pause_s=0.05, timeout_s=HELP_TIMEOUT_S):
                if (status := process.exit_status) is not None:
                    break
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
