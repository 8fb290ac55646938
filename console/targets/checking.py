"""The work behind "Test connection"."""

import msgspec

from benchmarks.servers.control import unless_stopped
from benchmarks.servers.discovery import discover
from console.jobs.claims import Claim
from console.targets.launching import launcher_for
from console.targets.models import Check


def check_target(check: Check, claim: Claim) -> None:
    spec = check.spec
    claim.phase("Starting the server" if spec.command else "Connecting")
    with launcher_for(spec, check.secrets) as launcher:
        endpoint = launcher.start({}, claim.should_stop)
        server = unless_stopped(lambda: discover(endpoint, spec.model), claim.should_stop)
        claim.save(check, server=msgspec.to_builtins(server))
