"""The way from a job to its target's server. However the job ends, the target is left as it was found."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from msgspec.structs import replace

from benchmarks.endpoint import Endpoint
from benchmarks.engines.knobs import Knobs
from benchmarks.errors import CannotMeasure, ServerFailed
from benchmarks.launchers.base import Launcher
from console.jobs.claims import Claim
from console.jobs.models import Job
from console.serving.guardian import guarded
from console.serving.keeping import Keeper
from console.serving.services import refusal_to_restart, serving_target
from console.targets.launching import new_host, new_launcher

_TRIAL_SERVER_ENDS_S = 6  # After its parent's death. Until then it holds the GPU.


@contextmanager
def launcher_for(job: Job, claim: Claim) -> Iterator[Launcher]:
    target = serving_target(job.target_id) if job.spec.command else None
    with ExitStack() as leaving:
        launcher = _Borrowed(job, Keeper(target, claim), leaving) if target else new_launcher(job.spec, job.secrets)
        try:
            yield launcher
        finally:
            launcher.stop()


class _Borrowed:
    """A target that is serving is measured as it runs, until other knobs are asked for."""

    def __init__(self, job: Job, keeper: Keeper, leaving: ExitStack) -> None:
        self._job, self._keeper, self._leaving = job, keeper, leaving
        spec = replace(job.spec, serve_at=keeper.target.serve_at)
        self._trials = new_host(spec, job.secrets, target_id=keeper.target.pk)
        self._current: Launcher = keeper.host

    def start(self, knobs: Knobs, should_stop: Callable[[], bool]) -> Endpoint:
        spec, in_force = self._job.spec, self._keeper.target.spec
        if self._current is not self._trials:
            if spec.launcher.kubernetes and spec.command != in_force.command:
                raise CannotMeasure(f"The owners of {spec.name} have changed its arguments. Start again with those.")
            if (spec.command, spec.holding(spec.knobs | knobs).own_knobs) == (in_force.command, in_force.own_knobs):
                return self._keeper.serve(in_force.knobs, should_stop)
            if not spec.may_restart:
                raise refusal_to_restart(spec.name)
            self._leaving.enter_context(guarded(self._job, pause_s=_TRIAL_SERVER_ENDS_S))
            self._leaving.callback(self._keeper.host.stop)
            self._leaving.callback(self._keeper.restore)
            self._keeper.drain()
            self._current = self._trials
        return self._trials.start(knobs, should_stop)

    def check_knobs(self, names: list[str], should_stop: Callable[[], bool]) -> None:
        self._trials.check_knobs(names, should_stop)

    def death(self) -> ServerFailed | None:
        return self._current.death()

    def log_tail(self) -> str:
        return self._current.log_tail()

    def stop(self) -> None:
        self._current.stop()
