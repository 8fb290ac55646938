from django.apps import AppConfig


class MonitoringConfig(AppConfig):
    name = "console.monitoring"

    def ready(self) -> None:
        from console.monitoring import signals  # noqa: F401  # It listens for edits, deletions and rollouts.
