"""Notices a target that should be serving its settings in force, and is not."""

import logging
import socket
from datetime import timedelta

from django.utils import timezone

from benchmarks.errors import TailtunerError
from console.core.secrets import Secrets
from console.jobs.models import ACTIVE_STATES, State
from console.jobs.services import job_models
from console.serving.deployments import adopt_owners_changes
from console.serving.services import serving_target, start_upkeep
from console.targets.launching import new_host
from console.targets.models import Target

logger = logging.getLogger(__name__)

RECONCILER = "the reconciler"

_FIRST_PAUSE = timedelta(seconds=15)  # After a failed start. It doubles with each.
_MOST_DOUBLINGS = 5


def reconcile(target_id: int) -> None:
    """Runs on a worker of the target's queue, which is where its server can be seen."""
    target = serving_target(target_id)
    if not target or target.server.machine not in ("", socket.gethostname()):
        return
    jobs = (model._default_manager.filter(target=target) for model in job_models().values() if model.takes_lease)
    if any(each.filter(state__in=ACTIVE_STATES).exists() for each in jobs):
        return
    recent = list(target.upkeep_set.filter(stops=False)[:_MOST_DOUBLINGS])
    failures = next((place for place, each in enumerate(recent) if each.state == State.COMPLETED), len(recent))
    if failures and timezone.now() < (recent[0].ended_at or timezone.now()) + _FIRST_PAUSE * 2 ** (failures - 1):
        return
    try:
        if _is_as_it_should_be(target):
            return
    except TailtunerError as error:
        logger.warning("Could not look at %s: %s", target, error)
        if target.spec.launcher.kubernetes:  # Its pods serve on while its API is away.
            return
    start_upkeep(target, created_by=RECONCILER)


def _is_as_it_should_be(target: Target) -> bool:
    adopt_owners_changes(target)
    host = new_host(target.spec.holding({}), Secrets.unseal(target.sealed_secrets), target_id=target.pk)
    was_cut_short = (latest := target.history.first()) and latest.knobs != target.knobs
    return not was_cut_short and host.serves(target.knobs)
