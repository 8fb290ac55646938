"""Django's key lookups use operators that only jsonb has, and our columns are json."""

from typing import Any

from django.db.models import JSONField
from django.db.models.fields import json


class _AsJsonb(json.HasKeyLookup):
    def process_lhs(self, compiler: Any, connection: Any, lhs: Any = None) -> Any:
        sql, params = super().process_lhs(compiler, connection, lhs)
        return f"({sql})::jsonb" if connection.vendor == "postgresql" else sql, params


def register() -> None:
    for lookup in (json.HasKey, json.HasKeys, json.HasAnyKeys):
        JSONField.register_lookup(type(lookup.__name__, (_AsJsonb, lookup), {}))
