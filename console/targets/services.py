"""Making, changing and removing targets, what of that takes an admin, and starting their jobs."""

import contextlib
import itertools
import math
import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Unpack
from urllib.parse import urlsplit

import httpx
from django.core.exceptions import ValidationError
from msgspec import UNSET
from msgspec.structs import replace

from benchmarks.addresses import check_host
from benchmarks.endpoint import Endpoint, check_api_key, normalise_url, parse_headers, trusting
from benchmarks.engines.catalog import engine_named
from benchmarks.engines.command import Command, parse_command
from benchmarks.engines.knobs import Knobs, Value, engine_part
from benchmarks.errors import BadInput, CannotMeasure, blaming
from benchmarks.http_client import ask_api, control_client
from benchmarks.launchers.address import parse_address
from benchmarks.launchers.kubernetes.cluster import Cluster, check_kubeconfig
from benchmarks.launchers.kubernetes.launcher import read_launch
from benchmarks.launchers.remote import with_secrets_in_variables
from benchmarks.launchers.settings import LauncherSettings, checked_launcher
from benchmarks.launchers.ssh import check_private_key
from benchmarks.options import assignments
from benchmarks.power.spec import NVML, check_power_url
from benchmarks.servers.refusals import refusal
from benchmarks.units import parse_currency
from benchmarks.urls import WITHHELD, shown_url
from console.accounts.roles import current_actor
from console.core.secrets import Secrets
from console.jobs.models import ACTIVE_STATES
from console.jobs.queues import check_queue
from console.jobs.services import Owner, submit
from console.jobs.target_spec import TargetSpec
from console.targets.launchers import read_config, refresh_launch
from console.targets.models import Check, Target, Upkeep
from console.targets.requests import PLAIN_OPTIONS, SIZE_OPTIONS, ServerRequest, launcher_from
from console.targets.selectors import is_serving, target_named
from console.targets.servers import adopt_owners_changes

_PLAIN_WORD = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]*")  # A command such as ssh hands its arguments to a shell.
# What decides where its command runs, and who receives its credentials.
_ROUTING = {
    "url": "URL",
    "queue": "worker queue",
    "ca_pem": "CA certificate",
    "engine": "engine",
    "serve_at": "address",
}
_CHANGING_ACCESS = {"api_key", "headers", "knobs", "declared_knobs", "power_url", "ca_pem", "engine"}
_UNSET_IF_BLANK = {"url", "launch", "may_restart", "start_timeout_s", *_CHANGING_ACCESS} - {"power_url"}
_OPT_INS = ("live_rollouts", "live_studies")
_LAUNCH_FIELDS = ("url", "engine", "knobs", "declared_knobs", "serve_at", "queue", "gpu_set")


def start_check(target: Target, **owner: Unpack[Owner]) -> Check:
    check = Check(**target.job_fields(), **owner)
    if target.command is None or target.launcher:  # It disturbs nothing, so it need not wait for a running job.
        check.target_snapshot["gpu_set"] = f"connection test of {target.name}"
    return submit(check)


def start_upkeep(target: Target, *, stops: bool = False, **owner: Unpack[Owner]) -> Upkeep:
    require_managed(target)
    if stops and target.spec.launcher.kubernetes:
        raise BadInput(f"{target} is a Deployment, which tailtuner never stops. Scale it to 0, or delete the target.")
    if stops and target.url:
        raise BadInput(f"{target} is attached by its URL, so only its owner can stop it.")
    if not (stops or is_serving(target)):
        refresh_launch(target)
    return submit(Upkeep(**target.job_fields(), stops=stops, **owner))


def require_managed(target: Target) -> None:
    if not (target.command or target.live_rollouts):
        raise BadInput(
            f"{target} is attached by its URL, so tailtuner cannot restart it. Give it a launch command, or have an "
            "admin allow live changes.",
            field="target",
        )


def apply_request(target: Target, request: ServerRequest) -> None:
    """Checks what was given and fills it in, without saving. What is left out stays."""
    _set_plain(target, request)
    _set_access(target, request)
    _set_size(target, request)
    _check_opt_ins(target, request)
    _check_metering(target)


