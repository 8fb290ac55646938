from django.apps import AppConfig


class TargetsConfig(AppConfig):
    name = "console.targets"

    def ready(self) -> None:
        from console.targets import history  # noqa: F401  # It listens for edits of targets.
