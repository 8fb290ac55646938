"""Django's SQLite backend, with the same stand-ins as on PostgreSQL."""

from typing import Any

from django.db.backends.sqlite3 import base, operations

from console.core.database.fields import execute_storably, storable_json


class DatabaseOperations(operations.DatabaseOperations):
    def adapt_json_value(self, value: Any, encoder: Any) -> str:
        return storable_json(value, encoder)


class DatabaseWrapper(base.DatabaseWrapper):
    ops_class = DatabaseOperations

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.execute_wrappers.append(execute_storably)
