from django.apps import AppConfig


class AlertsConfig(AppConfig):
    name = "console.alerts"

    def ready(self) -> None:
        from console.alerts import signals  # noqa: F401  # It listens for rollouts.
