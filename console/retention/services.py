"""Applies the rules."""

import math
import time

from django.utils import timezone

from console.retention.rules import Rows, Rule


def count_due(rule: Rule) -> int:
    return sum(rows.count() for rows in _due(rule))


def expire(rule: Rule, *, within_s: float = math.inf) -> int:
    """Gives how many expired. What there is no time for is left to the next call."""
    stop_at, expired = time.monotonic() + within_s, 0
    for rows in _due(rule):
        for finished in rule.expire(rows):
            expired += finished
            if time.monotonic() >= stop_at:
                return expired
    return expired


def _due(rule: Rule) -> list[Rows]:
    return rule.due(timezone.now() - kept_for) if (kept_for := rule.kept_for) else []
