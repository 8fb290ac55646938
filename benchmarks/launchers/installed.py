"""Asks the installed engine which flags it has, so that no restart is spent on one that it lacks."""

import re
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import PurePath

from benchmarks.engines.base import Engine
from benchmarks.errors import Stopped
from benchmarks.launchers.supervised import Supervised

_HELP_TIMEOUT_S = 45.0
_FEWEST_FLAGS = 10  # A shorter help is an overview, or a stand-in's.


def installed_flags(
    engine: Engine, argv: list[str], env: Mapping[str, str], should_stop: Callable[[], bool]
) -> set[str] | None:
    """None when it cannot be told: a wrapper script might start a server instead of printing help."""
    end = next((place for place, word in enumerate(argv) if PurePath(word).name in engine.programs), None)
    subcommand = list(engine.help_arguments[:-1])
    if end is None or argv[end + 1 : end + 1 + len(subcommand)] != subcommand:
        return None
    with tempfile.TemporaryFile() as output:
        process = Supervised([*argv[: end + 1], *engine.help_arguments], env=env, log=output)
        try:
            give_up_at = time.monotonic() + _HELP_TIMEOUT_S
            while (status := process.exit_status) is None and time.monotonic() < give_up_at:
                if should_stop():
                    raise Stopped
                time.sleep(0.05)
        finally:
            process.end()
        output.seek(0)
        flags = set(re.findall(r"(?<![\w-])--[a-z][a-z0-9-]*", output.read().decode(errors="replace")))
    return flags if status == 0 and engine.port_flag in flags and len(flags) >= _FEWEST_FLAGS else None
