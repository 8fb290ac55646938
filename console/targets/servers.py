"""A target's server in the hands of the job that holds its lease: serving, restarting, and putting it back."""

import os
import socket
import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import httpx
from django.conf import settings
from django.db import transaction
from msgspec.structs import replace

from benchmarks.deadlines import current_deadline
from benchmarks.endpoint import Endpoint
from benchmarks.engines.catalog import VLLM
from benchmarks.engines.knobs import Knobs
from benchmarks.errors import BadInput, CannotMeasure, ServerFailed, Stopped
from benchmarks.http_client import ask, control_client, unless_stopped
from benchmarks.launchers.address import steady_address
from benchmarks.launchers.base import Attached, Launcher
from benchmarks.launchers.health import failure_with_log
from benchmarks.launchers.kubernetes.launcher import KubernetesLauncher
from benchmarks.launchers.remote import RemoteLauncher
from benchmarks.live_knobs import LiveState, read_live, set_live
from benchmarks.processes import python_module
from benchmarks.servers.discovery import list_models, served_model, token_problem
from console.core.secrets import Secrets
from console.jobs.claims import Claim
from console.jobs.launch import Launch
from console.jobs.models import Job
from console.jobs.workers import live_workers
from console.targets import live_changes
from console.targets.history import note_edit, note_return
from console.targets.launchers import deployment_host, live_token, new_host, own_images, serving_host
from console.targets.models import (
    LAUNCH_FIELDS,
    Server,
    Target,
    drain_requested,
    owners_changed,
    restored,
    serving_resumed,
)
from console.targets.selectors import endpoint_of, given_endpoint, serving_target

_FIRST_TOKEN_TIMEOUT_S = 120.0  # The first request can compile kernels.
_TRIAL_SERVER_ENDS_S = 6  # After its parent's death. Until then it holds the GPU.
_FROZEN_AFTER_S = 20.0
_NOT_FOR_STUDIES = "No admin has allowed studies to change its knobs while it serves (--live-studies on its target)."
_SEVERAL_PODS = "Its Service would pass a live change to only one of its pods."
NEW_BASE = "Another command or image takes a new server."
_ONCE_INPUT_ENDS = 'read -r _; sleep "$1"; shift; exec "$@"'


