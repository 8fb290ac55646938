"""The scenario files that ship."""

import functools
from pathlib import Path

from django.conf import settings

from benchmarks.errors import BadInput
from tuner.experiments.file import parse_experiment


@functools.cache  # Checking them all takes longer than the rest of the list page.
def shipped_scenarios() -> list[dict[str, str]]:
    experiments = {name: parse_experiment(shipped_text(name)) for name in shipped_paths()}
    return [{"name": name, "title": each.title, "about": each.about} for name, each in experiments.items()]


def shipped_text(name: str) -> str:
    if path := shipped_paths().get(name):
        return path.read_text(encoding="utf-8")
    raise BadInput(f"There is no scenario {name!r}. Use one of: {', '.join(shipped_paths())}.")


def shipped_paths() -> dict[str, Path]:
    return {path.stem: path for path in sorted(settings.SCENARIOS_FOLDER.glob("*.toml"), key=lambda path: path.stem)}
