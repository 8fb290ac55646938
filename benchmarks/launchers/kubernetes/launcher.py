"""The launcher for a Deployment. It is always serving: a trial borrows it, and a rollout changes it for good."""

import contextlib
import threading
import time
import uuid
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from benchmarks.deadlines import current_deadline, polling, require_lease
from benchmarks.endpoint import Endpoint
from benchmarks.engines.base import Engine
from benchmarks.engines.catalog import VLLM
from benchmarks.engines.command import Command
from benchmarks.engines.knobs import Knobs, engine_part
from benchmarks.engines.parallelism import ranks_in
from benchmarks.engines.shell import script_place
from benchmarks.errors import BadInput, CannotMeasure, ServerDisturbed, ServerFailed, Stopped, TailtunerError
from benchmarks.http_client import control_client
from benchmarks.launchers.health import failure_with_log, is_ready, not_ready, telling_end
from benchmarks.launchers.kubernetes.cluster import Cluster, ClusterAway, Object, annotations_of, controller_of
from benchmarks.launchers.kubernetes.container import (
    Launch,
    as_patch,
    changed,
    chosen_container,
    fingerprint,
    gpu_limit,
    plugin_obstacle,
    undoing,
    with_plugin,
)
from benchmarks.launchers.kubernetes.owners import Handover, deployment_patch, owner_of_deployment, owners_form
from benchmarks.launchers.kubernetes.pods import Pods
from benchmarks.launchers.kubernetes.trials import APPLIED, TRIAL, Restorer, edit, end_trial, trial_on, without_trial
from benchmarks.launchers.plugin import new_token

OBSTACLE_PATIENCE_S = 300.0

_POLL_S = 0.5
_WATCH_S = 1.0
_API_PATIENCE_S = 20.0
_DEFAULT_PORT = 8000  # vLLM's.

# From the command wanted, the Deployment, its container as it is, and that container without a trial.
_PatchMaker = Callable[[Command, Object, Object, Object], Object]


def read_launch(cluster: Cluster, engine: Engine) -> Launch:
    """As its owners have it: without a trial that is under way, or was left."""
    deployment = cluster.deployment()
    return Launch(without_trial(deployment, chosen_container(deployment, cluster.settings.container)), engine)


