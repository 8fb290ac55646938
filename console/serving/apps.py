from django.apps import AppConfig


class ServingConfig(AppConfig):
    name = "console.serving"

    def ready(self) -> None:
        from console.serving import deployments, history  # noqa: F401  # They listen for edits of targets.
