"""Chooses the launcher for a target, and reads the config file that its command names."""

import re
from typing import Any

import msgspec
from django.conf import settings
from django.utils.crypto import salted_hmac
from msgspec.structs import replace

from benchmarks.engines.command import Command
from benchmarks.engines.shell import require_own_process
from benchmarks.errors import BadInput
from benchmarks.launchers.address import parse_address
from benchmarks.launchers.base import Attached, Host, Placement
from benchmarks.launchers.kubernetes.cluster import Cluster
from benchmarks.launchers.kubernetes.launcher import KubernetesLauncher
from benchmarks.launchers.local import LocalLauncher
from benchmarks.launchers.remote import RemoteLauncher, read_file
from console.core.secrets import Secrets
from console.jobs.launch import Launch
from console.jobs.target_spec import TargetSpec
from console.targets.models import Server, Target
from console.targets.selectors import given_endpoint, is_serving


def new_host(spec: TargetSpec, secrets: Secrets, *, target_id: int | None, live_token: str = "") -> Host:
    """Only with the number of a stored target can it keep a persistent server. With a token, that has the plug-in."""
    if spec.launcher.kubernetes:
        return deployment_host(spec, secrets, target_id=target_id, live_token=live_token)
    folder = settings.HOME / "servers" / str(target_id)
    address = parse_address(spec.serve_at, field="serve_at") if target_id else None
    launch: dict[str, Any] = {"engine": spec.engine, "command": spec.command_with({}), "secrets": secrets.command}
    launch |= {"api_key": secrets.api_key, "start_timeout_s": spec.start_timeout_s, "live_token": live_token}
    placement = address and Placement(address, folder, f"server-{_own_name(target_id)}")
    if not spec.launcher:
        return LocalLauncher(**launch, placement=placement)
    slot = f"trial-{_own_name(spec.resource)}"
    return RemoteLauncher(spec.launcher, **launch, ssh_key=secrets.ssh_key, trial_slot=slot, placement=placement)


def serving_host(target: Target, launch: Launch | None = None) -> Host | Attached:
    """For its own command and image, or for those of `launch`."""
    spec, secrets = target.spec.launching(launch or Launch()).holding({}), Secrets.unseal(target.sealed_secrets)
    if not spec.command:
        return Attached(given_endpoint(spec, secrets))
    token = live_token(target) if target.live_rollouts or target.live_studies else ""
    host = new_host(spec, secrets, target_id=target.pk, live_token=token)
    if isinstance(host, KubernetesLauncher):
        host.in_force, host.own_images = target.spec.command, own_images(target)
        host.image = spec.image if len(host.own_images | {spec.image}) > 1 else ""
    return host


def handover_of(target: Target, launch: Launch) -> dict[str, str] | None:
    """The change to these settings, if only its owners may make it. It asks the cluster."""
    if target.spec.launcher.kubernetes and isinstance(host := serving_host(target, launch), KubernetesLauncher):
        return msgspec.to_builtins(host.handover(launch.knobs))
    return None


def own_images(target: Target) -> set[str]:
    """Those that we may have given a Deployment: the one in force, and those of a change that has not ended."""
    rows = (Server.objects.filter(target=target.pk).first(), target.history.first())
    return {target.pod_image, *(row.image for row in rows if row)} - {""}


def deployment_host(
    spec: TargetSpec, secrets: Secrets, *, target_id: int | None, live_token: str = ""
) -> KubernetesLauncher:
    assert spec.launcher.kubernetes
    assert spec.command
    return KubernetesLauncher(
        Cluster(spec.launcher.kubernetes, secrets.kubeconfig),
        engine=spec.engine,
        command=spec.command,
        knobs=spec.knobs,
        endpoint=given_endpoint(spec, secrets),
        start_timeout_s=spec.start_timeout_s,
        may_restart=spec.may_restart,
        signature=_own_name(target_id),
        live_token=live_token,
        secrets=secrets.command,
    )


def live_token(target: Target) -> str:
    """The one that an admin gave, or for a server that we start, one that every worker can work out."""
    own = salted_hmac("tailtuner.live", str(target.pk), algorithm="sha256").hexdigest() if target.command else ""
    return Secrets.unseal(target.sealed_secrets).live_token or own


def read_config(target: Target) -> None:
    """Fills in the settings of its command's --config file as they are now, without saving.

    A target that is serving keeps those that it started with.
    """
    if not is_serving(target) and (command := _with_config(target)):
        target.spec.engine.require_settable(command, target.knobs)
        target.command = command.stored()


def refresh_launch(target: Target) -> None:
    """Before a job is planned, so that it reports the settings that the server will have."""
    spec, stored = target.spec, target.spec.command
    if not (stored and (command := _with_config(target))):
        return
    if not is_serving(target):
        require_own_process(command.argv)  # An earlier release stored any command.
        spec.engine.require_settable(command, spec.knobs)
    elif stored.config and command.config not in ((), stored.config):
        raise BadInput(
            f"{spec.engine.syntax.config_path(command)} has changed since {target} began to serve, so its settings are "
            "in doubt. Put the file back, or stop the target and start it again."
        )
    elif stored.config or spec.engine.apply(command, spec.knobs).argv != spec.command_with({}).argv:
        return  # Another launch would have the reconciler restart it.
    if command != stored:
        target.command = command.stored()
        if target.pk:
            target.save(update_fields=["command"])


def with_config(target: Target, launch: Launch) -> Launch:
    """Whole. Another command than the target's gets the settings that its --config file has now."""
    launch = target.spec.whole(launch)
    command = None if launch.has_command_of(target.spec.launch) else _with_config(target.launching(launch), is_new=True)
    return replace(launch, command=command or launch.command)


def _with_config(target: Target, *, is_new: bool = False) -> Command | None:
    """None for a target that has no command, or takes it from a Deployment, whose files are out of reach."""
    spec = target.spec
    if not spec.command or spec.launcher.kubernetes:
        return None
    command, syntax = replace(spec.command, config=()), spec.engine.syntax
    is_ignored = syntax.reads_config and re.search(r" serve .*--config=\S+\.ya?ml", str(command))
    if is_ignored and (is_new or not is_serving(target)):
        raise BadInput(f"{spec.engine_name} ignores --config=FILE. Write a space in place of the =.", field="command")
    if path := syntax.config_path(command):
        text = read_file(spec.launcher, path, ssh_key=Secrets.unseal_or_empty(target.sealed_secrets).ssh_key)
        command = command if text is None else syntax.with_config(command, text)
        spec.engine.knobs_in(command)  # Settings that cannot be read are never stored.
    return command


def _own_name(subject: object) -> str:
    """The same for every worker of a console, and another for each other console that uses the same machine."""
    return salted_hmac("tailtuner.launchers", str(subject), algorithm="sha256").hexdigest()[:12]