@dataclass(eq=False, repr=False)
class KubernetesLauncher:
    cluster: Cluster
    engine: Engine
    command: Command  # As the Deployment's owners gave it, or a rollout.
    endpoint: Endpoint
    start_timeout_s: float
    may_restart: bool
    knobs: Knobs = field(default_factory=dict)  # They lie on top of the command in every start.
    signature: str = ""  # Marks what this target's rollouts write, so that any other change is known to be an owner's.
    live_token: str = ""  # With one, the pods get the plug-in when a rollout next replaces them.
    secrets: dict[str, str] = field(default_factory=dict)  # Of its commands, since the container has only one's.
    in_force: Command | None = None  # While a rollout gives it another command.
    image: str = ""  # For `serve` to give it. Empty leaves the image to its owners.
    own_images: Collection[str] = ()  # Those that `image` may replace.

    def __post_init__(self) -> None:
        self._name, self._holder = f"the Deployment {self.cluster.settings}", uuid.uuid4().hex
        self._trial_token = new_token()
        self._restorer: Restorer | None = None
        self._pods: Pods | None = None
        self._secrets: dict[str, str] = {}
        self._death: ServerFailed | None = None
        self._unwatched = threading.Event()

    def start(self, knobs: Knobs, should_stop: Callable[[], bool], *, live: bool = False) -> Endpoint:
        obstacle = self._live_obstacle(self.cluster.deployment()) if live else ""
        obstacle = obstacle or ("adding it takes a restart (--allow-restart)" if live and not self.may_restart else "")
        token = self._trial_token if live and not obstacle else ""
        endpoint = self._change(knobs, partial(self._trial_patch, token), should_stop, needs_plugin=bool(token))
        problem = obstacle and f"tailtuner brings no plug-in to {self._name}: {obstacle}."
        return replace(endpoint, live_token=token, live_problem=problem)

    def serve(self, knobs: Knobs, should_stop: Callable[[], bool]) -> Endpoint:
        return self._change(knobs, self._rollout_patch, should_stop)

    def serves(self, knobs: Knobs) -> bool:
        """Keeping its pods alive is the cluster's own work."""
        deployment = self.cluster.deployment()
        container = self._container_in(deployment)
        return not trial_on(deployment, container) and self._launch(container).has(self._with(knobs), self.image)

    def retire(self) -> None:
        """A Deployment is its owners' to scale down."""

    def owners_launch(self) -> tuple[Launch, bool]:
        """And whether its arguments are theirs, and not those that this target's last rollout wrote."""
        deployment = self.cluster.deployment()
        original = without_trial(deployment, self._container_in(deployment))
        launch = Launch(original, self.engine)
        # The first release took some scripts for plain commands, and the engine never saw its rollouts' flags.
        was_misread = script_place(self.command.argv) != script_place(launch.command.argv)
        return launch, was_misread or not self._is_ours(deployment, original)

    def check_change(self, knobs: Knobs) -> None:
        deployment, wanted = self.cluster.deployment(), self._with(knobs)
        if not (launch := self._changeable(deployment, knobs)).has(wanted, self.image):
            self._refuse_if_owned(deployment, launch.container, wanted)

    def handover(self, knobs: Knobs) -> Handover | None:
        """None if we may make the change ourselves. Knobs go on the arguments as they are now, to undo nothing."""
        if not (owner := self._owner(deployment := self.cluster.deployment())):
            return None
        launch, keeps_command = self._changeable(deployment, knobs), self.in_force in (None, self.command)
        wanted = self.engine.apply(launch.command, self.knobs | knobs) if keeps_command else self._with(knobs)
        return Handover(owner, *owners_form(self.cluster, deployment, launch, wanted, self.image))

    def check_knobs(self, names: list[str], should_stop: Callable[[], bool]) -> None:
        """The role may not run anything in a pod, so a flag that the engine lacks shows only as a crash."""
        if not names:
            return
        if owner := self._owner(deployment := self.cluster.deployment()):
            way_round = "" if controller_of(deployment) else ", or pause its sync and give --gitops no"
            raise BadInput(
                f"{owner} owns {self._name}, and would undo each trial. Tune a copy that it does not own{way_round}. "
                "A rollout to this target then gives the change to make."
            )
        Launch(self._container_in(deployment), self.engine).require_settable(names)

    def examine(self, should_stop: Callable[[], bool]) -> list[str]:
        lacking, deployment = self.cluster.lacking_permissions(), self.cluster.deployment()
        owner, container, spec = self._owner(deployment), self._container_in(deployment), deployment["spec"]
        if lacking := [each for each in lacking if not (owner and each.startswith("patch"))]:
            raise CannotMeasure(
                f"Permissions are missing in {self.cluster.settings.namespace}: {', '.join(lacking)}. "
                "Grant the role in deploy/kubernetes-role.yaml."
            )
        self._require_running(deployment)
        Launch(container, self.engine)
        surges = spec["strategy"].get("rollingUpdate", {}).get("maxSurge", 0) not in (0, "0%")
        notes = {
            f"The role allows all that is needed on {self._name}.": True,
            f"{owner} owns it, so a rollout gives a patch to commit, and changes nothing.": owner,
            "Helm installed it, and its next upgrade brings back the chart's arguments. After a rollout, put the new "
            "ones in the release's values.": "meta.helm.sh/release-name" in annotations_of(deployment) and not owner,
            "It has a trial's arguments at present.": trial_on(deployment, container),
            "A restart needs spare GPUs, since its new pod starts beside the old.": surges,
            "It has no readiness probe, so its Service sends requests to a pod that is still loading.": (
                "readinessProbe" not in container
            ),
            f"It has {spec['replicas']} replicas. The load measures them together, but the server's own metrics come "
            "from any one of them, and cannot be relied on.": spec["replicas"] > 1,
        }
        return [note for note, applies in notes.items() if applies]

    def replica_pages(self, path: str) -> dict[str, bytes]:
        """By pod, since the Service would answer from any one. Empty if there is only one."""
        if not (pods := self._pods) or len(pods.names) < 2:
            return {}
        container = self._container_in(pods.deployment)
        given = Launch(container, self.engine).command.value_of(self.engine.port_flag) or ""
        declared = [each["containerPort"] for each in container.get("ports", [])]
        port = given if given.isdecimal() else str(declared[0] if declared else _DEFAULT_PORT)
        return {name: self.cluster.page(name, port, path) for name in sorted(pods.names)}

    def death(self) -> ServerFailed | None:
        return self._death

    def log_tail(self) -> str:
        log = self._pods.log(self.cluster) if self._pods else b""
        return telling_end(log, [self.endpoint.api_key, *self._secrets.values(), *self.secrets.values()])

    def stop(self) -> None:
        """Returns once the Deployment serves as it did before the first trial."""
        self._unwatched.set()
        restorer, self._restorer, deadline = self._restorer, None, current_deadline()
        if not restorer:
            return
        try:
            end_trial(self.cluster, self._holder, patience_s=_API_PATIENCE_S)
        except CannotMeasure as error:
            restorer.take_over()
            raise CannotMeasure(
                f"A trial's arguments are still on {self._name}. A detached process tries for an hour to put the old "
                f"ones back; they are in its annotation {TRIAL}. {error}"
            ) from None
        restorer.dismiss()
        with contextlib.suppress(Stopped):
            self._wait_until_served(self.cluster.deployment(), lambda: deadline.has_run_out)

    def _change(
        self, knobs: Knobs, patch_to: _PatchMaker, should_stop: Callable[[], bool], *, needs_plugin: bool = False
    ) -> Endpoint:
        def plan(deployment: Object) -> Object | None:
            container = self._container_in(deployment)
            launch = self._launch(original := without_trial(deployment, container))
            if not (launch.has(self.in_force or self.command) or self._is_ours(deployment, original)):
                raise CannotMeasure(
                    f"Someone has changed the arguments of {self._name}, and they are left as they are. Start again."
                )
            if self.image and launch.image not in self.own_images:
                raise CannotMeasure(f"Someone has changed the image of {self._name}, and it is left as it is.")
            self._require_running(deployment)
            launch.require_settable([] if self._is_ours(deployment, original) else self._unlike_command(knobs))
            self._secrets = launch.secrets
            require_lease()
            if not launch.has(wanted := self._with(knobs), self.image) or needs_plugin:
                return patch_to(wanted, deployment, container, original)
            if TRIAL not in annotations_of(deployment):
                return None
            return {"metadata": {"annotations": {TRIAL: None}}} | as_patch(undoing(original, container))

        self._unwatched.set()
        self._unwatched, self._death = threading.Event(), None
        deployment = edit(self.cluster, plan, patience_s=_API_PATIENCE_S)
        endpoint, pods = self._wait_until_served(deployment, should_stop)
        threading.Thread(target=self._watch, args=(pods, self._unwatched), daemon=True).start()
        return endpoint

    def _trial_patch(
        self, token: str, wanted: Command, deployment: Object, container: Object, original: Object
    ) -> Object:
        if not self.may_restart:
            raise BadInput(
                f"This would restart {self._name}, which is serving. Tune a staging one, or allow the restarts "
                "(--allow-restart).",
                field="may_restart",
            )
        self._refuse_if_owned(deployment, original, wanted)
        self._restorer = self._restorer or Restorer(self.cluster, self._holder)
        launch = self._launch(container)
        change = {"name": container["name"]} if launch.has(wanted) else launch.change_to(wanted)
        change = with_plugin(change, container, original, token)
        result = changed(container, change)
        annotation = self._restorer.annotation(undo=undoing(original, result), result=result)
        return {"metadata": {"annotations": {TRIAL: annotation}}} | as_patch(change)

    def _rollout_patch(self, wanted: Command, deployment: Object, container: Object, original: Object) -> Object:
        self._refuse_if_owned(deployment, original, wanted)
        change = self._launch(container).change_to(wanted, self.image)
        token = "" if self._live_obstacle(deployment) else self.live_token
        change = with_plugin(change, container, original, token)
        applied = self._applied_annotation(changed(container, change))
        return {"metadata": {"annotations": {TRIAL: None, APPLIED: applied}}} | as_patch(change)

    def _live_obstacle(self, deployment: Object) -> str:
        if self.engine.name != VLLM.name:
            return f"its engine is {self.engine.name}"
        if (replicas := deployment["spec"]["replicas"]) > 1:
            return f"it has {replicas} replicas, and a change through its Service would reach only one"
        if owner := self._owner(deployment):
            return f"{owner} owns it"
        return plugin_obstacle(without_trial(deployment, self._container_in(deployment)))

    def _wait_until_served(self, deployment: Object, should_stop: Callable[[], bool]) -> tuple[Endpoint, Pods]:
        endpoint = replace(self.endpoint, api_key=self.endpoint.api_key or self._secrets.get("API_KEY", ""))
        container = self._container_in(deployment)
        each_has = gpu_limit(container) or ranks_in(self.engine.in_full(self._launch(container).command))
        endpoint = replace(endpoint, gpus=each_has * deployment["spec"]["replicas"])
        unhindered_at, restarts_before, holdup, is_loading = time.monotonic(), None, "", False
        with control_client(endpoint) as client:
            for _ in polling(should_stop, pause_s=_POLL_S, timeout_s=self.start_timeout_s):
                try:
                    pods = self._pods = Pods.read(self.cluster, container["name"])
                except ClusterAway as error:
                    holdup, is_loading = str(error), False
                else:
                    restarts_before = pods.restarts if restarts_before is None else restarts_before
                    if failure := self._failure(pods, container, restarts_before, "before it was ready"):
                        raise failure
                    if pods.only_new_serve and is_ready(client, self.engine):
                        return endpoint, pods
                    unanswered = f"Its pods are ready, but {endpoint.url} does not answer. Check the Service's URL."
                    holdup = unanswered if pods.only_new_serve else pods.obstacle
                    is_loading = pods.have_begun and not pods.only_new_serve
                    unhindered_at = unhindered_at if pods.obstacle else time.monotonic()
                    if time.monotonic() - unhindered_at > OBSTACLE_PATIENCE_S:
                        raise ServerDisturbed(holdup)
        failure = not_ready(self.start_timeout_s, self.log_tail(), holdup=holdup)
        raise failure if is_loading else ServerDisturbed(str(failure))

    def _watch(self, start: Pods, unwatched: threading.Event) -> None:
        """`death` is asked many times a second, which an API server must be spared."""
        container = self._container_in(start.deployment)
        while not unwatched.wait(_WATCH_S):
            with contextlib.suppress(TailtunerError):  # The pods serve on while the API is away.
                pods = self._pods = Pods.read(self.cluster, start.container)
                failure = self._failure(pods, container, start.restarts, "while it was being measured")
                if not failure and pods.names != start.names:
                    failure = ServerDisturbed(
                        f"The pods of {self._name} were replaced or scaled while it was being measured. "
                        "Measure again when nothing evicts, restarts or scales it."
                    )
                if failure and not unwatched.is_set():
                    self._death = failure
                    return

    def _failure(self, pods: Pods, container: Object, restarts: dict[str, int], when: str) -> ServerFailed | None:
        if fingerprint(self._container_in(pods.deployment)) != fingerprint(container):
            return ServerDisturbed(f"Someone changed the arguments of {self._name} {when}. Start again.")
        if refusal := pods.refusal:
            return ServerDisturbed(f"{refusal}. Check the Deployment's images, secrets and config maps.")
        if cause := pods.failure(restarts):
            return failure_with_log(f"{cause} {when}. Fix the knob or the limit that it points to.", self.log_tail())
        return None

    def _launch(self, container: Object) -> Launch:
        return Launch(container, self.engine, self.secrets)

    def _with(self, knobs: Knobs) -> Command:
        return self.engine.apply(self.command, self.knobs | knobs)

    def _unlike_command(self, knobs: Knobs) -> list[str]:
        own = self.engine.knobs_in(self.command)
        return [name for name, value in engine_part(self.knobs | knobs).items() if value != own.get(name)]

    def _container_in(self, deployment: Object) -> Object:
        return chosen_container(deployment, self.cluster.settings.container)

    def _applied_annotation(self, container: Object) -> str:
        return f"{self.signature}:{fingerprint(container)}"

    def _is_ours(self, deployment: Object, container: Object) -> bool:
        return annotations_of(deployment).get(APPLIED) == self._applied_annotation(container)

    def _owner(self, deployment: Object) -> str:
        return owner_of_deployment(deployment, self.cluster.settings.gitops)

    def _changeable(self, deployment: Object, knobs: Knobs) -> Launch:
        launch = self._launch(without_trial(deployment, self._container_in(deployment)))
        launch.require_settable(self._unlike_command(knobs))
        if self.in_force not in (None, self.command):
            launch.require_writable(self._with(knobs), self.image)
        return launch

    def _refuse_if_owned(self, deployment: Object, original: Object, wanted: Command) -> None:
        if not (owner := self._owner(deployment)):
            return
        change = (self._launch(original), wanted, self.image)
        if controller_of(deployment):
            remedy, text = "Make this change there", owners_form(self.cluster, deployment, *change)[1]
        else:
            remedy, text = "Commit this patch", deployment_patch(self.cluster, *change)
        raise BadInput(
            f"{owner} owns {self._name}, and would undo the change, so none was made. A rollout with --wait, or an "
            f"approved proposal, guards it once it is applied. {remedy} instead:\n{text}"
        )

    def _require_running(self, deployment: Object) -> None:
        if deployment["spec"].get("paused") or not deployment["spec"]["replicas"]:
            state = "paused. Resume it" if deployment["spec"].get("paused") else "scaled to 0. Scale it up"
            raise CannotMeasure(f"The Deployment {self.cluster.settings} is {state}.")