class ServerController:
    """Starts, changes and stops the server that outlives the console."""

    def __init__(self, target: Target, claim: Claim) -> None:
        self.target, self._claim = target, claim
        _require_its_machine(target)
        adopt_owners_changes(target, claim.write)
        launcher = target.spec.launcher
        if not (target.serve_at or target.has_owners):
            target.serve_at = str(steady_address()._replace(host="0.0.0.0" if launcher.is_exposed else "127.0.0.1"))
            claim.write(lambda: target.save(update_fields=["serve_at"]))
        self.host = serving_host(target)
        self._hosted = target  # With the command and image that the host launches, and the knobs in force.

    def follow_owners(self) -> None:
        """Goes on with whatever its owners have changed since."""
        before = self.target.spec.launch
        self._claim.patiently(lambda: adopt_owners_changes(self.target, self._claim.write))
        if self.target.spec.launch != before:
            self.host.stop()
            self.host, self._hosted = serving_host(self.target), self.target

    def has_lost_lease(self) -> bool:
        """All that interrupts putting a target back after a job: Stop must not leave it down."""
        return self._claim.is_lost

    def serve(self, launch: Launch, should_stop: Callable[[], bool], *, replaces_frozen: bool = True) -> Endpoint:
        """The intent is stored first, so that whoever comes after a crash knows that there should be a server."""
        target, knobs = self.target, launch.knobs
        self._store(machine="" if target.url or target.spec.launcher.is_exposed else socket.gethostname())
        why, server = self.why_restart(launch, should_stop), self._server()
        self._turn_to(launch)
        self._store(image=self._hosted.pod_image)
        if (not why or server.displaced) and self._is_frozen(should_stop):
            why = f"The server of {target} is running, but gave no answer in {_FROZEN_AFTER_S:g} s."
            self.require_restartable(why, replaces_frozen)
            self._claim.phase(f"{why} Restarting it")
            self.host.retire()  # With no drain, since its requests will never end.
        elif why:
            self.require_restartable(why, replaces_frozen or not server.displaced)
            self.drain(should_stop)
            if server.displaced and self.host.serves(knobs):  # It has the right flags, and the wrong live knobs.
                self.host.retire()
                self.require_restartable(why, not target.has_owners)
        if why or server.started_knobs is None:
            endpoint = self.host.serve(knobs, should_stop)
            self._store(started_knobs=knobs, displaced={}, live=None)
        else:
            endpoint = self.host.serve(server.started_knobs, should_stop)
        self._store(url=endpoint.url, sealed_secrets=Secrets(api_key=endpoint.api_key).seal())
        if values := self.live_values(knobs):
            state = replace(set_live(live_changes.live_endpoint(target), values), problem="")
            changed = live_changes.changes_from_flags(self._hosted, server := self._server(), knobs)
            self._store(
                displaced={name: server.displaced[name] for name in changed}, live=live_changes.stored_state(state)
            )
            endpoint = replace(endpoint, live_knobs={name: values[name] for name in changed})
        elif not self._server().live:
            self._read_route(should_stop)
        serving_resumed.send(ServerController, target=target, claim=self._claim)
        return endpoint

    def why_restart(self, launch: Launch, should_stop: Callable[[], bool]) -> str:
        """Empty if the server has these settings, or can be given them while it runs. It asks the server."""
        flags, knobs, is_hosted = self._server().flags(self.target), launch.knobs, self._is_hosted(launch)
        if (flags != knobs or not is_hosted) and isinstance(self.host, RemoteLauncher):
            self.host.open_tunnel(should_stop)  # Else a closed one would pass for a dead server.
        if not (is_hosted or serving_host(self.target, launch).serves(flags)):
            return NEW_BASE
        self._turn_to(launch)
        if not self.host.serves(flags):
            self._note(started_knobs=None, displaced={}, live=None)
            return "" if flags != knobs and self.host.serves(knobs) else "The server was not running."
        self._note(started_knobs=flags)
        if live_changes.live_values(self._hosted, self._server(), knobs):
            self._read_route(should_stop)
        return live_changes.why_restart(self._hosted, self._server(), knobs)

    def live_values(self, knobs: Knobs) -> Knobs:
        """To be set next. What they displace is stored first, so that whoever comes after a crash can put it back."""
        server = self._server()
        values, state = live_changes.live_values(self._hosted, server, knobs), live_changes.last_state(server)
        self._note(displaced={name: (state.lasting | server.displaced)[name] for name in values})
        return values

    def for_one_server(self, endpoint: Endpoint) -> Endpoint:
        """Without its token, if a change would reach only a part of the target."""
        pods = self.host.cluster.deployment()["spec"]["replicas"] if isinstance(self.host, KubernetesLauncher) else 1
        return replace(endpoint, live_token="", live_problem=_SEVERAL_PODS) if pods > 1 else endpoint

    def drain(self, should_stop: Callable[[], bool]) -> None:
        """Its gateways send it nothing until it is served again, or the job ends."""
        if not self.target.spec.launcher.kubernetes:  # A Deployment replaces its pods one by one, and goes on serving.
            drain_requested.send(ServerController, target=self.target, claim=self._claim, should_stop=should_stop)
        if should_stop():
            raise Stopped

    def check_change(self, launch: Launch, should_stop: Callable[[], bool]) -> None:
        """Refuses what cannot be served, before anything is watched or restarted."""
        host, knobs = self.host if self._is_hosted(launch) else serving_host(self.target, launch), launch.knobs
        if isinstance(host, KubernetesLauncher):
            host.check_change(knobs)
        elif host is not self.host and not isinstance(host, Attached):
            host.examine(should_stop)
            host.check_knobs(list(knobs), should_stop)
            if isinstance(host, RemoteLauncher):
                host.pull_image(should_stop)
        elif why := self.why_restart(launch, should_stop):
            self.require_restartable(why)
            host.check_knobs(list(knobs.keys() - self.target.knobs.keys()), should_stop)

    def model_names(self, endpoint: Endpoint, should_stop: Callable[[], bool]) -> list[str]:
        """Those that it lists. None, if it will not say."""
        with suppress(CannotMeasure), control_client(endpoint) as client:
            return [each["id"] for each in unless_stopped(lambda: list_models(client, endpoint, ""), should_stop)]
        return []

    def require_models(self, endpoint: Endpoint, names: list[str], should_stop: Callable[[], bool]) -> None:
        """Callers go on asking for these. Some engines answer to a name that they do not list."""
        for name in sorted(set(names) - set(self.model_names(endpoint, should_stop))) if names else ():
            attempt = partial(token_problem, endpoint, name, "completions", "chat", timeout_s=_FIRST_TOKEN_TIMEOUT_S)
            if problem := unless_stopped(attempt, should_stop):
                raise ServerFailed(
                    f"The new server does not answer to {name!r}, which its callers ask for ({problem})."
                )

    def require_tokens(self, endpoint: Endpoint, should_stop: Callable[[], bool]) -> None:
        """A server can be ready and still unable to generate."""

        def find_problem() -> str:
            model = served_model(endpoint, self.target.model, self.target.engine)
            return token_problem(endpoint, model, "completions", "chat", timeout_s=_FIRST_TOKEN_TIMEOUT_S)

        try:
            problem = unless_stopped(find_problem, should_stop)
        except CannotMeasure as error:
            raise self.host.death() or error from None
        if problem:
            sentence = f"The server is up, but gives no token ({problem})."
            raise self.host.death() or failure_with_log(sentence, self.host.log_tail())

    def restore(self, should_stop: Callable[[], bool]) -> None:
        """To the settings in force. A server that has been started goes on loading after a stop."""
        target = self.target
        self._claim.phase("Bringing the target back to its settings in force")
        self.require_tokens(self.serve(target.spec.launch, should_stop), should_stop)

        def note() -> None:
            # First, while the history still ends with what was cut short.
            restored.send(ServerController, target=target)
            note_return(target, target.spec.launch, why="Restored after an interruption")

        self._claim.write(note)

    def retire(self, should_stop: Callable[[], bool]) -> None:
        self.drain(should_stop)
        self._claim.write(lambda: None)  # Raises if the lease is lost: the server may be a successor's by now.
        self.host.retire()
        self._claim.write(lambda: Server.objects.filter(target=self.target).delete())

    def _is_hosted(self, launch: Launch) -> bool:
        return self.target.spec.whole(launch).has_base_of(self._hosted.spec.launch)

    def _turn_to(self, launch: Launch) -> None:
        """A host launches one command and image. The server itself is left as it is."""
        if not self._is_hosted(launch):
            self.host.stop()
            self._hosted = self.target.launching(replace(launch, knobs=self.target.knobs))
            self.host = serving_host(self.target, launch)

    def _is_frozen(self, should_stop: Callable[[], bool]) -> bool:
        """One that is busy still lists its models, and one that is loading refuses the connection."""
        launcher = self.target.spec.launcher
        if self.target.has_owners or not (endpoint := endpoint_of(self.target)):  # Pods have their own health checks.
            return False
        # A frozen server's backlog fills. From another machine, a broken network looks the same.
        silence = httpx.ReadTimeout if launcher.is_exposed else httpx.TimeoutException
        try:
            with control_client(endpoint) as client:
                unless_stopped(lambda: ask(client, "/v1/models", timeout_s=_FROZEN_AFTER_S), should_stop)
        except httpx.HTTPError as error:
            return isinstance(error, silence)
        return False

    def require_restartable(self, why: str, may_restart: bool = True) -> None:
        if self.target.url:
            raise BadInput(f"{self.target} is attached, so only its owner can restart it, and that is needed. {why}")
        if not may_restart:
            raise ServerFailed(f"{why} Restart it with: tailtuner target restore {self.target}")

    def _read_route(self, should_stop: Callable[[], bool]) -> None:
        if self.target.live_rollouts or self.target.live_studies or self._server().displaced:
            endpoint = self.for_one_server(live_changes.live_endpoint(self.target))
            self._note(live=live_changes.stored_state(unless_stopped(lambda: read_live(endpoint), should_stop)))

    def _server(self) -> Server:
        return self._claim.patiently(lambda: Server.objects.filter(target=self.target).first()) or Server()

    def _store(self, **values: object) -> None:
        self._claim.write(lambda: Server.objects.update_or_create(target=self.target, defaults=values))

    def _note(self, **values: object) -> None:
        """Unlike `_store`, it leaves a stopped target stopped."""
        self._claim.write(lambda: Server.objects.filter(target=self.target).update(**values))