def save_target(target: Target) -> None:
    check_edit(target)
    try:
        target.full_clean()
    except ValidationError as error:
        if Target.objects.filter(name=target.name).exclude(pk=target.pk).exists():
            raise BadInput(
                f"There is a target named {target} already. Use it, or give another name.", field="name"
            ) from None
        field, said = next(iter(error.message_dict.items()))
        raise BadInput(f"{field}: {said[0]}", field=field) from None
    target.save()


def target_for_job(name: str | None, server: ServerRequest, *, stored: Target | None = None) -> Target:
    """What `server` gives goes on top of a stored target for this job only. The result is never saved."""
    given = {key: value for key, value in server.given.items() if value or key not in _UNSET_IF_BLANK}
    if not (stored or name):
        if not (server.url or server.launch or server.place.kubernetes):
            raise BadInput("No server was given. Give --url URL, --launch COMMAND or --target NAME.")
        apply_request(target := Target(), type(server).of(given))
        return target
    if server.place.given:
        raise BadInput("A stored target keeps its own launcher. Leave out its flags, or edit the target.")
    if not stored:
        with blaming("target"):
            adopt_owners_changes(stored := target_named(name or ""))
    if given.keys() & _CHANGING_ACCESS:
        given["knobs"] = stored.knobs | server.knobs
        given["declared_knobs"] = (*stored.declared_knobs, *server.declared_knobs)
        apply_request(stored, ServerRequest.of(given))
    else:
        _set_plain(stored, request := ServerRequest.of(given))
        _set_size(stored, request)
        _check_metering(stored)
    return stored


def target_at(url: str, *, api_key: str = "") -> Target:
    """For a job. A key goes on top of a stored target for that job only. A new one is not saved yet."""
    url, key = normalise_url(url, with_query=True), {"api_key": api_key} if api_key else {}
    for stored in Target.objects.filter(url=shown_url(url)):
        if _whole_url(stored) == url:
            return target_for_job(None, ServerRequest.of(key), stored=stored)
    host = urlsplit(url).netloc[:90]
    names = (host if number == 1 else f"{host} ({number})" for number in itertools.count(1))
    target = Target(name=next(name for name in names if not Target.objects.filter(name=name).exists()))
    apply_request(target, ServerRequest.of({"url": url} | key))
    _check_let_in(Endpoint(url=url, api_key=api_key))
    return target


def _check_let_in(endpoint: Endpoint) -> None:
    """Or a mistyped key would be stored, and outlast its correction. Any other trouble is the job's to report."""
    with contextlib.suppress(httpx.HTTPError), control_client(endpoint) as client:
        if (status := ask_api(client, "/models").status) in (401, 403):
            raise BadInput(str(refusal(status, "", endpoint)), field="api_key")


def _set_plain(target: Target, request: ServerRequest) -> None:
    for name in request.given.keys() & PLAIN_OPTIONS.keys():
        setattr(target, name, request.given[name])
    target.currency = parse_currency(target.currency)
    target.start_timeout_s = math.ceil(target.start_timeout_s)
    target.ca_pem = target.ca_pem.encode("ascii", "replace").decode()  # The ssl module refuses accents in comments.


def _set_size(target: Target, request: ServerRequest) -> None:
    """Comes after `_set_access`. A count or price that is given is for the target as it now is. Others follow it."""
    stored = Target.objects.filter(pk=target.pk).first()
    given = {name: request.given[name] for name in SIZE_OPTIONS if name in request.given}
    if stored:  # A form has already written into the target.
        target.gpu_count, target.price_per_hour = stored.gpu_count, stored.price_per_hour
        target.stated_ranks = stored.spec.stated_ranks if stored.stated_ranks is None else stored.stated_ranks
    if given or not stored:
        spec = target.spec
        for name in SIZE_OPTIONS:
            setattr(target, name, given.get(name, getattr(spec, name)))
        ranks = spec.ranks_with({})
        target.stated_ranks = ranks if spec.launcher.kubernetes else ranks and (target.gpu_count or ranks)


