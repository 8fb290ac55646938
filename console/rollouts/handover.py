"""A rollout on a Deployment that GitOps or an operator owns: they make the change and undo it, and we judge it."""

import contextlib
import math
import time

from django.conf import settings

from benchmarks.deadlines import polling
from benchmarks.errors import CannotMeasure, Stopped, TailtunerError
from benchmarks.launchers.kubernetes.cluster import ClusterAway
from benchmarks.units import format_span
from console.jobs.claims import process_is_ending
from console.rollouts.models import AFTER, BEFORE, Outcome, Step, Watch, concluded
from console.rollouts.runner import RolloutRunner
from console.rollouts.services import settle
from console.rollouts.watchers import TrafficWatcher
from console.targets.models import Standing

_POLL_S = 2.0


class HandoverRunner(RolloutRunner):
    uncompared = "They were not compared with the old, which were failing, or gone before they had been watched."

    def run(self) -> None:
        rollout, claim = self._rollout, self._claim
        if rollout.step == Step.BEFORE:
            try:
                self._await_change()
            except TailtunerError as error:
                claim.save(rollout, reason=str(error))
                claim.write(lambda: concluded.send(type(rollout), rollout=rollout))
                raise
            claim.write(self._put_on_trial)
        outcome, reason = self._judge()
        claim.save(rollout, reason=reason)
        is_in_force = not self._has_left(AFTER)
        claim.patiently(rollout.refresh_from_db)
        if rollout.outcome:  # Its owners have reverted it.
            return
        if not is_in_force:
            outcome, reason = Outcome.PAUSED, f"Its owners changed it again during the watch. {reason}"
            return claim.write(lambda: rollout.conclude(outcome, reason))
        claim.write(lambda: settle(rollout, self._target, outcome, reason))

    def _await_change(self) -> None:
        rollout, claim = self._rollout, self._claim
        if not rollout.waits_until_s:
            self._watch_old()
            until_s = time.time() + (rollout.wait_s or 0)
            claim.save(rollout, handover=(rollout.handover or {}) | {"until_s": until_s})
        waiting = f"Apply the change now. Waiting for it, for up to {format_span(rollout.wait_s or 0)}"
        for turn, _ in enumerate(polling(claim.should_stop, pause_s=_POLL_S, timeout_s=math.inf)):
            if self._has_arrived():
                return
            if time.time() > rollout.waits_until_s:
                raise CannotMeasure(
                    f"The change did not reach {self._target} within {format_span(rollout.wait_s or 0)}, and nothing "
                    "guards it if it comes now. Start a new rollout before it is applied."
                )
            if not turn:
                claim.phase(waiting)
            if rollout.watch == Watch.TRAFFIC:
                self._watch_old_again(waiting)

    def _watch_old(self) -> None:
        """What was seen of a server that changed meanwhile is of neither side."""
        rollout, failure = self._rollout, "It has the change already."
        if not self._has_arrived():
            self._claim.phase("Watching the settings in force. Do not apply the change yet")
            try:
                failure = self._watch_before()
            except TailtunerError:
                if not self._has_left(BEFORE):
                    raise
        if self._has_left(BEFORE):
            self._claim.save(rollout, traffic={})
        self._claim.save(rollout, was_failing=bool(failure) or self._has_left(BEFORE))

    def _watch_old_again(self, waiting: str) -> None:
        """Real traffic changes over hours, so the new settings are compared with the last whole watch before them."""
        rollout, claim, last = self._rollout, self._claim, self._rollout.traffic
        assert isinstance(self._watcher, TrafficWatcher)
        is_whole = False
        try:
            with contextlib.suppress(TailtunerError):
                endpoint = self._serve(rollout.before, claim.should_stop)
                rollout.traffic, self._watcher.caption = {}, waiting
                self._watcher.watch_before(endpoint)
                is_whole = not self._has_left(BEFORE)
        finally:
            self._watcher.caption = ""
            claim.save(rollout, **({"was_failing": False} if is_whole else {"traffic": last}))

    def _choose_way(self) -> None:
        """Its owners replace its pods."""

    def _has_left(self, side: str) -> bool:
        with contextlib.suppress(ClusterAway):  # The pods serve on while the API is away.
            self._controller.follow_owners()
        return not self._target.spec.has(self._rollout.launch_of(side))

    def _has_arrived(self) -> bool:
        rollout, has_left = self._rollout, self._has_left(BEFORE)
        if not (has_arrived := self._target.spec.has_change(rollout.before, rollout.after)) and has_left:
            raise CannotMeasure(
                f"The owners of {self._target} made another change than this one, so it is no longer waited for, and "
                "nothing guards either. Start a new rollout, which gives the change for the settings now in force."
            )
        return has_arrived

    def _put_on_trial(self) -> None:
        """From here on, the new settings are just what its owners wrote, with whatever else came in their commit."""
        rollout, target = self._rollout, self._target
        rollout.plan(rollout.before, target.spec.launch, rollout.before)
        rollout.step = Step.APPLYING
        rollout.save(update_fields=["after_knobs", "good_knobs", "bases", "step"])
        if latest := target.history.first():
            latest.standing, latest.link = Standing.ON_TRIAL, rollout.get_absolute_url()
            latest.save()

    def _judge(self) -> tuple[Outcome, str]:
        rollout, claim = self._rollout, self._claim
        try:
            claim.phase("The change has been applied. Waiting until only new pods serve")
            endpoint = self._restart(rollout.after, claim.should_stop)
            self._controller.require_models(endpoint, rollout.model_names, claim.should_stop)
            claim.save(rollout, step=Step.WATCHING)
            outcome, reason = self._watch(endpoint)
        except Stopped:
            is_asked = claim.patiently(rollout.row().filter(stop_requested=True).exists)
            if process_is_ending.is_set() and settings.HAS_SHARED_BROKER and not (rollout.inline or is_asked):
                raise  # Another worker goes on.
            return Outcome.PAUSED, "It was stopped before its verdict."
        except TailtunerError as error:
            return Outcome.REVERT_NEEDED, str(error)
        return Outcome.REVERT_NEEDED if outcome == Outcome.ROLLED_BACK else outcome, reason
