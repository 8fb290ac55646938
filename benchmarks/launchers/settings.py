"""Where a managed server runs, as one value without its credentials. An empty one means the worker's own machine."""

import re
from pathlib import PurePosixPath
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from benchmarks.addresses import check_host
from benchmarks.endpoint import normalise_url
from benchmarks.errors import BadInput, blaming
from benchmarks.launchers.agent import expanded

LAUNCHER_FORMAT = 1
DEFAULT_IMAGE = "vllm/vllm-openai:latest"
DEFAULT_CACHE = "~/.cache/huggingface"
DEFAULT_COMPILE_CACHE = "tailtuner-vllm-cache"
CONTAINER_HOME = "/root"
SSH_PORT = 22

_HOST = r"[A-Za-z0-9_][A-Za-z0-9_.-]*|[0-9A-Fa-f]*:[0-9A-Fa-f:.]+"
_HOST_KEY = re.compile(r"(?:^|\s)((?:ssh|ecdsa|sk)-[\w@.-]+) +(AAAA[A-Za-z0-9+/]+=*)(?=\s|$)")
_FOLDER = r"~?/[^:,\x00-\x1f]*"
_OBJECT_NAME = r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?"


class _Part(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    pass


class Ssh(_Part, frozen=True, kw_only=True):
    host: str
    user: str = ""  # Empty, like no port: as the worker's SSH configuration says.
    port: int | None = None
    host_key: str = ""  # Public keys, one a line. Empty: the worker's known_hosts.
    direct: bool = False  # The server listens on every interface, and is reached with no tunnel.

    def __str__(self) -> str:
        return f"{self.user}@" * bool(self.user) + self.machine

    @property
    def machine(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port in (None, SSH_PORT) else f"{host}:{self.port}"


class Docker(_Part, frozen=True, kw_only=True):
    image: str = DEFAULT_IMAGE
    gpus: str = "all"  # Or none, or indexes or UUIDs separated by commas.
    shm_size: str = ""  # Empty: it shares the host's.
    cache: str = DEFAULT_CACHE  # A folder or a volume for downloaded models. Empty: none.
    compile_cache: str = DEFAULT_COMPILE_CACHE  # The same for what vLLM compiles.
    mounts: str = ""  # FOLDER or FOLDER:INSIDE, separated by commas. They are read-only.

    @property
    def volumes(self) -> list[tuple[str, str, str]]:
        """Each one's source, its place in the container, and its mode."""
        caches = [(self.cache, "~/.cache/huggingface", "rw"), (self.compile_cache, "~/.cache/vllm", "rw")]
        mounts = [(each.split(":")[0], each.split(":")[-1], "ro") for each in re.split(r",\s*", self.mounts)]
        return [(source, expanded(to, CONTAINER_HOME), mode) for source, to, mode in (*caches, *mounts) if source]

    def outside(self, path: str) -> str:
        """Where the machine has a file of the container's. Empty for one in the image or in a volume."""
        file = PurePosixPath(expanded(path, CONTAINER_HOME))
        for source, inside, _ in sorted(self.volumes, key=lambda volume: -len(volume[1])):
            if file.is_relative_to(inside):
                return str(source / file.relative_to(inside)) if "/" in source else ""
        return ""


class Kubernetes(_Part, frozen=True, kw_only=True):
    namespace: str
    deployment: str
    url: str  # Of its Service, as workers reach it.
    container: str = ""  # Needed when its pods have several.
    context: str = ""
    gitops: Literal["auto", "yes", "no"] = "auto"

    def __str__(self) -> str:
        return f"{self.namespace}/{self.deployment}"

    def is_same_as(self, other: "Kubernetes | None") -> bool:
        """The way to it may differ."""
        return other is not None and (str(self), self.container) == (str(other), other.container)


class LauncherSettings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    format: int = LAUNCHER_FORMAT
    ssh: Ssh | None = None
    docker: Docker | None = None  # Over SSH, if that is set too.
    kubernetes: Kubernetes | None = None

    def __bool__(self) -> bool:
        return bool(self.ssh or self.docker or self.kubernetes)

    def __str__(self) -> str:
        if self.kubernetes:
            return f"the Kubernetes Deployment {self.kubernetes}"
        machine = f"{self.ssh} over SSH" if self.ssh else "the worker's machine"
        return f"Docker ({self.docker.image}) on {machine}" if self.docker else machine

    @property
    def is_remote(self) -> bool:
        return bool(self.ssh or self.kubernetes)

    @property
    def is_exposed(self) -> bool:
        """Whether every worker reaches its persistent server at one URL."""
        return bool(self.kubernetes or (self.ssh and self.ssh.direct))

    def stored(self) -> dict[str, Any]:
        return {name: part for name, part in msgspec.to_builtins(self).items() if part is not None} if self else {}


def checked_launcher(given: LauncherSettings | dict[str, Any]) -> LauncherSettings:
    """Takes the value or its JSON, and returns it in its normal form."""
    try:
        settings = msgspec.convert(msgspec.to_builtins(given), LauncherSettings)
    except (msgspec.ValidationError, TypeError) as error:
        raise BadInput(f"The launcher's settings cannot be read: {error}.", field="launcher") from None
    if settings.format != LAUNCHER_FORMAT:
        raise BadInput(
            f"The launcher's settings have format {settings.format}. Use a release that reads it.", field="launcher"
        )
    if settings.kubernetes and (settings.ssh or settings.docker):
        raise BadInput("Kubernetes cannot be combined with SSH or Docker. Give one of them.", field="launcher")
    if settings.docker:
        _check_docker(settings.docker)
    return replace(
        settings,
        ssh=settings.ssh and _checked_ssh(settings.ssh),
        kubernetes=settings.kubernetes and _checked_kubernetes(settings.kubernetes),
    )


def parse_destination(text: str) -> Ssh:
    match = re.fullmatch(r"(?:ssh://)?(?:(.+)@)?(?:\[(.+)\]|([^:]+))(?::([0-9]{1,5}))?", text.strip())
    if not match:
        raise BadInput("That is not a machine. Write HOST, USER@HOST or USER@HOST:PORT.", field="ssh")
    return Ssh(host=match[2] or match[3], user=match[1] or "", port=int(match[4]) if match[4] else None)


def parse_deployment(text: str, *, url: str) -> Kubernetes:
    namespace, slash, name = text.strip().partition("/")
    if not slash:
        raise BadInput(f"{text!r} names no namespace. Write NAMESPACE/DEPLOYMENT.", field="kubernetes")
    return Kubernetes(namespace=namespace, deployment=name, url=url)


def _checked_ssh(ssh: Ssh) -> Ssh:
    _require(_HOST, ssh.host, "a host's name or address", field="ssh")
    if not re.fullmatch(r"(\w[\w.@-]*)?", ssh.user, re.ASCII):  # Not shown, since it may hold a password.
        raise BadInput("That is not a user's name. Write USER@HOST; only keys are used to log in.", field="ssh")
    if ssh.port is not None and not 0 < ssh.port < 2**16:
        raise BadInput(f"{ssh.port} is not a port. Give one from 1 to 65535.", field="ssh")
    check_host(f"ssh://{ssh.machine}", field="ssh")
    lines = [line for line in ssh.host_key.splitlines() if line.strip() and not line.lstrip().startswith("#")]
    keys = [match for line in lines if not line.startswith("@") and (match := _HOST_KEY.search(line))]
    if len(keys) < len(lines) or (ssh.host_key.strip() and not keys):
        raise BadInput(
            "The host key cannot be read. Give the line in the machine's /etc/ssh/ssh_host_ed25519_key.pub.",
            field="ssh_host_key",
        )
    return replace(ssh, host=ssh.host.lower(), host_key="\n".join(f"{key[1]} {key[2]}" for key in keys))


def _check_docker(docker: Docker) -> None:
    _require(r"\w[\w./:@-]*", docker.image, f"an image, such as {DEFAULT_IMAGE}", field="docker")
    _require(r"\w[\w:-]*(,\w[\w:-]*)*", docker.gpus, "all, none, or GPUs such as 0,1", field="docker_gpus")
    _require(r"([1-9][0-9]*[bkmgBKMG]?)?", docker.shm_size, "a size, such as 16g", field="docker_shm_size")
    for name, cache in {"docker_cache": docker.cache, "docker_compile_cache": docker.compile_cache}.items():
        _require(r"(~?/[^:\x00-\x1f]*|\w[\w.-]+)?", cache, "a folder's full path, or a volume", field=name)
    mount, wanted = f"{_FOLDER}(:{_FOLDER})?", "full paths, separated by commas, such as /models or /data/llama:/model"
    _require(f"({mount}(, *{mount})*)?", docker.mounts, wanted, field="docker_mounts")


def _checked_kubernetes(cluster: Kubernetes) -> Kubernetes:
    for name in (cluster.namespace, cluster.deployment):
        _require(_OBJECT_NAME, name, "a name in Kubernetes, such as serving/llama", field="kubernetes")
    _require(f"({_OBJECT_NAME})?", cluster.container, "a container's name", field="kubernetes_container")
    if not cluster.url.strip():
        raise BadInput(
            "Give the URL at which workers reach the Deployment's Service (--kubernetes-url).", field="kubernetes_url"
        )
    with blaming("kubernetes_url"):
        url = normalise_url(cluster.url)
    check_host(url, field="kubernetes_url")
    return replace(cluster, url=url)


def _require(pattern: str, text: str, wanted: str, *, field: str) -> None:
    if not re.fullmatch(pattern, text, re.ASCII):
        raise BadInput(f"{text!r} cannot be used. Give {wanted}.", field=field)