def _set_access(target: Target, request: ServerRequest) -> None:
    """How the target is reached. Only an admin may set a launch command, credentials or a launcher.

    An empty `launcher` means the worker's own machine. A Deployment takes no command: that is read from its cluster.
    """
    given, is_admin = request.given, current_actor().is_admin
    is_moved = given.keys() & {"url", "launch", "kubernetes"} or request.launcher.get("kubernetes")
    url, command = (request.url, request.launch) if is_moved else (target.url, str(target.spec.command or ""))
    place = _chosen_launcher(target, request, is_attached=bool(url.strip()))
    if bool(url.strip()) == bool(command.strip() or place.kubernetes):
        raise BadInput("Give either a URL (attached) or a launch command (managed).", field="url")
    launch, typed_secrets = _typed_command(target, "" if place.kubernetes else command)
    if not is_admin and not place.kubernetes and (launch != target.spec.command or typed_secrets):
        raise BadInput("Only an admin may set or remove a launch command. Ask one, or attach a URL.", field="command")
    if not is_admin and given.keys() & {"api_key", "headers", "live_token"}:
        raise BadInput("Only an admin may set or remove a key or headers. Ask one.", field="api_key")
    if "declared_knobs" in given:
        declared = [line.strip() for line in request.declared_knobs if line.strip()]
        if not is_admin and declared != target.declared_knobs:
            raise BadInput("Only an admin may declare knobs.", field="declared_knobs")
        target.declared_knobs = declared
    target.queue = target.queue and check_queue(target.queue)
    target.serve_at = target.serve_at and str(parse_address(target.serve_at, field="serve_at"))
    stored = Secrets.unseal_or_empty(target.sealed_secrets)
    power_url = _checked_url(target.power_url, stored, check_power_url, field="power_url")
    new_url = _checked_url(url, stored, partial(normalise_url, with_query=True), field="url")
    logins = _launcher_secrets(place, stored, request)
    if place.kubernetes:
        launch, typed_secrets = _deployments_command(target, place, command, logins["kubeconfig"])
    is_same_server = (new_url, _service_url(place)) == (_whole_url(target), _service_url(target.spec.launcher))
    set_live = target.knobs if url and is_same_server else {}  # By a rollout, on an attached server.
    kept = stored if is_same_server else Secrets()  # A key never follows a changed URL.
    placeholders = launch.placeholders() if launch else set()
    if launch and launch == target.spec.command:  # Its history and its proposals may have other commands.
        placeholders |= kept.command.keys()
    secrets = Secrets(
        api_key=check_api_key(request.api_key) if "api_key" in given else kept.api_key,
        headers=parse_headers(list(request.headers)) if "headers" in given else kept.headers,
        command={name: value for name, value in (kept.command | typed_secrets).items() if name in placeholders},
        ssh_key=logins["ssh_key"],
        kubeconfig=logins["kubeconfig"],
        live_token=check_api_key(given.get("live_token", kept.live_token or ""), field="live_token") or UNSET,
    ).with_urls(new_url, power_url)
    target.sealed_secrets, target.launcher = secrets.seal(), place.stored()
    target.url, target.power_url = shown_url(new_url), shown_url(power_url)
    target.command, target.pod_image = launch.stored() if launch else None, target.pod_image * bool(place.kubernetes)
    check_launch(target, secrets)
    if target.ca_pem:
        trusting(target.ca_pem)
    as_found = target.spec
    if "knobs" in given or url:
        with blaming("knobs"):
            target.knobs = set_live | as_found.engine.parse_assignments(assignments(request.knobs))
    _check_knobs(target, set_live)
    read_config(target)
    if not is_admin:
        _check_operators_edit(target)
        check_operators_knobs(as_found, target.knobs.items(), field="settings")


def _check_opt_ins(target: Target, request: ServerRequest) -> None:
    """Comes after `_set_access`. A token never follows a changed URL, and the permissions go with it."""
    stored = Target.objects.filter(pk=target.pk).first() or Target()
    for name in _OPT_INS:
        if getattr(target, name) != getattr(stored, name) and not current_actor().is_admin:
            raise BadInput("Only an admin may allow or forbid live changes. Ask one.", field=name)
        if target.url and not Secrets.unseal(target.sealed_secrets).live_token:
            if request.given.get(name):
                raise BadInput("Live changes to an attached server need its token. Give it too.", field="live_token")
            setattr(target, name, False)
    if target.url and not target.live_rollouts:  # What rollouts set is its owner's from now on.
        target.knobs = {}


