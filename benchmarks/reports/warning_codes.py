"""Asks a finished report about its warnings. It is apart from `warnings`, so that its callers need no NumPy."""

from collections.abc import Mapping
from typing import Any


def warns(report: Mapping[str, Any] | None, *codes: str) -> bool:
    """Whether it has any of these."""
    return any(warning["code"] in codes for warning in (report or {}).get("warnings", ()))
