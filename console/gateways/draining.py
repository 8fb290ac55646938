"""Takes a target out of its gateways' traffic before it is restarted."""

import time
from typing import Any

from django.db.models import Q
from django.dispatch import receiver

from console.gateways.models import Drain, Gateway
from console.gateways.orders import revision_of, settings_for
from console.jobs.claims import Claim
from console.jobs.models import ACTIVE_STATES
from console.targets.models import Target, drain_requested, serving_resumed
from console.targets.selectors import endpoint_of

_LONGEST_DRAIN_S = 120.0
_POLL_S = 0.25


@receiver(drain_requested)
def drain(target: Target, claim: Claim, **_: Any) -> None:
    """Returns once every instance has stopped sending to it and has nothing left there, or has had two minutes."""
    uses_it = Q(members__target=target) | Q(shifts__new_targets=target, shifts__state__in=ACTIVE_STATES)
    gateways = list(Gateway.objects.filter(pk__in=Gateway.objects.filter(uses_it).values("pk")))
    if not (gateways and (endpoint := endpoint_of(target))):
        return
    claim.write(lambda: Drain.objects.update_or_create(target=target, defaults={"holder": claim.job.stream}))
    give_up_s, has_said = time.monotonic() + _LONGEST_DRAIN_S, False
    while not claim.is_lost and claim.patiently(lambda: any(_is_busy(each, endpoint.url) for each in gateways)):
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