def _check_metering(target: Target) -> None:
    """Comes after `_set_access`."""
    if target.idle_s and not target.spec.meter:
        raise BadInput("Idle power needs a meter. Give one (--power-url), or leave the idle time out.", field="idle_s")
    host = urlsplit(target.url).hostname
    if target.power_url == NVML and host not in (None, "localhost", "127.0.0.1", "::1") and not target.power_gpus:
        raise BadInput(
            f"NVML reads the GPUs of the machine that sends the load, and the server is at {host}. If that is the same "
            "machine, list the server's GPUs (--power-gpus). Otherwise give a dcgm-exporter's URL.",
            field="power_url",
        )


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


def check_edit(target: Target) -> None:
    """Saving another launch would have the reconciler restart production with no guard."""
    stored = Target.objects.filter(pk=target.pk).first() if target.pk else None
    deployment = stored.spec.launcher.kubernetes if stored else None
    if target.spec.launcher.kubernetes and target.knobs != (stored.knobs if stored and deployment else {}):
        raise BadInput("A Deployment's settings are its own. Change them with a rollout.", field="settings")
    if stored and "?" in target.url and (member := stored.memberships.first()):
        raise BadInput(
            f"{stored} is behind the gateway {member.gateway}, which does not pass on a URL's query. Leave it out.",
            field="url",
        )
    if not (stored and stored.command and is_serving(stored)):
        return
    if deployment:  # Nothing that is saved here restarts it.
        if not deployment.is_same_as(target.spec.launcher.kubernetes):
            raise BadInput(f"{stored} is the Deployment {deployment}. Add another target for another server.")
    elif _launch_of(stored) != _launch_of(target):
        raise BadInput(
            f"{stored} is serving. Change its knobs, command or image with a rollout, or stop it before you change how "
            "it is launched."
        )


def check_removal(target: Target) -> None:
    if member := target.memberships.first():
        raise BadInput(f"{target} takes the traffic of the gateway {member.gateway}. Remove it there first.")
    changing: list[Any] = [target.shifts_to, target.shifts_from, target.rollout_set]
    if target.spec.launcher.kubernetes:  # These put its own settings back when they end.
        changing += [target.study_set, target.run_set]
    for jobs in changing:
        if job := jobs.filter(state__in=ACTIVE_STATES).first():
            raise BadInput(f"{job} is under way on {target}. Wait for it to end, or stop it.")
    if is_serving(target) and not target.has_owners:
        raise BadInput(f"{target} is serving. Stop it first, or its server would be left with nobody to end it.")


def check_operators_knobs(
    spec: TargetSpec, assignments: Iterable[tuple[str, Value]], *, field: str | None = None
) -> None:
    """Text in a declared knob can name a library, a model or a plug-in, which the server would then run."""
    built_in, in_force = {knob.name for knob in engine_named(spec.engine_name).knobs}, spec.own_knobs or {}
    for name, value in assignments:
        if not isinstance(value, str) or value == in_force.get(name):
            continue
        if name not in built_in:
            raise BadInput(
                f"Only an admin may give text to the declared knob {name}. Give numbers, or ask one.", field=field
            )
        if not _PLAIN_WORD.fullmatch(value):
            raise BadInput(
                f"Only an admin may give {name} the value {value!r}. Use letters, digits, - and _.", field=field
            )


def _check_operators_edit(target: Target) -> None:
    """Only an admin may make a change that could run a command elsewhere, or lead a credential astray."""
    stored = Target.objects.filter(pk=target.pk).first()
    if stored is None or not stored.is_privileged:
        return
    for name, label in _ROUTING.items():
        new, old = (_whole_url(each) if name == "url" else getattr(each, name) for each in (target, stored))
        if new.split() != old.split():  # A browser changes the ends of lines.
            raise BadInput(
                f"Only an admin may change the {label} of a target that has a launch command or credentials.",
                field=name,
            )


