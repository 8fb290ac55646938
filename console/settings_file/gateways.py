"""Gateways in the file. Their tokens and their callers' keys are made on their pages, and a load leaves those alone."""

from typing import Any

from benchmarks.errors import BadInput, blaming
from console.gateways import services
from console.gateways.models import Gateway
from console.rollouts.models import Outcome
from console.settings_file.sections import Entry, Secret, Section, Surroundings, renaming, save_checked, unless_usual
from console.settings_file.targets import target_in
from console.settings_file.workloads import slo_in, stored_slo_in
from console.targets.models import Target
from console.targets.selectors import target_named
from gateway.cache_settings import CacheSettings
from tuner.policies.settings import format_setting, parse_gateway_policies


def _dump(gateway: Gateway) -> dict[str, Any]:
    policies = sorted(gateway.policies.items())
    key = Secret.of(gateway.cache_settings.embeddings_key, "gateway", gateway.name, "embeddings key")
    values = {
        "replicas": sorted(each.name for each in gateway.targets()),
        "fallbacks": sorted(each.name for each in gateway.targets(fallback=True)),
        "slo": gateway.stored_slo.name if gateway.stored_slo else list(map(str, gateway.slo)),
        "policies": {name: value if type(value) in (int, float) else format_setting(value) for name, value in policies},
        "staging": gateway.staging and gateway.staging.name,
        "instances": gateway.instance_count,
        "cache": unless_usual(gateway.cache | {"embeddings_key_env": key}),
    }
    return unless_usual(values, instances=1)


def _load(name: str, entry: Entry, around: Surroundings) -> None:
    gateway = Gateway.objects.select_for_update().filter(name=name).first() or Gateway(name=name)
    replicas, fallbacks = _replicas_in(entry, gateway), _targets_in(entry, "fallbacks")
    gateway.stored_slo = stored_slo_in(entry.get("slo", ()))
    gateway.objectives = "\n".join(map(str, slo_in(entry.get("slo", ()))))
    gateway.policies = _policies_in(entry)
    gateway.staging, gateway.instance_count = target_in(entry, "staging"), entry.get("instances", 1)
    with renaming("cache.", embeddings_key="embeddings_key_env"):
        given, old = dict(entry.get("cache", {})), gateway.cache_settings
        stored = old.embeddings_key if given.get("embeddings_url") == old.embeddings_url else ""
        key = around.secret(given, "embeddings_key_env", stored=stored)
        given.pop("embeddings_key_env", None)
        gateway.sealed_secrets = gateway.sealed_secrets if key else ""
        gateway.set_cache(CacheSettings(**given, embeddings_key=key))
    services.check_gateway(gateway, replicas, fallbacks)
    save_checked(gateway)
    services.set_members(gateway, replicas)
    services.set_members(gateway, fallbacks, fallback=True)


@blaming("replicas")
def _replicas_in(entry: Entry, gateway: Gateway) -> list[Target]:
    """A shift changes them, so they may be left out, and a file from before it must not send the traffic back."""
    in_force = gateway.targets() if gateway.pk else []
    if "replicas" not in entry and in_force:
        return in_force
    if not (given := _targets_in(entry, "replicas")):
        raise BadInput("It has no replicas. Name the targets that take its traffic.")
    shift = gateway.shifts.filter(outcome=Outcome.PROMOTED).order_by("pk").last() if gateway.pk else None
    if shift and not set(given) & set(in_force) and set(given) & set(shift.old_targets.all()):
        raise BadInput(
            f"{shift} moved the traffic away from these, and {', '.join(map(str, in_force))} has it now. Write that "
            "here, or leave the replicas out. To move the traffic back, start a shift."
        )
    return given


def _targets_in(entry: Entry, key: str) -> list[Target]:
    with blaming(key):
        return [target_named(each) for each in dict.fromkeys(entry.get(key, ()))]


def _policies_in(entry: Entry) -> dict[str, Any]:
    policies: dict[str, Any] = {}
    for name, values in entry.get("policies", {}).items():
        with blaming(f"policies.{name}"):
            policies |= parse_gateway_policies([f"{name}={','.join(values)}"])
    return policies


def _remove(gateway: Gateway) -> None:
    if gateway.live_instances().exists():
        raise BadInput(f"{gateway} is running, and would lose its token. Stop it first, or keep it in the file.")
    gateway.delete()


GATEWAYS = Section(Gateway.objects.select_related("stored_slo", "staging"), _dump, _load, _remove)
