"""A target as a value, without its secrets: what a job keeps as its snapshot."""

import functools
import os
from pathlib import PurePath
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace

from benchmarks.engines.base import Engine
from benchmarks.engines.catalog import engine_named
from benchmarks.engines.command import Command
from benchmarks.engines.knobs import Knobs
from benchmarks.engines.parallelism import ranks_in, spans_machines, visible_gpus
from benchmarks.errors import BadInput
from benchmarks.launchers.settings import LauncherSettings
from benchmarks.power.spec import NVML, MeterSpec
from benchmarks.server_info import EMULATOR_OWNER
from console.jobs.launch import Launch
from console.jobs.queues import DEFAULT_QUEUE
from console.jobs.resources import resources_overlap

DEFAULT_START_TIMEOUT_S = 900
MAX_NOTE_CHARS = 4000

_VISIBLE = "CUDA_VISIBLE_DEVICES"


class TargetSpec(msgspec.Struct, frozen=True, kw_only=True):
    name: str = ""  # Empty for one that was given on the command line and never stored.
    url: str = ""
    command: Command | None = None
    launcher: LauncherSettings = LauncherSettings()
    pod_image: str = ""  # Of a Deployment's container, as last read. Empty if it has not been.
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
    currency: str = ""  # Such as USD. Empty: not said.
    stated_ranks: int | None = None  # The parallelism for which the count and price were given. None: its own.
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
        return _engine(self.engine_name, self.declared_knobs)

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
            gpu_count=self.gpus_with({}),
            given_gpus=self._given_gpus(environment.get(_VISIBLE)),
            deployment=str(self.launcher.kubernetes or ""),
            is_automatic=not self.power_url,
            cuda_visible_devices=environment.get(_VISIBLE),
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
        gpus = docker.gpus if docker and docker.gpus != "all" else self.command.env.get(_VISIBLE, "all")
        return f"{ssh.machine}'s GPUs {gpus}" if ssh else f"{machine} GPUs {gpus}"

    @property
    def own_knobs(self) -> Knobs | None:
        """The engine knobs that it is launched with; None when it is attached."""
        return self.engine.knobs_in(self.command_with({})) if self.command else None

    @property
    def hardware(self) -> str:
        return format_hardware(self.gpus_with({}), self.gpu_model)

    def shares_gpus_with(self, other: "TargetSpec") -> bool:
        return resources_overlap(self.resource, other.resource)

    def gpus_with(self, knobs: Knobs) -> int | None:
        """The command's parallelism decides. Where it says none, the stated count does."""
        ranks, stated = self._ranks_and_stated(knobs)
        if self.launcher.kubernetes:  # Its count is of all its pods, whose number no flag tells.
            return self.gpu_count and max(self.gpu_count * (ranks or stated) // stated, ranks)
        is_one = self.command and self.engine.uses_one_gpu_unasked(self.command) and self._visible_gpus() != []
        return ranks or self.gpu_count or (1 if is_one else None)

    def price_with(self, knobs: Knobs) -> float | None:
        """Each GPU costs the same."""
        ranks, stated = self._ranks_and_stated(knobs)
        return self.price_per_hour and round(self.price_per_hour * (ranks or stated) / stated, 9)

    def resized(self) -> "TargetSpec":
        """With the count and price of its own command and knobs."""
        count, price = self.gpu_count and self.gpus_with({}), self.price_with({})
        return replace(self, gpu_count=count, price_per_hour=price, stated_ranks=self.ranks_with({}))

    def ranks_with(self, knobs: Knobs) -> int:
        """0 if the command says no parallelism."""
        try:
            return ranks_in(self.engine.in_full(self.command_with(knobs))) if self.command else 0
        except BadInput:  # It is refused where the command is checked.
            return 0

    def require_enough_gpus(self, knobs: Knobs, *, field: str | None = None) -> None:
        is_our_child = not (self.launcher or self.is_emulator) and self.queue in ("", DEFAULT_QUEUE)
        visible = self._visible_gpus(os.environ.get(_VISIBLE) if is_our_child else None)
        ranks = self.ranks_with(knobs)
        # With none, it runs on CPUs, whose ranks are not limited so.
        if visible and ranks > len(visible) and not self._spans_machines(knobs):
            raise BadInput(
                f"That parallelism takes {ranks} GPUs, and the server may see only {len(visible)} "
                f"({','.join(visible)}). List more in its CUDA_VISIBLE_DEVICES or --docker-gpus, or lower it.",
                field=field,
            )

    def holding(self, knobs: Knobs) -> "TargetSpec":
        return replace(self, knobs=knobs)

    @property
    def image(self) -> str:
        return self.launcher.docker.image if self.launcher.docker else self.pod_image

    @property
    def launch(self) -> Launch:
        return Launch(self.knobs, self.command, self.image)

    def launching(self, launch: Launch) -> "TargetSpec":
        command, docker, image = self.command, self.launcher.docker, launch.image or self.image
        if command and launch.command and not launch.has_command_of(self.launch):
            command = launch.command
        if command and command.argv[0] == self.pod_image:  # It stands in for its entry point.
            command = replace(command, argv=(image, *command.argv[1:]))
        launcher = replace(self.launcher, docker=docker and replace(docker, image=image))
        pod_image = image if launcher.kubernetes else ""
        revision = self.model_revision if Launch(command=command).weights == self.launch.weights else ""
        changed = replace(self, knobs=launch.knobs, command=command, launcher=launcher, pod_image=pod_image)
        return replace(changed, model_revision=revision)

    def whole(self, launch: Launch) -> Launch:
        """With what it leaves out, so that it can be compared."""
        return self.launching(launch).launch

    def has(self, launch: Launch) -> bool:
        return self.whole(launch) == self.launch

    def has_base(self, launch: Launch) -> bool:
        return self.whole(launch).has_base_of(self.launch)

    def has_change(self, old: Launch, new: Launch) -> bool:
        """Whether it has all that tells `new` from `old`, however its owners wrote that, and whatever else they did."""
        specs = (self, self.launching(old), self.launching(new))
        now, before, after = (
            self.engine.settings_in(each.command_with({})) | {each.image.removesuffix(":latest")} for each in specs
        )
        return after - before <= now and now.isdisjoint(before - after)

    def command_with(self, knobs: Knobs) -> Command:
        assert self.command
        return self.engine.apply(self.command, self.knobs | knobs)

    def _ranks_and_stated(self, knobs: Knobs) -> tuple[int, int]:
        """The ranks with these knobs, or 0 if the count and price hold as they are; and those that they are for."""
        ranks = self.ranks_with(knobs)
        stated = self.ranks_with({}) if self.stated_ranks is None else self.stated_ranks
        if stated and not ranks and self.command and self.engine.uses_one_gpu_unasked(self.command):
            ranks = 1
        return ranks, stated or (None if self.launcher.kubernetes else self.gpu_count) or 1

    def _given_gpus(self, inherited: str | None) -> tuple[str, ...]:
        """Ranks take the first cards that they see. A wrapper script may choose others, which a list would show."""
        if not (self.command and (ranks := self.ranks_with({}))) or self.launcher.kubernetes:
            return ()
        visible = self._visible_gpus(inherited)
        if visible is None and (self.power_gpus or self.engine.uses_one_gpu_unasked(self.command)):
            visible = list(map(str, range(ranks)))
        return tuple(visible[:ranks]) if visible and not self._spans_machines({}) else ()

    def _spans_machines(self, knobs: Knobs) -> bool:
        return spans_machines(self.engine.in_full(self.command_with(knobs)))

    def _visible_gpus(self, inherited: str | None = None) -> list[str] | None:
        """None: all of its machine's."""
        if not self.command or self.launcher.kubernetes:
            return None
        docker, variable = self.launcher.docker, self.command.env.get(_VISIBLE, inherited)
        return visible_gpus(docker.gpus if docker else None, variable, self.command.value_of("--device-ids"))


@functools.lru_cache
def _engine(name: str, declared_knobs: tuple[str, ...]) -> Engine:
    """Cached, since it works out every prefix of its flags."""
    return engine_named(name).with_declared(declared_knobs)


def format_hardware(gpus: int | None, gpu_model: str) -> str:
    if gpu_model:
        return f"{gpus} × {gpu_model}" if gpus else gpu_model
    return f"{gpus} GPU{'s' * (gpus > 1)}" if gpus else ""


def host_and_port(url: str) -> str:
    """The same for both names of loopback."""
    return urlsplit(url).netloc.replace("localhost", "127.0.0.1")
