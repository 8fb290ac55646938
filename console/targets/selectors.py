"""Finding targets, where they serve, and what they look like as JSON."""

from collections import defaultdict
from typing import Any, NamedTuple

from django.db.models import Q
from msgspec.structs import replace

from benchmarks.endpoint import Endpoint
from benchmarks.errors import BadInput
from benchmarks.power.spec import MeterSpec
from console.core.secrets import Secrets
from console.jobs.models import ACTIVE_STATES, Job, State
from console.jobs.services import job_models
from console.jobs.target_spec import TargetSpec
from console.targets.models import Check, Server, Setting, Target, outage_checked, peak_asked

SERVING = Q(server__isnull=False)  # `is_serving`, for stored targets.
CHANGEABLE = Q(command__isnull=False) | Q(live_rollouts=True)  # By a rollout.
_FOR_FACTSHEETS = ("price_per_hour", "currency", "grid_g_per_kwh", "pue", "model_revision", "intended_use", "limits")
_PLAIN_IN_JSON = ("power_url", "queue", "gpu_model", "gpu_count", "live_rollouts", "live_studies", *_FOR_FACTSHEETS)


class ActiveJob(NamedTuple):
    label: str
    url: str
    is_queued: bool


def target_named(name: str) -> Target:
    if target := Target.objects.filter(name=name).first():
        return target
    names = ", ".join(Target.objects.values_list("name", flat=True)[:20]) or "none yet"
    raise BadInput(f"There is no target {name!r} (stored: {names}). Add it with: tailtuner target add")


def is_serving(target: Target) -> bool:
    return bool(target.spec.launcher.kubernetes or (target.pk and serving_target(target.pk)))


def serving_target(target_id: int | None) -> Target | None:
    """As it is now: a job's snapshot may be from before a rollout."""
    return Target.objects.filter(SERVING, pk=target_id or 0).select_related("server").first()


def endpoint_of(target: Target) -> Endpoint | None:
    """Where real traffic goes: an attached target's URL, or a managed one's server. None if that is stopped."""
    if target.url or target.spec.launcher.kubernetes:
        return given_endpoint(target.spec, Secrets.unseal(target.sealed_secrets))
    server = Server.objects.filter(target=target).exclude(url="").first()
    return Endpoint(url=server.url, api_key=Secrets.unseal(server.sealed_secrets).api_key) if server else None


def given_endpoint(spec: TargetSpec, secrets: Secrets) -> Endpoint:
    """Of a server whose URL is not ours to choose: an attached one, or a Deployment."""
    cluster = spec.launcher.kubernetes
    url, api_key = cluster.url if cluster else spec.url, secrets.api_key or secrets.command.get("API_KEY", "")
    return Endpoint(url=secrets.url_to_call(url), api_key=api_key, headers=secrets.headers, ca_pem=spec.ca_pem)


def given_meter(spec: TargetSpec, job: Job) -> MeterSpec | None:
    """With its URL whole. A rollout keeps no secrets, and uses its target's."""
    secrets = Secrets.unseal_or_empty(job.sealed_secrets or (job.target.sealed_secrets if job.target else ""))
    return spec.meter and replace(spec.meter, url=secrets.url_to_call(spec.meter.url))


def outage_warnings(target: Target) -> list[str]:
    """What else breaks while its server is stopped or restarts."""
    return [each for _, sentences in outage_checked.send(Target, target=target) for each in sentences or ()]


def measured_peak_rps(target: Target | None) -> float | None:
    """Of its real traffic, in the last week. None if too little of that was seen."""
    answers = peak_asked.send(Target, target=target) if target and target.pk else []
    return next((float(peak) for _, peak in answers if peak), None)


def active_jobs() -> defaultdict[int, list[ActiveJob]]:
    """By target. A study or a rollout stands for its runs."""
    jobs = defaultdict(list)
    models: list[Any] = [each for each in job_models().values() if each.takes_lease]
    for model in models:
        active = model._default_manager.filter(state__in=ACTIVE_STATES, target__isnull=False).order_by("pk")
        if model.kind == "run":
            active = active.filter(study=None, rollouts=None)
        for pk, target_id, state in active.values_list("pk", "target", "state"):
            url = model(pk=pk, target_id=target_id).get_absolute_url()
            jobs[target_id].append(ActiveJob(f"{model.kind.capitalize()} {pk}", url, state == State.QUEUED))
    return jobs


def latest_check(target: Target) -> Check | None:
    """A test of what the target was before an edit says nothing of it now."""
    check, spec = target.check_set.first(), target.spec
    names = ("url", "model", "knobs", "command", "launcher", "power_url", "power_gpus", "gpu_count")
    return check if check and all(getattr(check.spec, name) == getattr(spec, name) for name in names) else None


def target_json(target: Target) -> dict[str, Any]:
    spec, server = target.spec, getattr(target, "server", None)
    return {
        "name": spec.name,
        "kind": "managed" if spec.command else "attached",
        "url": spec.url or (server and server.url) or None,
        "serving": bool(server) if spec.command else None,
        "command": str(spec.command_with({})) if spec.command else None,
        "launcher": target.launcher or None,
        "image": spec.image or None,
        "engine": spec.engine_name,
        "knobs": spec.knobs,
        "gpus": spec.gpus_with({}),
    } | {name: None if (value := getattr(spec, name)) == "" else value for name in _PLAIN_IN_JSON}


def setting_json(setting: Setting) -> dict[str, Any]:
    same = {name: getattr(setting, name) for name in ("knobs", "standing", "why")}
    same |= {"command": setting.command if setting.target.command else None, "image": setting.image or None}
    return {"setting": setting.pk, "since": setting.since.isoformat()} | same
