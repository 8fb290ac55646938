"""What workers do for targets: a connection test, the upkeep of a server, and noticing that one needs it."""

import logging
import socket
from datetime import timedelta
from typing import Any

import msgspec
from django.utils import timezone
from msgspec.structs import replace

from benchmarks.endpoint import Endpoint
from benchmarks.errors import CannotMeasure, TailtunerError
from benchmarks.http_client import unless_stopped
from benchmarks.power.log import PowerLog, describe_card, target_cards
from benchmarks.power.sampler import power_sampler
from benchmarks.servers.discovery import discover
from console.jobs.claims import Claim
from console.jobs.models import ACTIVE_STATES, State
from console.jobs.registry import executes
from console.jobs.services import job_models
from console.targets.launchers import live_token, new_host, serving_host
from console.targets.live_changes import changes_from_flags, note_state, state_if_other
from console.targets.models import Check, Server, Target, Upkeep
from console.targets.selectors import endpoint_of, given_meter, is_serving, serving_target
from console.targets.servers import ServerController, adopt_owners_changes, launcher_for
from console.targets.services import start_upkeep

logger = logging.getLogger(__name__)

_FIRST_PAUSE = timedelta(seconds=15)  # After a failed start. It doubles with each.
_MOST_DOUBLINGS = 5


@executes(Check)
def execute_check(check: Check, claim: Claim) -> None:
    spec = check.spec
    claim.phase("Starting the server" if spec.command and not spec.launcher else "Connecting")
    if not spec.launcher:
        with launcher_for(check, claim) as launcher:
            return _look_at(launcher.start({}, claim.should_stop), check, claim)
    host = new_host(spec, check.secrets, target_id=None)
    claim.save(check, findings=unless_stopped(lambda: host.examine(claim.should_stop), claim.should_stop))
    if target := serving_target(check.target_id):
        adopt_owners_changes(target, claim.write)
        if target.server.machine in ("", socket.gethostname()) and (endpoint := endpoint_of(target)):
            _look_at(endpoint, check, claim)


def _look_at(endpoint: Endpoint, check: Check, claim: Claim) -> None:
    spec, target = check.spec, check.target
    if target and (target.live_rollouts or target.live_studies) and (target.url or is_serving(target)):
        endpoint = replace(endpoint, live_token=live_token(target))
    server = unless_stopped(lambda: discover(endpoint, spec.model, spec.engine_name), claim.should_stop)
    power = power_sampler(given_meter(spec, check), endpoint, server)
    log = unless_stopped(power.read_once, claim.should_stop) if power else None
    findings = [*check.findings, server.settings_problem] if server.settings_problem else check.findings
    if endpoint.live_token:
        state = {"limits": server.live_limits, "problem": server.live_problem}  # For its page, until a job reads it.
        claim.write(lambda: Server.objects.filter(target=target, live__isnull=True).update(live=state))
        findings = [*findings, server.live_problem or f"Live knobs: {', '.join(server.live_limits)}."]
    claim.save(check, server=msgspec.to_builtins(server), meter=log and _meter_findings(log), findings=findings)


def _meter_findings(log: PowerLog) -> dict[str, Any]:
    """A meter that fails does not fail the test, as it would not fail a run."""
    if not log.cards:
        return {"problem": log.failure}
    try:
        cards, doubts = target_cards(log)
    except CannotMeasure as error:
        return {"problem": str(error)}
    if blank := next((card for card in cards if not card.read_s), None):
        return {"problem": f"The power meter has neither energy nor power for {describe_card(blank)}."}
    return {"kind": log.meter, "gpus": [describe_card(card) for card in cards], "doubts": doubts}


@executes(Upkeep)
def execute_upkeep(upkeep: Upkeep, claim: Claim) -> None:
    if not (target := serving_target(upkeep.target_id)):
        return
    controller = ServerController(target, claim)
    try:
        if upkeep.stops:
            claim.phase("Stopping the server")
            controller.retire(claim.should_stop)
        else:
            controller.restore(claim.should_stop)
    finally:
        controller.host.stop()


def reconcile(target_id: int) -> None:
    """Starts an upkeep if it is not serving its settings in force. Only its queue's workers can see its server."""
    target = serving_target(target_id)
    if not target or target.server.machine not in ("", socket.gethostname()):
        return
    jobs = (model._default_manager.filter(target=target) for model in job_models().values() if model.takes_lease)
    if any(each.filter(state__in=ACTIVE_STATES).exists() for each in jobs):
        return
    note_state(target)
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
    start_upkeep(target, created_by="the reconciler")


def _is_as_it_should_be(target: Target) -> bool:
    adopt_owners_changes(target)
    server = Server.objects.get(target=target)
    was_cut_short = (latest := target.history.first()) and not latest.is_in_force
    has_other_flags = not server.displaced and changes_from_flags(target, server, target.knobs)
    is_running = not (was_cut_short or has_other_flags) and serving_host(target).serves(server.flags(target))
    return is_running and not state_if_other(target, server)
