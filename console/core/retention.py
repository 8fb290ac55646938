"""What expires, and when. An app joins by listing its rules as `RULES` in a module named `expiry`."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from django.db import models

from benchmarks.errors import BadInput
from benchmarks.units import parse_number

_FOREVER = "forever"
_MOST_DAYS = 36_500
_BATCH_ROWS = 500

Rows = models.QuerySet[Any]


def delete_in_batches(rows: Rows, batch_rows: int = _BATCH_ROWS) -> Iterator[int]:
    """Each batch is a transaction of its own, so that no live job waits long to write."""
    while ids := list(rows.values_list("pk", flat=True)[:batch_rows]):
        rows.model._base_manager.filter(pk__in=ids).delete()
        yield len(ids)


@dataclass(frozen=True)
class Rule:
    name: str  # "events" is set by TAILTUNER_KEEP_EVENTS_DAYS.
    unit: str  # What `due` lists, in the plural.
    default_days: float | None  # None: forever, as for anything that a user stored.
    due: Callable[[datetime], list[Rows]]  # What is older than that, and has not expired yet.
    # After each short step, it yields how many of the rows that finished. It may be dropped there, and begun again.
    expire: Callable[[Rows], Iterator[int]] = delete_in_batches

    @property
    def variable(self) -> str:
        return f"TAILTUNER_KEEP_{self.name.upper()}_DAYS"

    @property
    def kept_for(self) -> timedelta | None:
        text = os.environ.get(self.variable, "").strip() or str(self.default_days or _FOREVER)
        if text.lower() == _FOREVER:
            return None
        if not 0 < (days := parse_number(text)) <= _MOST_DAYS:  # 0 often means forever, so it must not mean now.
            raise BadInput(f"{self.variable} is {text!r}. Give a number of days above 0, or the word {_FOREVER}.")
        return timedelta(days=days)
