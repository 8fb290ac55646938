from django.apps import AppConfig


class ServingConfig(AppConfig):
    name = "console.serving"

    def ready(self) -> None:
        from console.serving import history  # noqa: F401  # It listens for edits of targets.
