"""Monitors, which hold the alert rules, and receivers in the file."""

from typing import Any

from console.alerts import receivers
from console.alerts.models import Format, Receiver, Severity
from console.core.secrets import Secrets
from console.declared.nodes import Node
from console.declared.requests import stored_slo_in
from console.declared.sections import Secret, Section, Surroundings, unless_usual
from console.monitoring import services as monitors
from console.monitoring.models import Monitor, Source
from console.targets.selectors import target_named

_MONITOR_TEXTS = ("prometheus_url", "selector", "composite")


def _dump_monitor(monitor: Monitor) -> dict[str, Any]:
    token = Secret.of(Secrets.unseal(monitor.sealed_secrets).api_key, "monitor", monitor.target.name, "token")
    named = {"slo": monitor.stored_slo.name} if monitor.stored_slo else {}
    return unless_usual(monitors.settings_of(monitor) | named | {"prometheus_token_env": token}, source=Source.SCRAPE)


def _load_monitor(name: str, node: Node, around: Surroundings) -> None:
    entry = node.fields("slo", "source", "probe", "rules", "stages", "prometheus_token_env", *_MONITOR_TEXTS)
    same_url = Monitor.objects.filter(target__name=name, prometheus_url=entry.text("prometheus_url")).first()
    stored_token = Secrets.unseal_or_empty(same_url.sealed_secrets).api_key if same_url else ""
    with entry.blamed(prometheus_token="prometheus_token_env"):
        monitors.save_monitor(
            target_named(name),
            slo=stored_slo_in(entry.needed("slo")) or entry.texts("slo"),
            source=entry.text("source", Source.SCRAPE.value),
            prometheus_url=entry.text("prometheus_url"),
            prometheus_token=around.secret(entry.get("prometheus_token_env"), stored=stored_token),
            selector=entry.text("selector"),
            probe=entry.switch("probe"),
            rules=entry.texts("rules"),
            stages=entry.texts("stages"),
            composite=entry.text("composite"),
        )


def _dump_receiver(receiver: Receiver) -> dict[str, Any]:
    values = {
        "format": receiver.format,
        "url_env": Secret.of(receiver.url, "receiver", receiver.name, "url"),
        "to": [each.strip() for each in receiver.shown_address.split(",")] if receiver.format == Format.EMAIL else [],
        "sender": receiver.sender,
        "least_severity": receiver.least_severity,
        "targets": receiver.target_names,
        "enabled": receiver.is_enabled,
    }
    return unless_usual(values, least_severity=Severity.INFO, enabled=True)


def _load_receiver(name: str, node: Node, around: Surroundings) -> None:
    entry = node.fields("format", "url_env", "to", "sender", "least_severity", "targets", "enabled")
    stored = Receiver.objects.filter(name=name).first()
    stored_url = Secrets.unseal_or_empty(stored.sealed_url).api_key if stored else ""
    with entry.blamed(url="url_env"):
        receivers.save_receiver(
            name,
            format=entry.needed("format").text().lower(),
            url=around.secret(entry.needed("url_env"), stored=stored_url),
            to=entry.texts("to"),
            sender=entry.text("sender"),
            least_severity=entry.text("least_severity", Severity.INFO.value),
            target_names=entry.texts("targets"),
            is_enabled=entry.switch("enabled", True),
        )


MONITORS = Section(
    rows=lambda: Monitor.objects.select_related("target", "stored_slo"),
    name_field="target__name",
    dump=_dump_monitor,
    load=_load_monitor,
    remove=lambda monitor: monitors.remove_monitor(monitor.target),
)
RECEIVERS = Section(
    rows=Receiver.objects.all, dump=_dump_receiver, load=_load_receiver, remove=receivers.remove_receiver
)
