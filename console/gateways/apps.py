from django.apps import AppConfig


class GatewaysConfig(AppConfig):
    name = "console.gateways"

    def ready(self) -> None:
        from console.gateways import signals, upstreams  # noqa: F401  # They listen for removals and restarts.
