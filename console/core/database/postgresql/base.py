"""Django's PostgreSQL backend, with columns that hold whatever SQLite's do, so that no model has to care."""

from typing import Any

from django.db.backends.postgresql import base, operations
from psycopg.types.numeric import Int8
from psycopg.types.string import TextLoader

from console.core.database.fields import execute_storably, storable_json
from console.core.database.postgresql import lookups

lookups.register()

_INTEGER_FIELDS = (
    "BigIntegerField",
    "IntegerField",
    "PositiveBigIntegerField",
    "PositiveIntegerField",
    "PositiveSmallIntegerField",
    "SmallIntegerField",
)


class DatabaseOperations(operations.DatabaseOperations):
    integerfield_type_map = dict.fromkeys(_INTEGER_FIELDS, Int8)

    def integer_field_range(self, internal_type: Any) -> tuple[int, int]:
        if internal_type in _INTEGER_FIELDS:
            internal_type = "PositiveBigIntegerField" if internal_type.startswith("Positive") else "BigIntegerField"
        return super().integer_field_range(internal_type)

    def adapt_json_value(self, value: Any, encoder: Any) -> str:
        """Untyped, so that it is json in a column and jsonb in a comparison."""
        return storable_json(value, encoder)

    def lookup_cast(self, lookup_type: str, internal_type: str | None = None) -> str:
        cast = super().lookup_cast(lookup_type, internal_type)
        compares_json = internal_type == "JSONField" and lookup_type != "isnull"
        return cast % "(%s)::jsonb" if compares_json else cast


class DatabaseWrapper(base.DatabaseWrapper):
    ops_class = DatabaseOperations
    data_types = {
        **base.DatabaseWrapper.data_types,
        **dict.fromkeys(_INTEGER_FIELDS, "bigint"),
        "CharField": "varchar",  # Forms keep to max_length; a server's names and a file's do not.
        "JSONField": "json",  # jsonb sorts keys, and the order of knobs, findings and columns has a meaning.
    }

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.execute_wrappers.append(execute_storably)

    def get_new_connection(self, conn_params: dict[str, Any]) -> Any:
        connection = super().get_new_connection(conn_params)
        connection.adapters.register_loader("json", TextLoader)  # JSONField parses it itself.
        return connection
