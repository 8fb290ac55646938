"""Gateways in the file. Their tokens and their callers' keys are made on their pages, and a load leaves those alone."""

from typing import Any

from benchmarks.errors import BadInput
from console.declared.nodes import Fields, Node
from console.declared.requests import slo_in, stored_slo_in
from console.declared.sections import Section, Surroundings, save_checked, unless_usual
from console.declared.targets import named_target
from console.gateways import services
from console.gateways.models import Gateway
from console.rollouts.models import Outcome
from console.targets.models import Target
from console.targets.selectors import target_named
from tuner.policies.settings import format_setting, parse_gateway_policies


def _dump(gateway: Gateway) -> dict[str, Any]:
    policies = sorted(gateway.policies.items())
    values = {
        "replicas": sorted(each.name for each in gateway.targets()),
        "fallbacks": sorted(each.name for each in gateway.targets(fallback=True)),
        "slo": gateway.stored_slo.name if gateway.stored_slo else list(map(str, gateway.slo)),
        "policies": {name: value if type(value) in (int, float) else format_setting(value) for name, value in policies},
        "staging": gateway.staging and gateway.staging.name,
        "instances": gateway.instance_count,
    }
    return unless_usual(values, instances=1)


def _load(name: str, node: Node, around: Surroundings) -> None:
    entry = node.fields("replicas", "fallbacks", "slo", "policies", "staging", "instances")
    gateway = Gateway.objects.select_for_update().filter(name=name).first() or Gateway(name=name)
    replicas, fallbacks = _replicas_in(entry, gateway), _targets_in(entry, "fallbacks")
    gateway.stored_slo = stored_slo_in(entry["slo"]) if "slo" in entry else None
    gateway.objectives = "\n".join(map(str, slo_in(entry["slo"]))) if "slo" in entry else ""
    gateway.policies = _policies_in(entry)
    gateway.staging = named_target(entry["staging"]) if "staging" in entry else None
    gateway.instance_count = entry.whole_number("instances", 1)
    with entry.blamed():
        services.check_gateway(gateway, replicas, fallbacks)
        save_checked(gateway)
    services.set_members(gateway, replicas)
    services.set_members(gateway, fallbacks, fallback=True)


def _replicas_in(entry: Fields, gateway: Gateway) -> list[Target]:
    """A shift changes them, so they may be left out, and a file from before it must not send the traffic back."""
    in_force = gateway.targets() if gateway.pk else []
    if "replicas" not in entry and in_force:
        return in_force
    if not (given := _targets_in(entry, "replicas")):
        raise entry.get("replicas", entry.node).problem("It has no replicas. Name the targets that take its traffic.")
    shift = gateway.shifts.filter(outcome=Outcome.PROMOTED).order_by("pk").last() if gateway.pk else None
    if shift and not set(given) & set(in_force) and set(given) & set(shift.old_targets.all()):
        raise entry["replicas"].problem(
            f"{shift} moved the traffic away from these, and {', '.join(map(str, in_force))} has it now. Write that "
            "here, or leave the replicas out. To move the traffic back, start a shift."
        )
    return given


def _targets_in(entry: Fields, name: str) -> list[Target]:
    with entry.get(name, entry.node).blamed():
        return [target_named(each) for each in dict.fromkeys(entry.texts(name))]


def _policies_in(entry: Fields) -> dict[str, Any]:
    policies: dict[str, Any] = {}
    for name, child in entry.children("policies").items():
        with child.blamed():
            policies |= parse_gateway_policies([f"{name}={','.join(child.texts())}"])
    return policies


def _remove(gateway: Gateway) -> None:
    if gateway.live_instances().exists():
        raise BadInput(f"{gateway} is running, and would lose its token. Stop it first, or keep it in the file.")
    gateway.delete()


GATEWAYS = Section(
    rows=lambda: Gateway.objects.select_related("stored_slo", "staging"), dump=_dump, load=_load, remove=_remove
)
