"""Fields that hold the same values on SQLite and PostgreSQL. Servers and people send values that one of the two
refuses, and a run must not be lost to that."""

import json
import math
import re
from collections.abc import Callable
from typing import Any

from django.db import models
from django.db.models.fields.json import KeyTransform

_UNSTORABLE_CHARACTER = re.compile("[\0\ud800-\udfff]")
_HINTS_IN_JSON = ("NaN", "Infinity", "\\u0000", "\\ud")


class CharField(models.CharField):
    """Forms keep to `max_length`. A server's names and a file's do not, so the column has no limit."""

    def db_type(self, connection: Any) -> str:
        return "varchar"


class JSONField(models.JSONField):
    """PostgreSQL's jsonb sorts keys, and the order of knobs, findings and columns has a meaning. So its column is json,
    which is cast to jsonb only to be compared."""

    def db_type(self, connection: Any) -> str | None:
        return "json" if connection.vendor == "postgresql" else super().db_type(connection)

    def get_db_prep_value(self, value: Any, connection: Any, prepared: bool = False) -> str:
        """Untyped text, so that it is json in a column and jsonb in a comparison."""
        text = json.dumps(value, cls=self.encoder)
        if any(hint in text for hint in _HINTS_IN_JSON):  # JSON has no infinity either.
            return json.dumps(_storable(json.loads(text, parse_constant=lambda _: None)))
        return text

    def select_format(self, compiler: Any, sql: str, params: Any) -> tuple[str, Any]:
        """psycopg would parse json, and then Django would parse it again."""
        return f"({sql})::text" if compiler.connection.vendor == "postgresql" else sql, params

    def get_lookup(self, lookup_name: str) -> Any:
        lookup = super().get_lookup(lookup_name)
        if lookup is None or lookup_name == "isnull":
            return lookup
        return lambda lhs, rhs: lookup(_comparable(lhs), rhs)

    def get_transform(self, name: str) -> Any:
        transform: Any = super().get_transform(name)
        return lambda lhs: transform(_comparable(lhs))


class _AsJsonb(models.Func):
    template = "%(expressions)s"

    def as_postgresql(self, compiler: Any, connection: Any) -> Any:
        return self.as_sql(compiler, connection, template="(%(expressions)s)::jsonb")


def _comparable(expression: Any) -> Any:
    """Django joins a chain of keys into one path, whose root has been cast already."""
    return expression if isinstance(expression, KeyTransform) else _AsJsonb(expression)


def _storable(value: Any) -> Any:
    """NUL and half a surrogate pair become U+FFFD, and NaN becomes absent."""
    if isinstance(value, str):
        return value if value.isascii() and "\0" not in value else _UNSTORABLE_CHARACTER.sub("\ufffd", value)
    if isinstance(value, float):
        return None if math.isnan(value) else value
    if isinstance(value, list | tuple):
        return [_storable(each) for each in value]
    if isinstance(value, dict):
        return {_storable(key): _storable(each) for key, each in value.items()}
    return value


def execute_storably(execute: Callable[..., Any], sql: str, params: Any, many: bool, context: dict[str, Any]) -> Any:
    return execute(sql, _storable(params), many, context)
