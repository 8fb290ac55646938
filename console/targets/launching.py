"""Chooses the way to a target's server."""

from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.endpoint import Endpoint
from benchmarks.launchers.base import Attached, Launcher
from benchmarks.launchers.local import LocalLauncher
from console.targets.secrets import Secrets
from console.targets.spec import TargetSpec


@contextmanager
def launcher_for(spec: TargetSpec, secrets: Secrets) -> Iterator[Launcher]:
    """However the block ends, the target is left as it was found."""
    launcher: Launcher
    if spec.command is None:
        launcher = Attached(
            Endpoint(url=spec.url, api_key=secrets.api_key, headers=secrets.headers, ca_pem=spec.ca_pem)
        )
    else:
        launcher = LocalLauncher(
            engine=spec.engine,
            command=spec.command_with({}),
            secrets=secrets.command,
            api_key=secrets.api_key,
            start_timeout_s=spec.start_timeout_s,
        )
    try:
        yield launcher
    finally:
        launcher.stop()
