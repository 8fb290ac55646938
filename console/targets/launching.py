"""Chooses the launcher for a target."""

from django.conf import settings

from benchmarks.endpoint import Endpoint
from benchmarks.launchers.address import parse_address
from benchmarks.launchers.base import Attached, Host, Launcher
from benchmarks.launchers.local import LocalLauncher, Post
from console.targets.secrets import Secrets
from console.targets.spec import TargetSpec


def new_launcher(spec: TargetSpec, secrets: Secrets) -> Launcher:
    if spec.command is None:
        return Attached(Endpoint(url=spec.url, api_key=secrets.api_key, headers=secrets.headers, ca_pem=spec.ca_pem))
    return new_host(spec, secrets, target_id=None)


def new_host(spec: TargetSpec, secrets: Secrets, *, target_id: int | None) -> Host:
    """Only with the number of a stored target can it keep a lasting server."""
    folder = settings.HOME / "servers" / str(target_id)
    return LocalLauncher(
        engine=spec.engine,
        command=spec.command_with({}),
        secrets=secrets.command,
        api_key=secrets.api_key,
        start_timeout_s=spec.start_timeout_s,
        post=Post(parse_address(spec.serve_at, field="serve_at"), folder) if target_id else None,
    )
