from django.apps import AppConfig


class FactsheetsConfig(AppConfig):
    name = "console.factsheets"

    def ready(self) -> None:
        from console.factsheets import redaction  # noqa: F401  # It listens for keys that are replaced.
