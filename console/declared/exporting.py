"""Writes the settings as a file."""

from typing import Any

import yaml

from console.declared.alerting import MONITORS, RECEIVERS
from console.declared.gateways import GATEWAYS
from console.declared.parsing import FILE_FORMAT, SECTIONS
from console.declared.requests import SLOS, WORKLOADS
from console.declared.schedules import SCHEDULES
from console.declared.sections import Secret
from console.declared.targets import TARGETS

BY_NAME = dict(zip(SECTIONS, (SLOS, WORKLOADS, TARGETS, GATEWAYS, MONITORS, SCHEDULES, RECEIVERS), strict=True))

_HEADING = "# Load with: tailtuner settings load FILE. Each *_env field names the variable that holds a secret.\n"


def export_yaml() -> str:
    sections = {name: entries for name, section in BY_NAME.items() if (entries := section.dumped())}
    values = _with_variables({"format": FILE_FORMAT, **sections}, taken=set())
    return _HEADING + yaml.safe_dump(values, sort_keys=False, allow_unicode=True, width=2**20)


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
