"""A target as a value, without its secrets: what a job keeps as its snapshot."""

import os
from pathlib import PurePath
from urllib.parse import urlsplit

import msgspec

from benchmarks.engines.base import Engine
from benchmarks.engines.catalog import engine_named
from benchmarks.engines.command import Command
from benchmarks.engines.knobs import Knobs
from benchmarks.launchers.settings import LauncherSettings
from benchmarks.power.spec import NVML, MeterSpec
from benchmarks.server_info import EMULATOR_OWNER
from console.jobs.queues import DEFAULT_QUEUE

DEFAULT_START_TIMEOUT_S = 900
MAX_NOTE_CHARS = 4000


class TargetSpec(msgspec.Struct, frozen=True, kw_only=True):
    name: str = ""  # Empty for one that was given on the command line and never stored.
    url: str = ""
    command: Command | None = None
    launcher: LauncherSettings = LauncherSettings()
    engine_name: str = "vllm"
    model: str = ""
    knobs: Knobs = {}  # The settings in force, on top of the command.
    declared_knobs: tuple[str, ...] = ()
    power_url: str = ""
    power_gpus: str = ""  # UUIDs or indexes, separated by commas.
    idle_s: float | None = None  # How long a run goes on metering after its load.
    ca_pem: str = ""
    start_timeout_s: float = DEFAULT_START_TIMEOUT_S
    gpu_model: str = ""
    gpu_count: int | None = None
    price_per_hour: float | None = None  # For all its GPUs together.
    gpu_set: str = ""
    queue: str = ""  # Of the workers that run its jobs. Empty: the default one.
    serve_at: str = ""  # Where its persistent server listens. Chosen at the first rollout, if nobody has.
    may_restart: bool = False  # Whether studies and benchmarks may, while it is serving.
    live_rollouts: bool = False  # An admin's permissions to change its knobs while it is serving, or attached.
    live_studies: bool = False
    grid_g_per_kwh: float | None = None
    pue: float | None = None
    model_revision: str = ""
    intended_use: str = ""  # The owner's notes, for factsheets.
    limits: str = ""

    @property
    def label(self) -> str:
        if self.name or not self.command:
            return self.name or self.url
        if self.launcher.kubernetes:
            return str(self.launcher.kubernetes)
        return " ".join([PurePath(self.command.argv[0]).name, *self.command.argv[1:3]])

    @property
    def engine(self) -> Engine:
        return engine_named(self.engine_name).with_declared(self.declared_knobs)

    @property
    def meter(self) -> MeterSpec | None:
        """A server that is launched here runs on this machine's cards, so NVML is tried for it unasked."""
        own_child = None if self.launcher else self.command
        if not (self.power_url or own_child) or (self.launcher.is_remote and self.power_url == NVML):
            return None
        environment = os.environ | own_child.env if own_child else {}
        return MeterSpec(
            url=self.power_url or NVML,
            gpus=tuple(self.power_gpus.replace(",", " ").split()),
            gpu_count=self.gpu_count,
            deployment=str(self.launcher.kubernetes or ""),
            is_automatic=not self.power_url,
            cuda_visible_devices=environment.get("CUDA_VISIBLE_DEVICES"),
            cuda_device_order=environment.get("CUDA_DEVICE_ORDER", ""),
        )

    @property
    def is_emulator(self) -> bool:
        """Known from the command. An emulator behind a URL is recognised by its answers instead."""
        return self.command is not None and any(PurePath(word).name == EMULATOR_OWNER for word in self.command.argv)

    @property
    def resource(self) -> str:
        """What its jobs take turns on."""
        if self.gpu_set:
            return f"set {self.gpu_set}"
        if self.command is None:
            return f"server {host_and_port(self.url)}"
        ssh, docker, cluster = self.launcher.ssh, self.launcher.docker, self.launcher.kubernetes
        if cluster:
            return f"Deployment {cluster} at {urlsplit(cluster.url).netloc}"
        if self.is_emulator:
            return f"emulator {self.name}"
        machine = "local" if self.queue in ("", DEFAULT_QUEUE) else f"queue {self.queue}'s"
        gpus = docker.gpus if docker and docker.gpus != "all" else self.command.env.get("CUDA_VISIBLE_DEVICES", "all")
        return f"{ssh.machine}'s GPUs {gpus}" if ssh else f"{machine} GPUs {gpus}"

    @property
    def own_knobs(self) -> Knobs | None:
        """The engine knobs that it is launched with; None when it is attached."""
        return self.engine.knobs_in(self.command_with({})) if self.command else None

    @property
    def hardware(self) -> str:
        return f"{self.gpu_count or 1} × {self.gpu_model}" if self.gpu_model else ""

    def holding(self, knobs: Knobs) -> "TargetSpec":
        return msgspec.structs.replace(self, knobs=knobs)

    def command_with(self, knobs: Knobs) -> Command:
        assert self.command
        return self.engine.apply(self.command, self.knobs | knobs)


def host_and_port(url: str) -> str:
    """The same for both names of loopback."""
    return urlsplit(url).netloc.replace("localhost", "127.0.0.1")
