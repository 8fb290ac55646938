"""The options of a target. Its model stores those that are plain under the same names."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from msgspec.structs import replace

from benchmarks.engines.catalog import ENGINES
from benchmarks.engines.knobs import Knobs
from benchmarks.errors import BadInput
from benchmarks.launchers.settings import (
    DEFAULT_CACHE,
    DEFAULT_COMPILE_CACHE,
    DEFAULT_IMAGE,
    Docker,
    LauncherSettings,
    parse_deployment,
    parse_destination,
)
from benchmarks.options import Request, option, options_of
from benchmarks.power.spec import LONGEST_IDLE_S, SHORTEST_IDLE_S
from console.jobs.target_spec import DEFAULT_START_TIMEOUT_S

_NEVER_SHOWN = "Stored encrypted and never shown."
_NEVER_GIVEN_BACK = "A secret, which is never returned. An empty string removes it."
_ssh, _docker = partial(option, group="ssh"), partial(option, group="docker")
_kubernetes, _server = partial(option, group="kubernetes"), partial(option, group="server")


class LauncherRequest(Request, frozen=True, kw_only=True):
    """Where a managed server runs. The API takes the same as one nested object."""

    ssh: str | None = _ssh(
        metavar="[USER@]HOST[:PORT]",
        label="Machine",
        hint="USER@HOST or USER@HOST:PORT, with python3. For Docker, blank is the worker's own machine.",
        help="the machine to run the server on",
    )
    ssh_key: str = _ssh(
        "",
        is_secret=True,
        reads_file=True,
        help="a private key with no passphrase, stored encrypted (default: the worker's own keys and agent)",
        label="Private key",
        hint=f"With no passphrase. Blank keeps the stored one, or uses the worker's own. {_NEVER_SHOWN}",
        rows=2,
        description=_NEVER_GIVEN_BACK,
    )
    ssh_host_key: str | None = _ssh(
        reads_file=True,
        help="the machine's public key; an unknown one is never accepted (default: the worker's known_hosts)",
        label="Host key",
        hint="The line in its /etc/ssh/ssh_host_ed25519_key.pub. Blank: the worker's known_hosts.",
        rows=2,
    )
    ssh_direct: bool = _ssh(
        False,
        help="use no tunnel: the server listens on every interface of that machine",
        label="No tunnel",
        hint="The server listens on every interface of that machine.",
    )
    docker: str | None = _docker(
        metavar="IMAGE",
        help=f"run the server in this image (default {DEFAULT_IMAGE})",
        argparse={"nargs": "?", "const": DEFAULT_IMAGE},
        label="Image",
        hint="Name a release, so that results stay comparable.",
        initial=DEFAULT_IMAGE,
    )
    docker_gpus: str | None = _docker(
        metavar="all|none|A,B",
        help="the container's GPUs, by index or UUID (default all)",
        label="GPUs",
        hint="all, none, or indexes such as 0,1.",
        initial="all",
    )
    docker_shm_size: str | None = _docker(
        metavar="SIZE",
        help="the container's shared memory, such as 16g (default: the host's)",
        label="Shared memory",
        hint="Such as 16g. Blank shares the host's.",
    )
    docker_cache: str | None = _docker(
        metavar="FOLDER",
        help=f"a folder or volume for downloaded models; empty for none (default {DEFAULT_CACHE})",
        label="Model cache",
        hint="A folder or a volume. Blank: none.",
        initial=DEFAULT_CACHE,
    )
    docker_compile_cache: str | None = _docker(
        metavar="FOLDER",
        help=f"a folder or volume for what vLLM compiles (default: the volume {DEFAULT_COMPILE_CACHE})",
        label="Compile cache",
        hint="A folder or a volume. Blank: vLLM compiles again at every start.",
        initial=DEFAULT_COMPILE_CACHE,
    )
    docker_mounts: str | None = _docker(
        metavar="FOLDER[:INSIDE],...",
        help="folders to mount read-only, for a local model or a config file",
        label="Folders to mount",
        hint="Read-only, for a local model or a config file. Such as /models, or /data/llama:/model,/etc/vllm.",
    )
    kubernetes: str | None = _kubernetes(
        metavar="NAMESPACE/DEPLOYMENT",
        label="Deployment",
        hint="NAMESPACE/NAME. Its command and settings are read from the cluster.",
        help="a Deployment that already exists",
    )
    kubernetes_url: str | None = _kubernetes(
        metavar="URL",
        help="the URL of its Service or ingress, as workers reach it",
        label="URL of its Service",
        hint="As workers reach it: http://llama.serving.svc:8000",
    )
    kubernetes_container: str | None = _kubernetes(
        metavar="NAME",
        help="the server's container, if the pods have several",
        label="Container",
        hint="Needed when its pods have several.",
    )
    kubernetes_context: str | None = _kubernetes(
        metavar="NAME",
        help="the context to use (default: the kubeconfig's current one)",
        label="Context",
        hint="Blank: the kubeconfig's current one.",
    )
    kubeconfig: str = _kubernetes(
        "",
        is_secret=True,
        reads_file=True,
        help="a kubeconfig, stored encrypted (default: the worker's own, or its pod's service account)",
        hint=f"Blank keeps the stored one, or uses the worker's own or its pod's account. {_NEVER_SHOWN}",
        rows=2,
        description=_NEVER_GIVEN_BACK,
    )
    gitops: str | None = _kubernetes(
        choices={"auto": "Look for Argo CD and Flux", "yes": "Yes", "no": "No, or its sync is paused"},
        help="whether GitOps owns the Deployment; if so, print a patch and change nothing (default auto)",
        label="Does GitOps own it?",
        hint="If so, nothing is changed, and a rollout gives the patch to commit.",
    )


class Footprint(Request, frozen=True, kw_only=True):
    """What cost and carbon are computed from."""

    price_per_hour: float | None = _server(
        range=(0, 1e9),
        subject="The price per hour",
        remedy="Give a number from 0 to a billion.",
        help="what all of the server's GPUs together cost an hour",
        hint="For all of its GPUs together. With other parallelism, each GPU is taken to cost the same.",
    )
    currency: str = _server(
        "", metavar="CODE", help="the price's currency, such as USD", hint="Of the price, such as USD."
    )
    grid_g_per_kwh: float | None = _server(
        range=(0, 2000),  # Lignite gives about 1,200.
        subject="The grid intensity",
        remedy="Give grams of CO2e per kWh, from {low} to {high:,}.",
        flag="--grid-intensity",
        metavar="G",
        help="the grid's grams of CO2e per kWh, for a carbon figure",
        hint="Of the grid where it runs, without offsets. Without it, there is no carbon figure.",
    )
    pue: float | None = _server(
        range=(1, 5),
        subject="The PUE",
        remedy="Give the building's power over its computers', from {low} to {high}, such as 1.2.",
        help="the building's total power divided by its computers', such as 1.2",
        hint="The building's power over its computers', such as 1.2. Blank adds nothing for cooling.",
    )


class ServerRequest(Request, frozen=True, kw_only=True):
    """What a job can say of its server: all of one that is not stored, or changes for that job only."""

    url: str = option(
        "",
        group="which server",
        help="the URL of a running OpenAI-compatible server",
        label="URL",
        hint="Such as http://gpu-host:8000",
        description="The URL of a running server. Give this or `launch`.",
    )
    launch: str = option(
        "",
        group="which server",
        metavar="COMMAND",
        help="start the server with this command; no shell runs it",
        label="Launch command",
        hint="Such as: vllm serve meta-llama/Llama-3.1-8B-Instruct --max-model-len 8192. No shell runs it. "
        "NAME=value before the program sets a variable. Keys and tokens in it are stored encrypted.",
        rows=3,
        description="The command that starts the server.",
    )
    engine: str = _server(
        "vllm",
        choices=tuple(ENGINES),
        metavar="ENGINE",
        help=f"the server's engine: {', '.join(ENGINES)} (default vllm)",
        hint="Decides its knobs' flags, and the metrics that monitoring reads. Any other server works as vllm.",
    )
    knobs: Knobs = _server(
        {},
        flag="--set",
        help="set an engine knob, such as max_num_seqs=64",
        label="Settings in force",
        hint="Optional knobs on top of the command: max_num_seqs=64",
        description="The settings in force.",
    )
    model: str = _server(
        "",
        help="the model to ask for (default: the first that the server lists)",
        hint="Blank takes the first model that the server lists.",
    )
    api_key: str = _server(
        "",
        is_secret=True,
        help="the server's API key; safer in the variable TAILTUNER_API_KEY",
        label="API key",
        hint=f"{_NEVER_SHOWN} Blank keeps the stored key, unless the URL changes.",
        description=_NEVER_GIVEN_BACK,
    )
    headers: tuple[str, ...] = _server(
        (),
        is_secret=True,
        flag="--header",
        metavar="'NAME: VALUE'",
        label="Extra headers",
        hint="One 'Name: value' a line. Stored like the key.",
        rows=2,
        help="a header to send with every request",
    )
    ca_pem: str = _server(
        "",
        flag="--ca-cert",
        reads_file=True,
        help="the PEM certificate of a private CA",
        hint="PEM text, for HTTPS with a private CA.",
        rows=3,
    )
    declared_knobs: tuple[str, ...] = _server(
        (),
        flag="--declare",
        metavar="NAME=--FLAG|NAME=env:VAR",
        help="make another of the engine's flags or variables a knob",
        label="Declared knobs",
        hint="More things to tune, one a line: block_size=--block-size, backend=--attention-backend, or "
        "eager=--enforce-eager switch; NAME=env:VARIABLE for a variable. Add changes-output to one that can change "
        "what the model says. Admins only.",
        rows=2,
    )
    power_url: str = _server(
        "",
        metavar="URL",
        help="the power meter: the URL of dcgm-exporter or Triton's metrics, or nvml for this machine",
        hint="A dcgm-exporter (http://gpu-host:9400), Triton's metrics, or nvml for the worker's own GPUs. "
        "Blank tries nvml for a server that the worker runs itself, and meters no other.",
    )
    power_gpus: str = _server(
        "",
        metavar="A,B",
        help="which of the meter's GPUs to count, by UUID or index (default all)",
        hint="UUIDs or indexes, separated by commas. Blank counts all that the meter shows.",
    )
    footprint: Footprint
    may_restart: bool = _server(
        False,
        flag="--allow-restart",
        help="restart the target even if it is serving",
        hint="For a staging target. Each restart is an outage.",
    )
    start_timeout_s: int = _server(
        DEFAULT_START_TIMEOUT_S, help="how long a launched server may take to start (default 15m)"
    )
    place: LauncherRequest
    launcher: dict[str, Any] = option(
        {}, flag=None, description="Its parts are `ssh`, `docker` and `kubernetes`. Empty: the worker's machine."
    )
    idle_s: float | None = option(
        range=(SHORTEST_IDLE_S, LONGEST_IDLE_S),
        subject="The idle time in seconds",
        remedy="Give {low} to {high} s.",
        group="idle",
        metavar="TIME",
        help="measure idle power for this long after the load, such as 10s",
        hint="A pause after each benchmark, such as 10. Blank: idle power is not measured.",
    )


class TargetRequest(ServerRequest, frozen=True, kw_only=True):
    gpu_model: str = option("", group="target", help="the type of GPU, such as H100")
    gpu_count: int | None = option(
        group="target",
        help="how many GPUs the price is for (default: as many as the command's parallelism takes)",
        hint="That the price is for. Blank: as the command's parallelism says.",
    )
    queue: str = option(
        "",
        group="target",
        help="run its jobs on the workers that serve this queue (default: the queue named default)",
        hint="Its jobs run on workers started with this --queue. Blank: the default ones.",
    )
    gpu_set: str = option(
        "",
        group="target",
        help="a name for its GPUs; targets that give the same name take turns",
        hint="Targets that give the same name share GPUs, so their runs take turns.",
    )
    serve_at: str = option(
        "",
        group="target",
        metavar="HOST:PORT",
        help="where the server listens after a rollout (default: a free port on loopback)",
        hint="After a rollout, such as 0.0.0.0:8000. Blank: a free port on loopback, which it then keeps.",
    )
    live_rollouts: bool = option(
        False,
        group="target",
        help="let rollouts change its knobs while it serves",
        hint="With no restart. A server that is already running needs one restart first, to load the plug-in.",
    )
    live_studies: bool = option(
        False,
        group="target",
        help="let studies change its knobs while it serves",
        hint="Its callers feel every trial's settings.",
    )
    live_token: str = option(
        "",
        group="target",
        is_secret=True,
        metavar="TOKEN",
        help="the token for live knobs, if the server's owner loads the plug-in; safer in TAILTUNER_LIVE_TOKEN",
        hint=f"Its TAILTUNER_LIVE_TOKEN, if its owner loads the plug-in. {_NEVER_SHOWN}",
        description=_NEVER_GIVEN_BACK,
    )
    model_revision: str = option(
        "",
        group="notes",
        metavar="TEXT",
        help="the model's revision, such as the commit of its weights",
        hint="Such as the commit of the weights.",
    )
    intended_use: str = option(
        "",
        group="notes",
        metavar="TEXT",
        help="what this deployment is for",
        hint="What this deployment is for. Up to 4,000 characters.",
    )
    limits: str = option(
        "",
        group="notes",
        metavar="TEXT",
        help="what it should not be relied on for",
        hint="What it should not be relied on for. Up to 4,000 characters.",
    )


LAUNCHER_OPTIONS = {name: option for name, option in options_of(LauncherRequest).items() if not option.is_secret}
_ACCESS = ("url", "launch", "knobs", "declared_knobs", "launcher", *LAUNCHER_OPTIONS)
# Stored as they are given, in columns of the same names.
PLAIN_OPTIONS = {
    name: option for name, option in options_of(TargetRequest).items() if name not in _ACCESS and not option.is_secret
}
SIZE_OPTIONS = ("gpu_count", "price_per_hour")  # They follow its parallelism, so read them from `Target.spec`.


def launcher_from(values: Mapping[str, Any]) -> LauncherSettings:
    """A value that is absent, None or False has its default. `apply_request` checks the result."""
    readers = {
        "ssh": parse_destination,
        "docker": lambda image: Docker(image=image.strip()),
        "kubernetes": lambda name: parse_deployment(name, url=""),
    }
    parts: dict[str, Any] = {}
    for part, read in readers.items():
        given = {name: field for name, field in _details_of(part).items() if values.get(name) not in (None, False)}
        if values.get(part) is not None:
            parts[part] = replace(read(values[part]), **{field: values[name] for name, field in given.items()})
        elif given:
            name = min(given)
            raise BadInput(f"{name.replace('_', '-')} has no meaning without {part}. Give that too.", field=name)
    return LauncherSettings(**parts)


def launcher_values(launcher: LauncherSettings) -> dict[str, Any]:
    """Its options that are not at their defaults."""
    values: dict[str, Any] = {}
    for part in ("ssh", "docker", "kubernetes"):
        if settings := getattr(launcher, part):
            values[part], own = settings.image if part == "docker" else str(settings), launcher.stored()[part]
            values |= {name: own[field] for name, field in _details_of(part).items() if field in own}
    return values


def _details_of(part: str) -> dict[str, str]:
    """From each option's name to that of its field in the part's settings."""
    names = (name for name, option in LAUNCHER_OPTIONS.items() if option.group == part and name != part)
    return {name: name.removeprefix(f"{part}_") for name in names}
