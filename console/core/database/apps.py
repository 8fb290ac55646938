from typing import Any

from django.apps import AppConfig
from django.db.backends.signals import connection_created
from django.utils.module_loading import autodiscover_modules

from console.core.database.fields import execute_storably


class DatabaseConfig(AppConfig):
    name = "console.core.database"

    def ready(self) -> None:
        connection_created.connect(_clean_parameters)
        autodiscover_modules("signals")  # Where an app listens to the layers below it.


def _clean_parameters(connection: Any, **_: Any) -> None:
    """No field of ours sees a query on Django's own tables, such as a login under a name with a NUL in it."""
    if execute_storably not in connection.execute_wrappers:  # The list outlives a reconnection.
        connection.execute_wrappers.insert(0, execute_storably)
