from django.apps import AppConfig


class SchedulesConfig(AppConfig):
    name = "console.schedules"

    def ready(self) -> None:
        from console.schedules import signals  # noqa: F401  # It listens for what schedules depend on.
