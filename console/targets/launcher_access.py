"""The part of `set_access` that concerns where a managed server runs."""

from typing import Any

from benchmarks.engines.command import Command
from benchmarks.errors import BadInput, CannotMeasure
from benchmarks.launchers.address import parse_address
from benchmarks.launchers.kubernetes.cluster import Cluster, check_kubeconfig
from benchmarks.launchers.kubernetes.launcher import read_launch
from benchmarks.launchers.remote import with_secrets_in_variables
from benchmarks.launchers.settings import LauncherSettings, checked_launcher
from benchmarks.launchers.ssh import check_private_key
from benchmarks.power.spec import NVML
from console.core.secrets import Secrets
from console.targets.models import Target


def chosen_launcher(
    target: Target, given: LauncherSettings | dict[str, Any] | None, *, is_attached: bool, is_admin: bool
) -> LauncherSettings:
    stored = target.spec.launcher
    launcher = (LauncherSettings() if is_attached else stored) if given is None else checked_launcher(given)
    if launcher != stored and not is_admin:
        raise BadInput("Only an admin may set or remove a launcher. Ask one.", field="launcher")
    if launcher and is_attached:
        raise BadInput(
            "A URL attaches a server that someone else launches. Give a launch command instead, or for a Deployment "
            "the URL of its Service (--kubernetes-url).",
            field="url",
        )
    return launcher


def launcher_secrets(
    launcher: LauncherSettings, kept: Secrets, *, ssh_key: str | None, kubeconfig: str | None, is_admin: bool
) -> dict[str, str]:
    if not is_admin and (ssh_key is not None or kubeconfig is not None):
        raise BadInput("Only an admin may set or remove a launcher's credentials. Ask one.", field="launcher")
    if ssh_key and not launcher.ssh:
        raise BadInput("An SSH key was given, but no machine. Give one (--ssh).", field="ssh_key")
    if kubeconfig and not launcher.kubernetes:
        raise BadInput("A kubeconfig was given, but no Deployment. Give one (--kubernetes).", field="kubeconfig")
    return {
        "ssh_key": (kept.ssh_key if ssh_key is None else check_private_key(ssh_key)) if launcher.ssh else "",
        "kubeconfig": (kept.kubeconfig if kubeconfig is None else check_kubeconfig(kubeconfig))
        if launcher.kubernetes
        else "",
    }


def deployments_command(
    target: Target, launcher: LauncherSettings, typed: str, kubeconfig: str
) -> tuple[Command, dict[str, str]]:
    """Asks the cluster only for a Deployment that is new to the target, so that other edits need no connection."""
    spec, cluster = target.spec, launcher.kubernetes
    assert cluster
    if spec.engine.wrap:
        raise BadInput(f"{spec.engine_name} keeps its settings in files, which a patch cannot change.", field="engine")
    if typed.strip() not in ("", str(spec.command)):
        raise BadInput("A Deployment's command is read from the Deployment. Leave it out.", field="command")
    if spec.command and cluster.is_same_as(spec.launcher.kubernetes):
        return spec.command, {}
    try:
        launch = read_launch(Cluster(cluster, kubeconfig), spec.engine)
    except CannotMeasure as error:
        raise BadInput(str(error), field="kubernetes") from None
    target.knobs = {}
    return launch.command, launch.secrets


def check_launch(target: Target, secrets: Secrets) -> None:
    spec, ssh = target.spec, target.spec.launcher.ssh
    if spec.launcher.is_remote and spec.power_url == NVML:
        raise BadInput(
            "NVML reads the worker's own GPUs, and this server runs elsewhere. Give a dcgm-exporter's URL.",
            field="power_url",
        )
    if spec.launcher.kubernetes and spec.serve_at:
        raise BadInput("A Deployment serves behind its Service. Leave the address out.", field="serve_at")
    if ssh and ssh.direct and spec.serve_at and parse_address(spec.serve_at, field="serve_at").is_loopback:
        raise BadInput(
            "Without a tunnel, that machine's loopback cannot be reached. Serve at 0.0.0.0:PORT.", field="serve_at"
        )
    if spec.command and (ssh or spec.launcher.docker):
        with_secrets_in_variables(spec.engine, spec.command, has_api_key=bool(secrets.api_key))
