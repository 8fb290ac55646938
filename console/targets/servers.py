"""A target's server in the hands of the job that holds its lease: serving, restarting, and putting it back."""

import os
import socket
import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from django.conf import settings
from django.db import transaction
from msgspec.structs import replace

from benchmarks.deadlines import current_deadline
from benchmarks.endpoint import Endpoint
from benchmarks.engines.knobs import Knobs
from benchmarks.errors import BadInput, CannotMeasure, ServerFailed
from benchmarks.launchers.address import steady_address
from benchmarks.launchers.base import Launcher
from benchmarks.launchers.health import failure_with_log
from benchmarks.launchers.kubernetes.launcher import KubernetesLauncher
from benchmarks.processes import python_module
from benchmarks.servers.discovery import served_model, token_problem
from console.core.secrets import Secrets
from console.jobs.claims import Claim
from console.jobs.models import Job
from console.jobs.workers import live_workers
from console.targets.history import note_return, note_setting
from console.targets.launchers import deployment_host, new_host, new_launcher
from console.targets.models import Server, Target, drain_requested, restored, serving_resumed
from console.targets.selectors import serving_target

_FIRST_TOKEN_TIMEOUT_S = 120.0  # The first request can compile kernels.
_TRIAL_SERVER_ENDS_S = 6  # After its parent's death. Until then it holds the GPU.
_UNLESS_TOLD = 'read -r _ || { sleep "$1"; shift; exec "$@"; }'


class ServerController:
    """Starts, restarts and stops the server that outlives the console."""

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
        serving_resumed.send(ServerController, target=self.target, claim=self._claim)
        return endpoint

    def drain(self) -> None:
        """Its gateways send it nothing until it is served again, or the job ends."""
        if not self.target.spec.launcher.kubernetes:  # A Deployment replaces its pods one by one, and goes on serving.
            drain_requested.send(ServerController, target=self.target, claim=self._claim)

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
            restored.send(ServerController, target=target)

        self._claim.write(note)

    def retire(self) -> None:
        self.drain()
        self._claim.write(lambda: None)  # Raises if the lease is lost: the server may be a successor's by now.
        self.host.retire()
        self._claim.write(lambda: Server.objects.filter(target=self.target).delete())

    def _store(self, **values: str) -> None:
        self._claim.write(lambda: Server.objects.update_or_create(target=self.target, defaults=values))


@contextmanager
def launcher_for(job: Job, claim: Claim) -> Iterator[Launcher]:
    """However the job ends, the target is left as it was found."""
    target = serving_target(job.target_id) if job.spec.command else None
    with ExitStack() as leaving:
        launcher = (
            _ServingLauncher(job, ServerController(target, claim), leaving)
            if target
            else new_launcher(job.spec, job.secrets)
        )
        try:
            yield launcher
        finally:
            launcher.stop()


class _ServingLauncher:
    """A target that is serving is measured as it runs, until other knobs are asked for."""

    def __init__(self, job: Job, controller: ServerController, leaving: ExitStack) -> None:
        self._job, self._controller, self._leaving = job, controller, leaving
        spec = replace(job.spec, serve_at=controller.target.serve_at)
        self._trials = new_host(spec, job.secrets, target_id=controller.target.pk)
        self._current: Launcher = controller.host

    def start(self, knobs: Knobs, should_stop: Callable[[], bool]) -> Endpoint:
        spec, in_force = self._job.spec, self._controller.target.spec
        if self._current is not self._trials:
            if spec.launcher.kubernetes and spec.command != in_force.command:
                raise CannotMeasure(f"The owners of {spec.name} have changed its arguments. Start again with those.")
            if (spec.command, spec.holding(spec.knobs | knobs).own_knobs) == (in_force.command, in_force.own_knobs):
                return self._controller.serve(in_force.knobs, should_stop)
            if not spec.may_restart:
                raise refusal_to_restart(spec.name)
            self._leaving.enter_context(watchdog(self._job, pause_s=_TRIAL_SERVER_ENDS_S))
            self._leaving.callback(self._controller.host.stop)
            self._leaving.callback(self._controller.restore)
            self._controller.drain()
            self._current = self._trials
        return self._trials.start(knobs, should_stop)

    def check_knobs(self, names: list[str], should_stop: Callable[[], bool]) -> None:
        self._trials.check_knobs(names, should_stop)

    def death(self) -> ServerFailed | None:
        return self._current.death()

    def log_tail(self) -> str:
        return self._current.log_tail()

    def stop(self) -> None:
        self._current.stop()


@contextmanager
def watchdog(job: Job, *, pause_s: int = 0) -> Iterator[None]:
    """If we die or lose our lease inside the block, a detached process waits `pause_s`, and restores the target.

    Without a fleet, nobody else may be left to bring it back.
    """
    if settings.HAS_SHARED_BROKER and not job.inline:
        yield
        return
    restore = [*python_module("console.cli"), "target", "restore", "--", job.spec.name]
    with settings.LOG_FILE.open("ab") as log:
        watcher = subprocess.Popen(
            ["/bin/sh", "-c", _UNLESS_TOLD, "sh", str(pause_s), *restore],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=os.environ | {"TAILTUNER_HOME": str(settings.HOME)},
            start_new_session=True,
        )
    try:
        yield
    finally:
        if current_deadline().has_run_out:  # As after a freeze. We may no longer put the target back ourselves.
            assert watcher.stdin
            watcher.stdin.close()
            threading.Thread(target=watcher.wait, daemon=True).start()
        else:
            watcher.communicate(b"\n")


def refusal_to_restart(name: str) -> BadInput:
    return BadInput(
        f"{name or 'The Deployment'} is serving, and this would restart it. Tune a staging target and roll the winner "
        "out, or allow the restarts (--allow-restart).",
        field="may_restart",
    )


def adopt_owners_changes(target: Target, write: Callable[[Callable[[], None]], None] = lambda work: work()) -> None:
    """Arguments that others gave a Deployment become its command, so that they are reported and never undone."""
    if not (target.pk and target.spec.launcher.kubernetes):
        return
    spec, secrets = target.spec, Secrets.unseal(target.sealed_secrets)
    launch = deployment_host(spec, secrets, target_id=target.pk).owners_launch()
    if not launch or (launch.command, launch.secrets, {}) == (spec.command, secrets.command, spec.knobs):
        return

    @transaction.atomic
    def adopt() -> None:
        target.command, target.knobs = launch.command.stored(), {}
        target.sealed_secrets = replace(secrets, command=launch.secrets).seal()
        target.save(update_fields=["command", "knobs", "sealed_secrets"])
        note_setting(target, {}, why="The Deployment was changed by its owners")

    write(adopt)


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