@contextmanager
def launcher_for(job: Job, claim: Claim) -> Iterator[Launcher]:
    """However the job ends, the target is left as it was found."""
    target = serving_target(job.target_id)
    with ExitStack() as leaving:
        if not job.spec.command:
            live_knobs = target.knobs if target and target.url == job.spec.url else {}
            endpoint = replace(given_endpoint(job.spec, job.secrets), live_knobs=live_knobs)
            launcher: Launcher = Attached(_for_study(endpoint, job) if job.kind == "study" else endpoint)
        elif target:
            launcher = _ServingLauncher(job, ServerController(target, claim), leaving)
        else:
            launcher = new_host(job.spec, job.secrets, target_id=None)
        try:
            yield launcher
        finally:
            launcher.stop()


def _for_study(endpoint: Endpoint, study: Job) -> Endpoint:
    """With the token, if an admin allows that now. One that was given another URL for this job gets none."""
    target = Target.objects.filter(pk=study.target_id or 0, url=study.spec.url, live_studies=True).first()
    if target and (target.command or study.secrets.live_token):
        return replace(endpoint, live_token=live_token(target))
    return replace(endpoint, live_token="", live_problem=_NOT_FOR_STUDIES)


class _ServingLauncher:
    """A target that is serving is measured as it runs, until other knobs are asked for."""

    def __init__(self, job: Job, controller: ServerController, leaving: ExitStack) -> None:
        self._job, self._controller, self._leaving = job, controller, leaving
        spec = replace(job.spec, serve_at=controller.target.serve_at)
        self._trials = new_host(spec, job.secrets, target_id=controller.target.pk)
        self._current: Launcher = controller.host

    def start(self, knobs: Knobs, should_stop: Callable[[], bool], *, live: bool = False) -> Endpoint:
        spec, in_force = self._job.spec, self._controller.target.spec
        if self._current is not self._trials:
            is_same_base = spec.command == in_force.command and spec.image in ("", in_force.image)
            if spec.launcher.kubernetes and not is_same_base:
                raise CannotMeasure(
                    f"The owners of {spec.name}, or a rollout, have changed its arguments or image. "
                    "Start again with those."
                )
            if is_same_base and spec.holding(spec.knobs | knobs).own_knobs == in_force.own_knobs:
                endpoint = self._controller.serve(in_force.launch, should_stop, replaces_frozen=False)
                endpoint = self._controller.for_one_server(_for_study(endpoint, self._job)) if live else endpoint
                # A study that would restart it for every setting does better to start one server of its own.
                tunes_engine = live and spec.engine_name == VLLM.name and self._job.plan.engine_space  # type: ignore[attr-defined]
                may_bring_plugin = tunes_engine and spec.may_restart and endpoint.live_problem != _SEVERAL_PODS
                if not (may_bring_plugin and (read_live(endpoint) or LiveState()).problem):
                    return endpoint
            if not spec.may_restart:
                raise refusal_to_restart(spec.name)
            self._leaving.enter_context(watchdog(self._job, pause_s=_TRIAL_SERVER_ENDS_S))
            self._leaving.callback(self._controller.host.stop)
            self._leaving.callback(self._controller.restore, self._controller.has_lost_lease)
            self._controller.drain(should_stop)
            self._current = self._trials
        return self._trials.start(knobs, should_stop, live=live)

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

    Without a team installation, nobody else may be left to bring it back.
    """
    if settings.HAS_SHARED_BROKER and not job.inline:
        yield
        return
    restore = [*python_module("console.cli"), "target", "restore", "--", job.spec.name]
    with settings.LOG_FILE.open("ab") as log:
        watcher = subprocess.Popen(
            ["/bin/sh", "-c", _ONCE_INPUT_ENDS, "sh", str(pause_s), *restore],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=os.environ | {"TAILTUNER_HOME": str(settings.HOME)},
            start_new_session=True,
        )
    try:
        yield
    finally:
        if not current_deadline().has_run_out:  # Else, as after a freeze, we may not put the target back ourselves.
            watcher.kill()
        assert watcher.stdin
        watcher.stdin.close()
        threading.Thread(target=watcher.wait, daemon=True).start()


def refusal_to_restart(name: str) -> BadInput:
    return BadInput(
        f"{name or 'The Deployment'} is serving, and this would restart it. Tune a staging target and roll the winner "
        "out, or allow the restarts (--allow-restart).",
        field="may_restart",
    )


def adopt_owners_changes(target: Target, write: Callable[[Callable[[], None]], None] = lambda work: work()) -> None:
    """Arguments or an image that others gave a Deployment become its own, so that they are reported and never undone.

    Likewise, an attached server that can no longer have our live knobs has its own.
    """
    if not (target.has_owners and (server := Server.objects.filter(target=target.pk).first())):
        return
    spec, secrets, why = target.spec, Secrets.unseal(target.sealed_secrets), "The Deployment was changed by its owners"
    if spec.command:
        found, is_theirs = deployment_host(spec, secrets, target_id=target.pk).owners_launch()
        if not target.pod_image:  # An earlier release did not read it.
            target.pod_image = found.image
            write(lambda: target.save(update_fields=["pod_image"]))
        is_known = found.command == spec.command and found.secrets.items() <= secrets.command.items()
        if is_theirs := is_theirs and bool(server.flags(target) or not is_known):
            target.command, target.pod_image = found.command.stored(), found.image
            target.sealed_secrets = replace(secrets, command=found.secrets).seal()
        elif found.image not in own_images(target):  # Our knobs stand.
            target.take(Launch(target.knobs, image=found.image))
        else:
            return
    elif (state := live_changes.state_if_other(target, server)) and not state.allows(
        live_changes.live_values(target, server, spec.knobs)
    ):
        why, is_theirs = "Its owner restarted it, and the earlier settings cannot be set live", True
    else:
        return

    @transaction.atomic
    def adopt() -> None:
        if is_theirs:
            target.knobs = {}
            Server.objects.filter(target=target).update(started_knobs={}, displaced={}, live=None)
        target.save(update_fields=[*LAUNCH_FIELDS, "sealed_secrets"])
        Server.objects.filter(target=target).update(image="")
        note_edit(target, why=why)
        owners_changed.send(ServerController, target=target)

    write(adopt)


def _require_its_machine(target: Target) -> None:
    server = Server.objects.filter(target=target).first()
    is_elsewhere = server and server.machine not in ("", socket.gethostname())
    if server and is_elsewhere and any(each.host == server.machine for each in live_workers()):
        raise CannotMeasure(
            f"{target} is serving on {server.machine}, and this job ran on {socket.gethostname()}. "
            "Run the command there, or give the target a queue that only that machine's workers serve."
        )
