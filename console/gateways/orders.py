"""The settings that a gateway should have now, from its targets, its shift and the restarts under way."""

from typing import Any

import msgspec
from django.utils.crypto import salted_hmac

from benchmarks.engines.knobs import format_knobs
from console.gateways.models import Drain, Gateway
from console.jobs.services import find_job
from console.targets.models import Target
from console.targets.selectors import endpoint_of
from gateway.settings import Caller, Settings, UpstreamSettings


def settings_for(gateway: Gateway) -> tuple[Settings, dict[Target, UpstreamSettings]]:
    """With the upstream of each target that can take requests."""
    callers = tuple(Caller(key_sha256=each.key_sha256, cohort=each.cohort) for each in gateway.caller_keys.all())
    places: list[tuple[Target, dict[str, Any]]] = [(each, {"set": gateway.set_name}) for each in gateway.targets()]
    places += [(each, {"fallback": True, "model": each.model}) for each in gateway.targets(fallback=True)]
    if shift := gateway.shift_in_force():
        places += [(each, {"set": shift.set_name}) for each in shift.new_targets.all()]
    draining, upstreams = draining_ids([target for target, _ in places]), dict[Target, UpstreamSettings]()
    for target, place in places:
        endpoint = None if target.pk in draining else endpoint_of(target)
        if endpoint and all(each.url != endpoint.url for each in upstreams.values()):
            # With no callers' keys there is nobody to lend them to, so the credentials stay here.
            lent: dict[str, Any] = {"api_key": endpoint.api_key, "headers": endpoint.headers} if callers else {}
            version = target.model_revision or format_knobs(target.knobs)
            upstreams[target] = UpstreamSettings(
                url=endpoint.url, ca_pem=endpoint.ca_pem, version=version[:300], **place, **lent
            )
    settings = Settings(
        upstreams=tuple(upstreams.values()),
        slo=tuple(map(str, gateway.slo)),
        policies=gateway.policies if any(each.fallback for each in upstreams.values()) else _alone(gateway.policies),
        callers=callers,
        instances=gateway.instance_count,
    )
    if shift and len(settings.sets) > 1:
        shares = {gateway.set_name: 100 - shift.percent, shift.set_name: shift.percent}
        settings = msgspec.structs.replace(settings, shares=shares)
    return settings, upstreams


def revision_of(settings: Settings) -> str:
    """Keyed, since the settings hold credentials."""
    return salted_hmac("tailtuner.gateway", msgspec.json.encode(settings), algorithm="sha256").hexdigest()[:12]


def draining_ids(targets: list[Target]) -> set[int]:
    drains = Drain.objects.filter(target__in=targets)
    return {each.target_id for each in drains if (job := find_job(each.holder)) and job.is_active}


def _alone(policies: dict[str, Any]) -> dict[str, Any]:
    """Without those that need a fallback, for while that is stopped."""
    needy = ["spill"] if policies.get("degrade_to_tokens") else ["spill", "degrade_above"]
    return {name: value for name, value in policies.items() if name not in needy}