def _chosen_launcher(target: Target, request: ServerRequest, *, is_attached: bool) -> LauncherSettings:
    stored, given = target.spec.launcher, request.given.get("launcher", launcher_from(request.given) or None)
    launcher = (LauncherSettings() if is_attached else stored) if given is None else checked_launcher(given)
    if launcher != stored and not current_actor().is_admin:
        raise BadInput("Only an admin may set or remove a launcher. Ask one.", field="launcher")
    if launcher and is_attached:
        raise BadInput(
            "A URL attaches a server that someone else launches. Give a launch command instead, or for a Deployment "
            "the URL of its Service (--kubernetes-url).",
            field="url",
        )
    return launcher


def _launcher_secrets(launcher: LauncherSettings, kept: Secrets, request: ServerRequest) -> dict[str, str]:
    ssh_key, kubeconfig = request.given.get("ssh_key"), request.given.get("kubeconfig")
    if not current_actor().is_admin and (ssh_key is not None or kubeconfig is not None):
        raise BadInput("Only an admin may set or remove a launcher's credentials. Ask one.", field="launcher")
    if ssh_key and not launcher.ssh:
        raise BadInput("An SSH key was given, but no machine. Give one (--ssh).", field="ssh_key")
    if kubeconfig and not launcher.kubernetes:
        raise BadInput("A kubeconfig was given, but no Deployment. Give one (--kubernetes).", field="kubeconfig")
    ssh_key = kept.ssh_key if ssh_key is None or not launcher.ssh else check_private_key(ssh_key)
    kubeconfig = kept.kubeconfig if kubeconfig is None or not launcher.kubernetes else check_kubeconfig(kubeconfig)
    return {"ssh_key": ssh_key if launcher.ssh else "", "kubeconfig": kubeconfig if launcher.kubernetes else ""}


def _deployments_command(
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
    target.knobs, target.pod_image = {}, launch.image
    return launch.command, launch.secrets


def _typed_command(target: Target, text: str) -> tuple[Command | None, dict[str, str]]:
    """An earlier release may have left a secret in the stored one. To conceal it is to change the launch."""
    stored = target.spec.command
    if stored and text.strip() == str(stored) and (not current_actor().is_admin or is_serving(target)):
        return stored, {}
    typed, secrets = parse_command(text) if text.strip() else (None, {})
    return stored if stored and typed == replace(stored, config=()) else typed, secrets


def _checked_url(text: str, stored: Secrets, check: Callable[[str], str], *, field: str) -> str:
    """The whole of it. A stored one, as it is shown, stands for itself."""
    if not (text := text.strip()) or text in stored.urls:
        return stored.whole_url(text)
    if text.endswith(WITHHELD):
        raise BadInput("No query is stored for this address. Give it again, in place of the …", field=field)
    if (url := check(text)) != NVML:
        check_host(url, field=field)
    return url


def _whole_url(target: Target) -> str:
    return Secrets.unseal_or_empty(target.sealed_secrets).whole_url(target.url)


def _check_knobs(target: Target, set_live: Knobs) -> None:
    engine = target.spec.engine
    if target.knobs != engine_part(target.knobs):
        raise BadInput("Concurrency and rate belong to a run, not to a target. Leave them out.", field="settings")
    if target.command is None and target.knobs != set_live:
        raise BadInput("An attached target's settings cannot be changed from here. Leave them out.", field="settings")
    if target.command:
        engine.knobs_in(target.spec.command_with({}))  # Speculative settings that cannot be read fail now, not later.
        target.spec.require_enough_gpus({}, field="settings")


def _service_url(launcher: LauncherSettings) -> str:
    return launcher.kubernetes.url if launcher.kubernetes else ""


def _launch_of(target: Target) -> list[object]:
    """Without the keys of its machine, which can be replaced under a running server."""
    launcher, secrets = target.spec.launcher, replace(Secrets.unseal(target.sealed_secrets), ssh_key="", urls={})
    launcher = replace(launcher, ssh=launcher.ssh and replace(launcher.ssh, host_key=""))
    return [target.spec.command, launcher, secrets, *(getattr(target, name) for name in _LAUNCH_FIELDS)]
