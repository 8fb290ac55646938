"""Where a gateway should send requests now, given its targets, its shift and the restarts under way.

A target is drained, which takes it out of its gateways' traffic, before it is restarted.
"""

import time
from collections.abc import Callable
from typing import Any

import msgspec
from django.db.models import Q
from django.dispatch import receiver
from django.utils.crypto import salted_hmac

from benchmarks.engines.knobs import format_knobs
from console.gateways.models import Drain, Gateway
from console.jobs.claims import Claim
from console.jobs.models import ACTIVE_STATES
from console.jobs.services import find_job
from console.targets.models import Target, Upkeep, drain_requested, outage_checked, serving_resumed
from console.targets.selectors import endpoint_of
from gateway.records import DOWN, FAILING, SERVING
from gateway.settings import Caller, Settings, UpstreamSettings

_LONGEST_DRAIN_S = 120.0
_POLL_S = 0.25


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
        policies=gateway.policies
        if any(each.fallback for each in upstreams.values())
        else _without_fallback_policies(gateway.policies),
        callers=callers,
        instances=gateway.instance_count,
        cache=gateway.cache_settings,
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


def state_of(gateway: Gateway, url: str) -> str:
    """The worst that a running instance has seen of that replica."""
    seen = {each.states.get(url) for each in gateway.live_instances()}
    return next((state for state in (DOWN, FAILING, SERVING) if state in seen), "unknown")


@receiver(outage_checked)
def outages(target: Target, **_: Any) -> list[str]:
    if target.spec.launcher.kubernetes or not endpoint_of(target):  # One goes on serving, and the other is stopped.
        return []
    sentences = []
    for member in target.memberships.select_related("gateway"):
        gateway, peers = member.gateway, member.gateway.targets(fallback=member.is_fallback)
        others = [each for each in peers if each != target and not draining_ids([each])]
        if any(state_of(gateway, each.url) not in (DOWN, FAILING) for each in filter(None, map(endpoint_of, others))):
            continue
        only = f"{target} is the only{' working' * (len(peers) > 1)}"
        sentences.append(
            f"{only} fallback of the gateway {gateway}, which cannot spill or degrade to it until it serves again."
            if member.is_fallback
            else f"{only} replica of the gateway {gateway}, whose callers get errors until it serves again. A shift to "
            "another target has no such outage."
        )
    return sentences


@receiver(drain_requested)
def drain(target: Target, claim: Claim, should_stop: Callable[[], bool], **_: Any) -> None:
    """Returns once every instance has stopped sending to it and has nothing left there, or has had two minutes."""
    uses_it = Q(members__target=target) | Q(shifts__new_targets=target, shifts__state__in=ACTIVE_STATES)
    gateways = list(Gateway.objects.filter(pk__in=Gateway.objects.filter(uses_it).values("pk")))
    if not (gateways and (endpoint := endpoint_of(target))):
        return
    if not (isinstance(claim.job, Upkeep) and claim.job.stops):  # Whoever asked for a stop has been told.
        for sentence in outages(target):
            claim.phase(sentence)
    claim.write(lambda: Drain.objects.update_or_create(target=target, defaults={"holder": claim.job.stream}))
    give_up_s, has_said = time.monotonic() + _LONGEST_DRAIN_S, False
    while not should_stop() and claim.patiently(lambda: any(_is_busy(each, endpoint.url) for each in gateways)):
        if time.monotonic() > give_up_s:
            return claim.phase(f"{target} still has requests after {_LONGEST_DRAIN_S:.0f} s, which are cut off")
        if not has_said:
            claim.phase(f"Waiting for the requests that {target} has from its gateway")
            has_said = True
        time.sleep(_POLL_S)


@receiver(serving_resumed)
def end_drain(target: Target, claim: Claim, **_: Any) -> None:
    claim.write(lambda: Drain.objects.filter(target=target).delete())


def _is_busy(gateway: Gateway, url: str) -> bool:
    gateway.refresh_from_db()
    revision = revision_of(settings_for(gateway)[0])
    return any(each.revision != revision or each.busy.get(url) for each in gateway.live_instances())


def _without_fallback_policies(policies: dict[str, Any]) -> dict[str, Any]:
    """For while the fallback is stopped."""
    needy = ["spill"] if policies.get("degrade_to_tokens") else ["spill", "degrade_above"]
    return {name: value for name, value in policies.items() if name not in needy}
