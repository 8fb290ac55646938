"""Making and changing targets."""

from typing import Any
from urllib.parse import urlsplit

from benchmarks.addresses import check_host
from benchmarks.endpoint import check_api_key, normalise_url, parse_headers, trusting
from benchmarks.engines.command import Command, parse_command
from benchmarks.engines.knobs import engine_part
from benchmarks.errors import BadInput
from benchmarks.launchers.address import parse_address
from benchmarks.launchers.settings import LauncherSettings
from benchmarks.power.spec import LONGEST_IDLE_S, NVML, SHORTEST_IDLE_S, check_power_url
from benchmarks.reports.footprint import check_footprint_inputs
from console.core.secrets import Secrets
from console.jobs.queues import check_queue
from console.jobs.services import submit
from console.serving.services import is_serving
from console.targets.launcher_access import check_launch, chosen_launcher, deployments_command, launcher_secrets
from console.targets.limits import check_operators_edit, check_operators_knobs
from console.targets.models import Check, Target


def set_access(
    target: Target,
    *,
    url: str = "",
    command: str = "",
    api_key: str | None = None,
    headers: list[str] | None = None,
    settings: list[str] | None = None,
    declarations: list[str] | None = None,
    launcher: LauncherSettings | dict[str, Any] | None = None,
    ssh_key: str | None = None,
    kubeconfig: str | None = None,
    may_set_command: bool,
) -> None:
    """Checks and fills in how a target is reached, without saving it. None keeps what is stored.

    `may_set_command` says that an admin asks, who alone may also set credentials and a launcher. An empty `launcher`
    means the worker's own machine. A Deployment takes no `command`: that is read from its cluster.
    """
    place = chosen_launcher(target, launcher, is_attached=bool(url.strip()), is_admin=may_set_command)
    if bool(url.strip()) == bool(command.strip() or place.kubernetes):
        raise BadInput("Give either a URL (attached) or a launch command (managed).", field="url")
    launch, typed_secrets = _typed_command(target, "" if place.kubernetes else command, is_admin=may_set_command)
    if not may_set_command and not place.kubernetes and (launch != target.spec.command or typed_secrets):
        raise BadInput("Only an admin may set or remove a launch command. Ask one, or attach a URL.", field="command")
    if not may_set_command and (api_key is not None or headers is not None):
        raise BadInput("Only an admin may set or remove a key or headers. Ask one.", field="api_key")
    if declarations is not None:
        declared = [line.strip() for line in declarations if line.strip()]
        if not may_set_command and declared != target.declared_knobs:
            raise BadInput("Only an admin may declare knobs.", field="declared_knobs")
        target.declared_knobs = declared
    check_place(target)
    _check_meter(target)
    if new_url := normalise_url(url) if url.strip() else "":
        check_host(new_url, field="url")
    stored = Secrets.unseal_or_empty(target.sealed_secrets)
    logins = launcher_secrets(place, stored, ssh_key=ssh_key, kubeconfig=kubeconfig, is_admin=may_set_command)
    if place.kubernetes:
        launch, typed_secrets = deployments_command(target, place, command, logins["kubeconfig"])
    is_same_server = (new_url, _service_url(place)) == (target.url, _service_url(target.spec.launcher))
    kept = stored if is_same_server else Secrets()  # A key never follows a changed URL.
    placeholders = launch.placeholders() if launch else set()
    secrets = Secrets(
        api_key=kept.api_key if api_key is None else check_api_key(api_key),
        headers=kept.headers if headers is None else parse_headers(headers),
        command={name: value for name, value in (kept.command | typed_secrets).items() if name in placeholders},
        **logins,
    )
    target.sealed_secrets, target.launcher = secrets.seal(), place.stored()
    target.url, target.command = new_url, launch.stored() if launch else None
    check_launch(target, secrets)
    if target.ca_pem:
        trusting(target.ca_pem)
    as_found = target.spec
    _set_knobs(target, settings)
    if not may_set_command:
        check_operators_edit(target)
        check_operators_knobs(as_found, target.knobs.items(), field="settings")


def check_place(target: Target) -> None:
    """Where its jobs run, and where it listens."""
    target.queue = target.queue and check_queue(target.queue)
    target.serve_at = target.serve_at and str(parse_address(target.serve_at, field="serve_at"))


def check_figures(target: Target) -> None:
    """The inputs of its energy, carbon and cost. Comes after `set_access`."""
    check_footprint_inputs(price_per_hour=target.price_per_hour, grid_g_per_kwh=target.grid_g_per_kwh, pue=target.pue)
    if target.idle_s is not None and not SHORTEST_IDLE_S <= target.idle_s <= LONGEST_IDLE_S:
        raise BadInput(
            f"The idle time is {target.idle_s:g} s. Give {SHORTEST_IDLE_S} to {LONGEST_IDLE_S} s.", field="idle_s"
        )
    if target.idle_s and not target.spec.meter:
        raise BadInput("Idle power needs a meter. Give one (--power-url), or leave the idle time out.", field="idle_s")
    host = urlsplit(target.url).hostname
    if target.power_url == NVML and host not in (None, "localhost", "127.0.0.1", "::1") and not target.power_gpus:
        raise BadInput(
            f"NVML reads the GPUs of the machine that sends the load, and the server is at {host}. If that is the same "
            "machine, list the server's GPUs (--power-gpus). Otherwise give a dcgm-exporter's URL.",
            field="power_url",
        )


def start_check(target: Target, *, created_by: str, inline: bool = False) -> Check:
    check = Check(**target.job_fields(), created_by=created_by, inline=inline)
    if target.command is None or target.launcher:  # It disturbs nothing, so it need not wait for a running job.
        check.target_snapshot["gpu_set"] = f"connection test of {target.name}"
    submit(check)
    return check


def target_named(name: str) -> Target:
    if target := Target.objects.filter(name=name).first():
        return target
    names = ", ".join(Target.objects.values_list("name", flat=True)[:20]) or "none yet"
    raise BadInput(f"There is no target {name!r} (stored: {names}). Add it with: tailtuner target add")


def _typed_command(target: Target, text: str, *, is_admin: bool) -> tuple[Command | None, dict[str, str]]:
    """An earlier release may have left a secret in the stored one. To conceal it is to change the launch."""
    stored = target.spec.command
    if stored and text.strip() == str(stored) and (not is_admin or is_serving(target)):
        return stored, {}
    return parse_command(text) if text.strip() else (None, {})


def _check_meter(target: Target) -> None:
    if target.power_url:
        stored = Target.objects.filter(pk=target.pk).first() if target.pk else None
        target.power_url = check_power_url(target.power_url, stored=stored.power_url if stored else "")
    if target.power_url not in ("", NVML):
        check_host(target.power_url, field="power_url")


def _set_knobs(target: Target, settings: list[str] | None) -> None:
    engine = target.spec.engine
    if settings is not None:
        target.knobs = engine.parse_assignments(settings)
    if target.knobs != engine_part(target.knobs):
        raise BadInput("Concurrency and rate belong to a run, not to a target. Leave them out.", field="settings")
    if target.command is None and target.knobs:
        raise BadInput("An attached target's settings cannot be changed from here. Leave them out.", field="settings")
    if target.command:
        engine.knobs_in(target.spec.command_with({}))  # Speculative settings that cannot be read fail now, not later.


def _service_url(launcher: LauncherSettings) -> str:
    return launcher.kubernetes.url if launcher.kubernetes else ""
