"""A rollout on a Deployment that GitOps or an operator owns: they make the change and undo it, and we judge it."""

import contextlib
import math
import time
from collections.abc import Callable

import msgspec
from django.conf import settings

from benchmarks.deadlines import polling
from benchmarks.endpoint import Endpoint
from benchmarks.errors import CannotMeasure, ServerFailed, Stopped, TailtunerError
from benchmarks.launchers.kubernetes.cluster import ClusterAway
from benchmarks.units import format_span
from console.jobs.claims import failure_of, process_is_ending
from console.jobs.launch import Launch
from console.jobs.services import bug_report
from console.rollouts.models import Outcome, Step, Watch
from console.rollouts.runner import RolloutRunner
from console.rollouts.services import settle
from console.rollouts.watchers import TrafficWatcher
from console.targets.models import Standing

_POLL_S = 2.0


class HandoverRunner(RolloutRunner):
    uncompared = "They were not compared with the old, which were failing, or gone before they had been watched."

    def run(self) -> None:
        rollout, claim = self._rollout, self._claim
        if error := failure_of(self._guard):
            is_stopped = isinstance(error, Stopped)
            is_asked = claim.patiently(rollout.row().filter(stop_requested=True).exists)
            has_successor = process_is_ending.is_set() and settings.HAS_SHARED_BROKER and not rollout.inline
            if is_asked or not (is_stopped and has_successor):
                why = str(error) if isinstance(error, TailtunerError) else bug_report(error)
                claim.write(lambda: rollout.give_up("It was stopped before its verdict." if is_stopped else why))
            if not (rollout.outcome and isinstance(error, TailtunerError)):
                raise error

    def _guard(self) -> None:
        rollout, claim = self._rollout, self._claim
        if rollout.step == Step.BEFORE:
            self._await_change()
            claim.write(self._put_on_trial)
        self._require_in_force(rollout.after)
        outcome, reason = self._judge()
        self._require_in_force(rollout.after)
        claim.write(lambda: settle(rollout, self._target, outcome, reason))

    def _await_change(self) -> None:
        rollout, claim = self._rollout, self._claim
        if not rollout.waits_until_s:
            self._watch_old()
            until_s = time.time() + (rollout.wait_s or 0)
            claim.save(rollout, handover=(rollout.handover or {}) | {"until_s": until_s})
        for turn, _ in enumerate(polling(claim.should_stop, pause_s=_POLL_S, timeout_s=math.inf)):
            if self._has_arrived():
                return
            if time.time() > rollout.waits_until_s:
                raise CannotMeasure(
                    f"The change did not reach {self._target} within {format_span(rollout.wait_s or 0)}, and nothing "
                    "guards it if it comes now. Start a new rollout before it is applied."
                )
            if not turn:
                left = format_span(math.ceil(rollout.waits_until_s - time.time()))
                claim.phase(f"Apply the change now. Waiting for it, for up to {left}")
            if rollout.watch == Watch.TRAFFIC and time.time() + (rollout.load.duration_s or 0) < rollout.waits_until_s:
                self._watch_old_again()

    def _watch_old(self) -> None:
        """What was seen of a server that changed meanwhile is of neither side."""
        rollout, failure = self._rollout, "It has the change already."
        if not self._has_arrived():
            self._claim.phase("Watching the settings in force. Do not apply the change yet")
            try:
                failure = self._watch_before()
            except TailtunerError as error:
                if not (isinstance(error, ServerFailed) or self._has_left_old()):  # The change may be the cure.
                    raise
        if self._has_left_old():
            return self._claim.save(rollout, traffic={}, was_failing=True)
        self._claim.save(rollout, was_failing=bool(failure))

    def _watch_old_again(self) -> None:
        """Real traffic changes over hours, so the new settings are compared with the last whole watch before them."""
        rollout, claim, last = self._rollout, self._claim, self._rollout.traffic
        assert isinstance(self._watcher, TrafficWatcher)
        is_whole = False
        try:
            with contextlib.suppress(TailtunerError):
                endpoint = self._serve(rollout.before, claim.should_stop)
                rollout.traffic, self._watcher.is_quiet = {}, True
                self._watcher.watch_before(endpoint)
                is_whole = not self._has_left_old()
        finally:
            self._watcher.is_quiet = False
            claim.save(rollout, **({"was_failing": False} if is_whole else {"traffic": last}))

    def _choose_way(self) -> None:
        """Its owners replace its pods."""

    def _has_left_old(self) -> bool:
        with contextlib.suppress(ClusterAway):  # The pods serve on while the API is away.
            self._controller.follow_owners()
        return not self._target.spec.has(self._rollout.before)

    def _has_arrived(self) -> bool:
        rollout, has_left = self._rollout, self._has_left_old()
        if not (has_arrived := self._target.spec.has_change(rollout.before, rollout.after)) and has_left:
            raise CannotMeasure(
                f"The owners of {self._target} made another change than this one, so it is no longer waited for, and "
                "nothing guards either. Start a new rollout, which gives the change for the settings now in force."
            )
        return has_arrived

    def _put_on_trial(self) -> None:
        """From here on, the new settings are just what its owners wrote, with whatever else came in their commit."""
        rollout, target = self._rollout, self._target
        rollout.handover = {"asked": msgspec.to_builtins(rollout.after)} | (rollout.handover or {})
        rollout.plan(rollout.before, target.spec.launch, rollout.before)
        rollout.step = Step.APPLYING
        rollout.save(update_fields=["handover", "after_knobs", "good_knobs", "bases", "step"])
        if latest := target.history.first():
            latest.standing, latest.link = Standing.ON_TRIAL, rollout.get_absolute_url()
            latest.why = f"{rollout}, applied by its owners" if rollout.has_old else latest.why
            latest.save()

    def _judge(self) -> tuple[Outcome, str]:
        rollout, claim = self._rollout, self._claim
        try:
            claim.phase("The change has been applied. Waiting until only new pods serve")
            endpoint = self._restart(rollout.after, claim.should_stop)
            self._controller.require_models(endpoint, rollout.model_names, claim.should_stop)
            claim.save(rollout, step=Step.WATCHING)
            outcome, reason = self._watch(endpoint)
        except ClusterAway:
            raise
        except TailtunerError as error:
            self._controller.follow_owners()  # Raises if the cluster cannot be read, which is not the change's fault.
            return Outcome.REVERT_NEEDED, str(error)
        return Outcome.REVERT_NEEDED if outcome == Outcome.ROLLED_BACK else outcome, reason

    def _serve(self, launch: Launch, should_stop: Callable[[], bool]) -> Endpoint:
        """A launcher goes on with another image, whose watch would then pass for one of these settings."""
        endpoint = super()._serve(launch, should_stop)
        self._require_in_force(launch)
        return endpoint

    def _require_in_force(self, launch: Launch) -> None:
        with contextlib.suppress(CannotMeasure):  # What was seen stands, even if the cluster can no longer be read.
            self._controller.follow_owners()
        if not self._target.spec.has(launch):
            raise CannotMeasure(
                f"The owners of {self._target} changed it again before the verdict, and what it has now was not "
                "watched. A new rollout with no change judges that by the SLO."
            )
