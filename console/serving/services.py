"""Starting and stopping a target's lasting server, and what may be done to a target that has one."""

from benchmarks.endpoint import Endpoint
from benchmarks.errors import BadInput
from console.jobs.services import submit
from console.serving.models import Server, Upkeep
from console.targets.models import Target
from console.targets.secrets import Secrets

_LAUNCH_FIELDS = ("url", "command", "engine", "knobs", "declared_knobs", "serve_at", "queue", "gpu_set")


def is_serving(target: Target) -> bool:
    return bool(target.pk) and Server.objects.filter(target=target).exists()


def endpoint_of(target: Target) -> Endpoint | None:
    """Where real traffic goes: an attached target's URL, or a managed one's lasting server. None if it is stopped."""
    if target.url:
        secrets = Secrets.unseal(target.sealed_secrets)
        return Endpoint(url=target.url, api_key=secrets.api_key, headers=secrets.headers, ca_pem=target.ca_pem)
    server = Server.objects.filter(target=target).exclude(url="").first()
    return Endpoint(url=server.url, api_key=Secrets.unseal(server.sealed_secrets).api_key) if server else None


def start_upkeep(target: Target, *, stops: bool = False, created_by: str, inline: bool = False) -> Upkeep:
    require_managed(target)
    upkeep = Upkeep(**target.job_fields(), stops=stops, created_by=created_by, inline=inline)
    submit(upkeep)
    return upkeep


def require_managed(target: Target) -> None:
    if not target.command:
        raise BadInput(
            f"{target} is attached by its URL, so tailtuner cannot restart it. Give it a launch command.",
            field="target",
        )


def refusal_to_restart(name: str) -> BadInput:
    return BadInput(
        f"{name} is serving, and this would restart it. Tune a staging target and roll the winner out, "
        "or allow the restarts (--allow-restart).",
        field="may_restart",
    )


def check_edit(target: Target) -> None:
    """Saving another launch would have the reconciler restart production with no guard."""
    if not is_serving(target):
        return
    stored = Target.objects.get(pk=target.pk)
    same = stored.spec.command == target.spec.command and all(
        getattr(stored, name) == getattr(target, name) for name in _LAUNCH_FIELDS if name != "command"
    )
    if not same or Secrets.unseal(stored.sealed_secrets) != Secrets.unseal(target.sealed_secrets):
        raise BadInput(
            f"{stored} is serving. Change its knobs with a rollout, or stop it before you change how it is launched."
        )


def check_removal(target: Target) -> None:
    if is_serving(target):
        raise BadInput(f"{target} is serving. Stop it first, or its server would be left with nobody to end it.")
