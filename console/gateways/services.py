"""Changes to gateways, and starting and undoing shifts."""

import secrets
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from django.db import transaction

from benchmarks.errors import BadInput
from benchmarks.units import DAY_S, parse_number
from console.audit.services import record
from console.core.database.models import finder
from console.gateways.models import CallerKey, Gateway, Member, Shift
from console.jobs.models import ACTIVE_STATES
from console.jobs.services import submit
from console.rollouts.models import Outcome
from console.targets.models import Target
from console.targets.selectors import endpoint_of
from gateway.cache_settings import CacheSettings
from gateway.settings import Settings, UpstreamSettings, digest_of

DEFAULT_PERCENTS = "5,25,50"
DEFAULT_STEP_S = 120.0
_MOST_STEPS = 20

gateway_named = finder(Gateway, "name", "There is no gateway {!r}. The console's Gateways page lists them.")


def check_gateway(gateway: Gateway, replicas: Sequence[Target], fallbacks: Sequence[Target]) -> None:
    if set(replicas) & set(fallbacks):
        raise BadInput("A target cannot be both a replica and a fallback. Choose one.", field="fallbacks")
    if gateway.staging in (*replicas, *fallbacks):
        raise BadInput(
            "Tuning loads and restarts the staging target, so it must take no live traffic.", field="staging"
        )
    if gateway.pk and (set(replicas), set(fallbacks)) != (set(gateway.targets()), set(gateway.targets(fallback=True))):
        require_no_shift(gateway)
    _require_no_query(replicas, field="replicas")
    _require_no_query(fallbacks, field="fallbacks")
    places = [False] * len(replicas) + [True] * len(fallbacks)
    Settings(
        upstreams=tuple(UpstreamSettings(url=f"replica-{n}", fallback=each) for n, each in enumerate(places)),
        slo=tuple(map(str, gateway.slo)),
        policies=gateway.policies,
        instances=gateway.instance_count,
    ).checked()


def set_members(gateway: Gateway, targets: Sequence[Target], *, fallback: bool = False) -> None:
    gateway.members.filter(is_fallback=fallback).exclude(target__in=targets).delete()
    for target in targets:
        Member.objects.update_or_create(gateway=gateway, target=target, defaults={"is_fallback": fallback})


def remove_gateway(gateway: Gateway) -> None:
    require_no_shift(gateway)
    gateway.delete()


def save_cache(gateway: Gateway, values: dict[str, Any]) -> Gateway:
    gateway.set_cache(CacheSettings(**values))
    gateway.save(update_fields=["cache", "sealed_secrets"])
    return gateway


def new_token(gateway: Gateway) -> str:
    """Only its hash is kept. The one before stops working."""
    token = f"ttg_{secrets.token_urlsafe(32)}"
    gateway.token_sha256 = digest_of(token.encode())
    gateway.save(update_fields=["token_sha256"])
    return token


def gateway_with(token: str) -> Gateway | None:
    return Gateway.objects.select_related("stored_slo").filter(token_sha256=digest_of(token.encode())).first()


def new_caller_key(gateway: Gateway, *, name: str, cohort: str) -> str:
    key = f"sk-{secrets.token_urlsafe(32)}"
    CallerKey.objects.create(gateway=gateway, name=name, cohort=cohort, key_sha256=digest_of(key.encode()))
    return key


def parse_percents(text: str) -> list[float]:
    percents = list(map(parse_number, text.replace("%", "").replace(",", " ").split()))
    is_rising = all(low < high <= 100 for low, high in pairwise([0, *percents]))
    if not (is_rising and 0 < len(percents) <= _MOST_STEPS):
        raise BadInput(f"{text!r} is not a list of rising percentages. Write one such as 5,25,50.", field="percents")
    return [*(each for each in percents if each < 100), 100.0]


@transaction.atomic
def start_shift(
    gateway: Gateway,
    new: Sequence[Target],
    *,
    percents: list[float],
    step_s: float,
    created_by: str,
    inline: bool = False,
) -> Shift:
    gateway = Gateway.objects.select_for_update().get(pk=gateway.pk)
    require_no_shift(gateway)
    if not gateway.slo:
        raise BadInput(f"{gateway} has no SLO for the guard to hold. Give it one.")
    if not 1 <= step_s <= DAY_S:
        raise BadInput("Give each step from 1 s to 24 h.", field="step_s")
    if not gateway.live_instances().exists():
        raise BadInput(f"No instance of {gateway} is following this console, so no traffic would move. Start one.")
    _require_no_query(new, field="targets")
    taken = {endpoint.url for each in gateway.members.all() if (endpoint := endpoint_of(each.target))}
    for target in new:
        if _require_serving(target) in taken:
            raise BadInput(f"{target} is behind {gateway} already. Choose other targets.", field="targets")
    shift = Shift(
        **new[0].job_fields() | {"sealed_secrets": ""},
        gateway=gateway,
        slo_specs=list(map(str, gateway.slo)),
        percents=percents,
        step_s=step_s,
        created_by=created_by,
        inline=inline,
    )
    submit(shift)
    shift.old_targets.set(gateway.targets())
    shift.new_targets.set(new)
    return shift


def promote(shift: Shift, reason: str) -> None:
    """Call it in a transaction."""
    if not (new := list(shift.new_targets.all())):
        raise BadInput("Its new targets have been deleted.")
    set_members(shift.gateway, new)
    Gateway.objects.filter(pk=shift.gateway_id).update(set_name=shift.set_name)
    shift.outcome, shift.reason = Outcome.PROMOTED, reason
    shift.save(update_fields=["outcome", "reason"])


@transaction.atomic
def decide(shift: Shift, *, to_new: bool, by: str) -> None:
    """Moves all traffic at once: on to the new targets after a pause, or back to the old after a promotion."""
    Gateway.objects.select_for_update().get(pk=shift.gateway_id)
    if shift.outcome != (Outcome.PAUSED if to_new else Outcome.PROMOTED) or not is_latest(shift):
        raise BadInput(f"{shift.gateway} has changed since. Start a new shift.")
    targets = list((shift.new_targets if to_new else shift.old_targets).all())
    if not targets:
        raise BadInput("Those targets have been deleted. Edit the gateway's replicas instead.")
    for target in targets:
        _require_serving(target)
    if to_new:
        promote(shift, f"{by} moved the traffic although the guard could not tell. {shift.reason}")
    else:
        set_members(shift.gateway, targets)
        shift.outcome, shift.reason = Outcome.ROLLED_BACK, f"{by} moved the traffic back after its promotion."
        shift.save(update_fields=["outcome", "reason"])
    record("promoted" if to_new else "rolled back", shift)


def is_latest(shift: Shift) -> bool:
    """And the gateway's replicas are as it left them."""
    left = shift.new_targets if shift.outcome == Outcome.PROMOTED else shift.old_targets
    return not shift.gateway.shifts.filter(pk__gt=shift.pk).exists() and set(left.all()) == set(shift.gateway.targets())


def _require_serving(target: Target) -> str:
    if not (endpoint := endpoint_of(target)):
        raise BadInput(f"{target} is stopped. Start it with a rollout first.", field="targets")
    return endpoint.url


def _require_no_query(targets: Sequence[Target], *, field: str) -> None:
    for target in targets:
        if "?" in target.url:
            raise BadInput(
                f"The URL of {target} has a query, which a gateway does not pass on. Choose another target.",
                field=field,
            )


def require_no_shift(gateway: Gateway) -> None:
    if shift := gateway.shifts.filter(state__in=ACTIVE_STATES).first():
        raise BadInput(f"{shift} is moving the traffic of {gateway}. Wait for it, or stop it first.")
