"""The work behind "Test connection"."""

import socket
from typing import Any

import msgspec

from benchmarks.endpoint import Endpoint
from benchmarks.errors import CannotMeasure
from benchmarks.power.cards import describe_card, target_cards
from benchmarks.power.choosing import power_sampler
from benchmarks.power.log import PowerLog
from benchmarks.servers.control import unless_stopped
from benchmarks.servers.discovery import discover
from console.jobs.claims import Claim
from console.serving.borrowing import launcher_for
from console.serving.deployments import adopt_owners_changes
from console.serving.services import endpoint_of, serving_target
from console.targets.launching import new_host
from console.targets.models import Check


def check_target(check: Check, claim: Claim) -> None:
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
    spec = check.spec
    server = unless_stopped(lambda: discover(endpoint, spec.model, spec.engine_name), claim.should_stop)
    power = power_sampler(spec.meter, endpoint, server)
    log = unless_stopped(power.read_once, claim.should_stop) if power else None
    findings = [*check.findings, server.settings_problem] if server.settings_problem else check.findings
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
