"""Starting and stopping a target's lasting server, and what may be done to a target that has one."""

from django.db.models import Q
from msgspec.structs import replace

from benchmarks.endpoint import Endpoint
from benchmarks.errors import BadInput
from console.core.secrets import Secrets
from console.jobs.services import submit
from console.serving.models import Server, Upkeep
from console.targets.launching import given_endpoint
from console.targets.models import Target

SERVING = Q(server__isnull=False)  # `is_serving`, for stored targets.

_LAUNCH_FIELDS = ("url", "engine", "knobs", "declared_knobs", "serve_at", "queue", "gpu_set")


def is_serving(target: Target) -> bool:
    return bool(target.spec.launcher.kubernetes or (target.pk and serving_target(target.pk)))


def serving_target(target_id: int | None) -> Target | None:
    """As it is now: a job's snapshot may be from before a rollout."""
    return Target.objects.filter(SERVING, pk=target_id or 0).select_related("server").first()


def endpoint_of(target: Target) -> Endpoint | None:
    """Where real traffic goes: an attached target's URL, or a managed one's lasting server. None if it is stopped."""
    if target.url or target.spec.launcher.kubernetes:
        return given_endpoint(target.spec, Secrets.unseal(target.sealed_secrets))
    server = Server.objects.filter(target=target).exclude(url="").first()
    return Endpoint(url=server.url, api_key=Secrets.unseal(server.sealed_secrets).api_key) if server else None


def start_upkeep(target: Target, *, stops: bool = False, created_by: str, inline: bool = False) -> Upkeep:
    require_managed(target)
    if stops and target.spec.launcher.kubernetes:
        raise BadInput(f"{target} is a Deployment, which tailtuner never stops. Scale it to 0, or delete the target.")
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
        f"{name or 'The Deployment'} is serving, and this would restart it. Tune a staging target and roll the winner "
        "out, or allow the restarts (--allow-restart).",
        field="may_restart",
    )


def check_edit(target: Target) -> None:
    """Saving another launch would have the reconciler restart production with no guard."""
    stored = Target.objects.filter(pk=target.pk).first() if target.pk else None
    deployment = stored.spec.launcher.kubernetes if stored else None
    if target.spec.launcher.kubernetes and target.knobs != (stored.knobs if stored and deployment else {}):
        raise BadInput("A Deployment's settings are its own. Change them with a rollout.", field="settings")
    if not stored or not is_serving(stored):
        return
    if deployment:  # Nothing that is saved here restarts it.
        if not deployment.is_same_as(target.spec.launcher.kubernetes):
            raise BadInput(f"{stored} is the Deployment {deployment}. Add another target for another server.")
    elif _launch_of(stored) != _launch_of(target):
        raise BadInput(
            f"{stored} is serving. Change its knobs with a rollout, or stop it before you change how it is launched."
        )


def _launch_of(target: Target) -> list[object]:
    """Without the keys of its machine, which can be replaced under a running server."""
    launcher, secrets = target.spec.launcher, replace(Secrets.unseal(target.sealed_secrets), ssh_key="")
    launcher = replace(launcher, ssh=launcher.ssh and replace(launcher.ssh, host_key=""))
    return [target.spec.command, launcher, secrets, *(getattr(target, name) for name in _LAUNCH_FIELDS)]


def check_removal(target: Target) -> None:
    if member := target.memberships.first():
        raise BadInput(f"{target} takes the traffic of the gateway {member.gateway}. Remove it there first.")
    if is_serving(target) and not target.spec.launcher.kubernetes:
        raise BadInput(f"{target} is serving. Stop it first, or its server would be left with nobody to end it.")
