"""Asks a finished report about its warnings. It is apart from `warnings`, so that its callers need no NumPy."""

from collections.abc import Mapping
from typing import Any

_DOUBTFUL = ("client_limited", "stopped_early")
_SKEWED = ("short_replies", "outside_measured_range", "poor_fit", "true_lengths", "degraded")


def warns(report: Mapping[str, Any] | None, *codes: str) -> bool:
    """Whether it has any of these."""
    return any(warning["code"] in codes for warning in (report or {}).get("warnings", ()))


def is_doubtful(report: Mapping[str, Any] | None) -> bool:
    """Its figures may describe the load generator, or a part of the run, and so compare with no other's."""
    return warns(report, *_DOUBTFUL)


def comparison_caveats(report: Mapping[str, Any]) -> list[str]:
    """The messages of the warnings that could alone explain a difference from another report."""
    return [warning["message"] for warning in report["warnings"] if warning["code"] in (*_DOUBTFUL, *_SKEWED)]
