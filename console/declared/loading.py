"""Makes the stored settings match a file: all of it, or none."""

from collections.abc import Mapping
from typing import Any

from django.db import transaction

from benchmarks.errors import BadInput
from console.accounts.roles import current_actor
from console.core.names import checked_name
from console.declared.exporting import BY_NAME
from console.declared.nodes import Node
from console.declared.parsing import Change, parse_file
from console.declared.sections import FileFinder, Secret, Surroundings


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
    file, around = parse_file(text), Surroundings(variables=secrets, find_file=find_file)
    with transaction.atomic():
        changes = [
            change
            for section in BY_NAME
            for name, node in file.children(section).items()
            if (change := _load_entry(section, name, node, around))
        ]
        for section in reversed(BY_NAME) if prune else ():
            if section in file:
                changes += _prune(section, file[section])
        if prune:  # What stays must not refer to what went.
            for section in ("gateways", "monitors", "schedules", "receivers"):
                for name, node in file.children(section).items():
                    _load_entry(section, name, node, around)
        transaction.set_rollback(dry_run)
    return changes


def _load_entry(section_name: str, name: str, node: Node, around: Surroundings) -> Change | None:
    with node.blamed():
        checked_name(name)
    section = BY_NAME[section_name]
    try:
        before = section.dumped(name).get(name)
    except BadInput:  # Its secrets are under a lost key, which loading them mends.
        before = {}
    with transaction.atomic(), node.blamed():
        section.load(name, node, around)
        after = section.dumped(name)[name]
        transaction.set_rollback(before == after)  # So that it leaves no trace, not even a new author.
    if before == after:
        return None
    return Change(
        action="added" if before is None else "changed",
        section=section_name,
        name=name,
        fields=_differences(before, after),
    )


def _prune(section_name: str, node: Node) -> list[Change]:
    section, changes = BY_NAME[section_name], []
    stored = section.rows().values_list(section.name_field, flat=True)
    for name in sorted(set(stored) - node.children().keys()):
        with node.blamed():
            section.remove(section.rows().get(**{section.name_field: name}))
        changes.append(Change(action="removed", section=section_name, name=name))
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
