"""Monitors, which hold the alert rules, and receivers in the file."""

from typing import Any

from benchmarks.slo import with_units
from console.alerts import receivers
from console.alerts.models import Format, Receiver, Severity
from console.core.secrets import Secrets
from console.monitoring import services as monitors
from console.monitoring.models import Monitor, Source
from console.settings_file.sections import Entry, Secret, Section, Surroundings, renaming, unless_usual
from console.settings_file.workloads import objectives_in, stored_slo_in
from console.targets.selectors import target_named


def _dump_monitor(monitor: Monitor) -> dict[str, Any]:
    token = Secret.of(Secrets.unseal(monitor.sealed_secrets).api_key, "monitor", monitor.target.name, "token")
    named = {"slo": monitor.stored_slo.name} if monitor.stored_slo else {}
    return unless_usual(monitors.settings_of(monitor) | named | {"prometheus_token_env": token}, source=Source.SCRAPE)


def _load_monitor(name: str, entry: Entry, around: Surroundings) -> None:
    same_url = Monitor.objects.filter(target__name=name, prometheus_url=entry.get("prometheus_url", "")).first()
    stored_token = Secrets.unseal_or_empty(same_url.sealed_secrets).api_key if same_url else ""
    with renaming(prometheus_token="prometheus_token_env"):
        monitors.save_monitor(
            target_named(name),
            slo=stored_slo_in(entry["slo"]) or objectives_in(entry["slo"]),
            source=entry.get("source", Source.SCRAPE.value),
            prometheus_token=around.secret(entry, "prometheus_token_env", stored=stored_token),
            probe=entry.get("probe", False),
            rules=list(map(with_units, entry.get("rules", ()))),
            composite=with_units(entry.get("composite", "")),
            stages=list(entry.get("stages", ())),
            **{key: entry.get(key, "") for key in ("prometheus_url", "selector")},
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


def _load_receiver(name: str, entry: Entry, around: Surroundings) -> None:
    stored = Receiver.objects.filter(name=name).first()
    stored_url = Secrets.unseal_or_empty(stored.sealed_url).api_key if stored else ""
    with renaming(url="url_env"):
        receivers.save_receiver(
            name,
            format=entry["format"].lower(),
            url=around.secret(entry, "url_env", stored=stored_url),
            to=list(entry.get("to", ())),
            sender=entry.get("sender", ""),
            least_severity=entry.get("least_severity", Severity.INFO.value),
            target_names=list(entry.get("targets", ())),
            is_enabled=entry.get("enabled", True),
        )


_MONITORS = Monitor.objects.select_related("target", "stored_slo")
MONITORS = Section(_MONITORS, _dump_monitor, _load_monitor, name_field="target__name")
RECEIVERS = Section(Receiver.objects.all(), _dump_receiver, _load_receiver, receivers.remove_receiver)
