from django.apps import AppConfig


class GatewaysConfig(AppConfig):
    name = "console.gateways"

    def ready(self) -> None:
        from console.gateways import upstreams  # noqa: F401  # It listens for restarts.
