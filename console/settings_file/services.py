"""Exports the settings as a file, and makes them match one: all of it, or none."""

from collections.abc import Mapping
from typing import Any

import msgspec
import yaml
from django.db import transaction

from benchmarks.errors import BadInput
from console.accounts.roles import current_actor
from console.core.names import checked_name
from console.core.removal import removal_warnings
from console.settings_file.alerts import MONITORS, RECEIVERS
from console.settings_file.gateways import GATEWAYS
from console.settings_file.parsing import SettingsFile
from console.settings_file.schedules import SCHEDULES
from console.settings_file.schema import ENTRIES, FILE_FORMAT
from console.settings_file.sections import FileFinder, Secret, Surroundings
from console.settings_file.targets import TARGETS
from console.settings_file.workloads import SLOS, WORKLOADS

BY_NAME = dict(zip(ENTRIES, (SLOS, WORKLOADS, TARGETS, GATEWAYS, MONITORS, SCHEDULES, RECEIVERS), strict=True))

_HEADING = "# Load with: tailtuner settings load FILE. Each *_env field names the variable that holds a secret.\n"


class Change(msgspec.Struct, frozen=True, kw_only=True):
    action: str  # "added", "changed" or "removed".
    section: str
    name: str
    fields: dict[str, tuple[object, object]] = {}  # From, and to. A secret's values are hidden.
    warnings: list[str] = []  # What else a removal breaks.


def export_yaml() -> str:
    sections = {name: entries for name, section in BY_NAME.items() if (entries := section.dumped())}
    values = _with_variables({"format": FILE_FORMAT, **sections}, taken=set())
    return _HEADING + yaml.safe_dump(values, sort_keys=False, allow_unicode=True, width=2**20)


def load_yaml(
    text: str,
    *,
    secrets: Mapping[str, str],
    dry_run: bool = False,
    prune: bool = False,
    find_file: FileFinder | None = None,
) -> list[Change]:
    """A dry run does it all and takes it back, so it finds every error that loading would.

    With `prune`, entries that a section of the file lacks are removed. `find_file` gives the files that it names.
    """
    if not current_actor().is_admin:
        raise BadInput("A settings file can hold launch commands and credentials, so only an admin may load one.")
    file, around = SettingsFile(text), Surroundings(variables=secrets, find_file=find_file)
    with transaction.atomic():
        changes = [
            change
            for section in BY_NAME
            for name in file.sections.get(section, {})
            if (change := _load_entry(file, section, name, around))
        ]
        for section in reversed(BY_NAME) if prune else ():
            if section in file.sections:
                changes += _prune(file, section)
        if prune:  # What stays must not refer to what went.
            for section in ("gateways", "monitors", "schedules", "receivers"):
                for name in file.sections.get(section, {}):
                    _load_entry(file, section, name, around)
        transaction.set_rollback(dry_run)
    return changes


def _with_variables(value: Any, *, taken: set[str]) -> Any:
    if isinstance(value, Secret):
        name = value.variable
        while name in taken:  # Two targets' names can differ only in what a variable's name cannot hold.
            name += "_2"
        taken.add(name)
        return name
    if isinstance(value, dict):
        return {key: _with_variables(each, taken=taken) for key, each in value.items()}
    return list(value) if isinstance(value, list | tuple) else value


def _load_entry(file: SettingsFile, section_name: str, name: str, around: Surroundings) -> Change | None:
    path = f"{section_name}.{name}"
    with file.blamed(path):
        checked_name(name)
    section = BY_NAME[section_name]
    try:
        before = section.dumped(name).get(name)
    except BadInput:  # Its secrets are under a lost key, which loading them mends.
        before = {}
    with transaction.atomic(), file.blamed(path):
        section.load(name, file.sections[section_name][name], around)
        after = section.dumped(name)[name]
        transaction.set_rollback(before == after)  # So that it leaves no trace, not even a new author.
    if before == after:
        return None
    action = "added" if before is None else "changed"
    return Change(action=action, section=section_name, name=name, fields=_differences(before, after))


def _prune(file: SettingsFile, section_name: str) -> list[Change]:
    section, changes = BY_NAME[section_name], []
    stored = section.rows.values_list(section.name_field, flat=True)
    for name in sorted(set(stored) - file.sections[section_name].keys()):
        row = section.rows.get(**{section.name_field: name})
        changes.append(Change(action="removed", section=section_name, name=name, warnings=removal_warnings(row)))
        with file.blamed(section_name):
            section.remove(row)
    return changes


def _differences(before: Any, after: Any) -> dict[str, tuple[object, object]]:
    old, new = _flat(before), _flat(after)
    changed = (name for name in dict.fromkeys([*new, *old]) if old.get(name) != new.get(name))
    return {name: (_shown(old.get(name), "(a secret)"), _shown(new.get(name), "(a new secret)")) for name in changed}


def _flat(value: Any, path: str = "") -> dict[str, Any]:
    if not isinstance(value, dict):
        return {} if value is None else {path or "objectives": value}
    return {
        name: each for key, child in value.items() for name, each in _flat(child, f"{path}.{key}".lstrip(".")).items()
    }


def _shown(value: Any, instead_of_secret: str) -> Any:
    return instead_of_secret if isinstance(value, Secret) else value
