from collections.abc import Callable
from typing import Any, TypeVar, cast

import msgspec
from django.db import models

from benchmarks.errors import BadInput
from console.core.database import fields

Row = TypeVar("Row", bound=models.Model)
Value = TypeVar("Value")


def finder(model: type[Row], by: str, if_missing: str) -> Callable[[Any], Row]:
    """A function that gives the row which a user names. `if_missing` has a place for what they wrote."""

    def find(key: Any) -> Row:
        if row := model._default_manager.filter(**{by: key}).first():
            return row
        raise BadInput(if_missing.format(key))

    return find


def snapshot(column: str, kind: type[Value]) -> Value:
    """A property that reads a JSON column as the value which was stored in it."""
    return cast(Value, property(lambda row: msgspec.convert(getattr(row, column), kind)))


class Numbered(models.Model):
    """A row that people know by its number, such as Alert 3. The newest comes first."""

    class Meta:
        abstract = True
        ordering = ["-pk"]

    def __str__(self) -> str:
        return f"{type(self).__name__} {self.pk}"


class KeyFingerprint(models.Model):
    """The one row that tells which secret key the processes on this database share."""

    value = fields.CharField(max_length=64)
