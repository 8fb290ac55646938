"""A launcher's settings as flat values, under the names that the flags, the form and the settings file share."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from benchmarks.errors import BadInput
from benchmarks.launchers.settings import Docker, LauncherSettings, parse_deployment, parse_destination

# For each part: from a flat name to the part's own.
_DETAILS = {
    "ssh": {"ssh_host_key": "host_key", "ssh_direct": "direct"},
    "docker": {"docker_gpus": "gpus", "docker_shm_size": "shm_size", "docker_cache": "cache"},
    "kubernetes": {
        "kubernetes_url": "url",
        "kubernetes_container": "container",
        "kubernetes_context": "context",
        "gitops": "gitops",
    },
}
NAMES_BY_PART = {part: [part, *details] for part, details in _DETAILS.items()}
LAUNCHER_NAMES = [name for names in NAMES_BY_PART.values() for name in names]


def launcher_from(values: Mapping[str, Any]) -> LauncherSettings:
    """A value that is absent, None or False has its default. `set_access` checks the result."""
    readers = {
        "ssh": parse_destination,
        "docker": lambda image: Docker(image=image.strip()),
        "kubernetes": lambda name: parse_deployment(name, url=""),
    }
    parts: dict[str, Any] = {}
    for part, details in _DETAILS.items():
        given = {name: values[name] for name in details if values.get(name) not in (None, False)}
        if values.get(part) is not None:
            parts[part] = replace(readers[part](values[part]), **{details[name]: given[name] for name in given})
        elif given:
            name = min(given)
            raise BadInput(f"{name.replace('_', '-')} has no meaning without {part}. Give that too.", field=name)
    return LauncherSettings(**parts)


def flat_values(launcher: LauncherSettings) -> dict[str, Any]:
    """Those that are not defaults."""
    values: dict[str, Any] = {}
    for part, details in _DETAILS.items():
        if settings := getattr(launcher, part):
            values[part], own = settings.image if part == "docker" else str(settings), launcher.stored()[part]
            values |= {name: own[field] for name, field in details.items() if field in own}
    return values
