"""A target's lasting server, in the hands of the job that holds the target's lease."""

import socket
from collections.abc import Callable

from benchmarks.endpoint import Endpoint
from benchmarks.engines.knobs import Knobs
from benchmarks.errors import CannotMeasure
from benchmarks.launchers.address import steady_address
from benchmarks.launchers.kubernetes.launcher import KubernetesLauncher
from benchmarks.launchers.logs import failure_with_log
from benchmarks.servers.discovery import served_model
from benchmarks.servers.one_token import token_problem
from console.core.secrets import Secrets
from console.gateways.draining import drain, end_drain
from console.jobs.claims import Claim
from console.jobs.workers import live_workers
from console.serving.deployments import adopt_owners_changes
from console.serving.history import note_return
from console.serving.models import Server, Upkeep, restored
from console.serving.services import serving_target
from console.targets.launching import new_host
from console.targets.models import Target

_FIRST_TOKEN_TIMEOUT_S = 120.0  # The first request can compile kernels.


class Keeper:
    def __init__(self, target: Target, claim: Claim) -> None:
        self.target, self._claim = target, claim
        _require_its_machine(target)
        adopt_owners_changes(target, claim.write)
        launcher = target.spec.launcher
        if not (target.serve_at or launcher.kubernetes):
            target.serve_at = str(steady_address()._replace(host="0.0.0.0" if launcher.is_exposed else "127.0.0.1"))
            claim.write(lambda: target.save(update_fields=["serve_at"]))
        self.host = new_host(target.spec.holding({}), Secrets.unseal(target.sealed_secrets), target_id=target.pk)

    def serve(self, knobs: Knobs, should_stop: Callable[[], bool]) -> Endpoint:
        """The intent is stored first, so that whoever comes after a crash knows that there should be a server."""
        self._store(machine="" if self.target.spec.launcher.is_exposed else socket.gethostname())
        if not self.host.serves(knobs):
            self.drain()
        endpoint = self.host.serve(knobs, should_stop)
        self._store(url=endpoint.url, sealed_secrets=Secrets(api_key=endpoint.api_key).seal())
        end_drain(self.target, self._claim)
        return endpoint

    def drain(self) -> None:
        """Its gateways send it nothing until it is served again, or the job ends."""
        if not self.target.spec.launcher.kubernetes:  # A Deployment replaces its pods one by one, and goes on serving.
            drain(self.target, self._claim)

    def check_change(self, knobs: Knobs, should_stop: Callable[[], bool]) -> None:
        """Refuses what cannot be served, before anything is watched or restarted."""
        if isinstance(self.host, KubernetesLauncher):
            self.host.check_change(knobs)
        else:
            self.host.check_knobs(list(knobs.keys() - self.target.knobs.keys()), should_stop)

    def require_tokens(self, endpoint: Endpoint) -> None:
        """A server can be ready and still unable to generate."""
        try:
            model = served_model(endpoint, self.target.model, self.target.engine)
        except CannotMeasure as error:
            raise self.host.death() or error from None
        if problem := token_problem(endpoint, model, "completions", "chat", timeout_s=_FIRST_TOKEN_TIMEOUT_S):
            sentence = f"The server is up, but gives no token ({problem})."
            raise self.host.death() or failure_with_log(sentence, self.host.log_tail())

    def restore(self) -> None:
        """To the settings in force. Stop does not interrupt it."""
        target = self.target
        self._claim.phase("Bringing the target back to its settings in force")
        self.require_tokens(self.serve(target.knobs, lambda: self._claim.is_lost))

        def note() -> None:
            note_return(target, target.knobs, why="Restored after an interruption")
            restored.send(Keeper, target=target)

        self._claim.write(note)

    def retire(self) -> None:
        self.drain()
        self._claim.write(lambda: None)  # Raises if the lease is lost: the server may be a successor's by now.
        self.host.retire()
        self._claim.write(lambda: Server.objects.filter(target=self.target).delete())

    def _store(self, **values: str) -> None:
        self._claim.write(lambda: Server.objects.update_or_create(target=self.target, defaults=values))


def keep_up(upkeep: Upkeep, claim: Claim) -> None:
    if not (target := serving_target(upkeep.target_id)):
        return
    keeper = Keeper(target, claim)
    try:
        if upkeep.stops:
            claim.phase("Stopping the server")
            keeper.retire()
        else:
            keeper.restore()
    finally:
        keeper.host.stop()


def _require_its_machine(target: Target) -> None:
    server = Server.objects.filter(target=target).first()
    if (
        server
        and server.machine not in ("", socket.gethostname())
        and any(each.host == server.machine for each in live_workers())
    ):
        raise CannotMeasure(
            f"{target} is serving on {server.machine}, and this job ran on {socket.gethostname()}. "
            "Run the command there, or give the target a queue that only that machine's workers serve."
        )
