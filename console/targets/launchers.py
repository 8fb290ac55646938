"""Chooses the launcher for a target."""

from django.conf import settings
from django.utils.crypto import salted_hmac

from benchmarks.launchers.address import parse_address
from benchmarks.launchers.base import Attached, Host, Launcher
from benchmarks.launchers.kubernetes.cluster import Cluster
from benchmarks.launchers.kubernetes.launcher import KubernetesLauncher
from benchmarks.launchers.local import LocalLauncher, Placement
from benchmarks.launchers.remote import RemoteLauncher, RemotePlacement
from console.core.secrets import Secrets
from console.jobs.target_spec import TargetSpec
from console.targets.selectors import given_endpoint


def new_launcher(spec: TargetSpec, secrets: Secrets) -> Launcher:
    return new_host(spec, secrets, target_id=None) if spec.command else Attached(given_endpoint(spec, secrets))


def new_host(spec: TargetSpec, secrets: Secrets, *, target_id: int | None) -> Host:
    """Only with the number of a stored target can it keep a persistent server."""
    if spec.launcher.kubernetes:
        return deployment_host(spec, secrets, target_id=target_id)
    folder = settings.HOME / "servers" / str(target_id)
    address = parse_address(spec.serve_at, field="serve_at") if target_id else None
    if spec.launcher:
        return RemoteLauncher(
            spec.launcher,
            engine=spec.engine,
            command=spec.command_with({}),
            secrets=secrets.command,
            api_key=secrets.api_key,
            ssh_key=secrets.ssh_key,
            start_timeout_s=spec.start_timeout_s,
            trial_slot=f"trial-{_own_name(spec.resource)}",
            placement=address and RemotePlacement(address, f"server-{_own_name(target_id)}", folder),
        )
    return LocalLauncher(
        engine=spec.engine,
        command=spec.command_with({}),
        secrets=secrets.command,
        api_key=secrets.api_key,
        start_timeout_s=spec.start_timeout_s,
        placement=address and Placement(address, folder),
    )


def deployment_host(spec: TargetSpec, secrets: Secrets, *, target_id: int | None) -> KubernetesLauncher:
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
    )


def _own_name(subject: object) -> str:
    """The same for every worker of a fleet, and another for each other console that uses the same machine."""
    return salted_hmac("tailtuner.launchers", str(subject), algorithm="sha256").hexdigest()[:12]
