"""A gateway's policies as people type them. It needs no Django, since the command uses it too."""

from collections.abc import Iterable
from typing import Any

from benchmarks.engines.base import split_assignment
from console.whatif.policies import parse_policy
from tuner.policies.settings import Policies


def parse_chosen(assignments: Iterable[str]) -> dict[str, Any]:
    """Unlike a simulation, a gateway has some policies on by default, so any can be set to off."""
    pairs = (split_assignment(text, example="limit=64") for text in assignments)
    return {
        name: False if text.lower() == "off" and name in Policies.__struct_fields__ else parse_policy(name, text)
        for name, text in pairs
    }
