"""Carries out a rollout: watch the old settings, apply the new, watch them, and promote or roll back."""

import time
from collections.abc import Callable
from functools import partial
from itertools import product

from msgspec.structs import replace

from benchmarks.endpoint import Endpoint
from benchmarks.errors import BadInput, CannotMeasure, Disturbed, ServerFailed, Stopped, TailtunerError
from benchmarks.live_knobs import holding
from benchmarks.reports.objectives import MET, MISSED
from console.jobs.claims import DATABASE_TROUBLE, Claim, ClaimLost
from console.jobs.launch import Launch
from console.jobs.services import bug_report
from console.rollouts.models import AFTER, BEFORE, SIDE_WORDS, UNSET, Outcome, Rollout, Step, Watch, concluded
from console.rollouts.services import settle
from console.rollouts.summaries import permanence
from console.rollouts.watchers import ProbeWatcher, TrafficWatcher
from console.targets.history import last_good, note_setting
from console.targets.launchers import live_token
from console.targets.live_changes import unset_values
from console.targets.models import Standing
from console.targets.selectors import is_serving
from console.targets.servers import NEW_BASE, ServerController
from tuner.guard import LOOK_LENGTHS, WORSE, ruling

_MOST_ATTEMPTS = 3  # At one watch.


class RolloutRunner:
    uncompared = "They were not compared with the old, which were down or failing."

    def __init__(self, rollout: Rollout, claim: Claim, controller: ServerController) -> None:
        self._rollout, self._claim, self._controller, self._target = rollout, claim, controller, controller.target
        self._was_serving = is_serving(controller.target)
        self._down_since: float | None = None
        watcher = TrafficWatcher if rollout.watch == Watch.TRAFFIC else ProbeWatcher
        self._watcher = watcher(rollout, claim, controller.host)

    def run(self) -> None:
        rollout = self._rollout
        if rollout.step == Step.BEFORE:
            self._prepare()
        elif not any(self._target.spec.has_base(each) for each in (rollout.before, rollout.after)):
            raise CannotMeasure(f"Someone has changed the command or image of {self._target}, and it is left as it is.")
        outcome, reason = Outcome.ROLLED_BACK, rollout.reason
        if rollout.step != Step.ROLLING_BACK:
            outcome, reason = self._try_new_settings()
        if outcome == Outcome.ROLLED_BACK:
            self._roll_back(reason)
        elif rollout.is_live:
            reason += permanence(self._target, rollout.after_knobs)
        self._claim.write(lambda: settle(rollout, self._target, outcome, reason))

    def _prepare(self) -> None:
        """Nothing has changed yet, so an error here ends the rollout and no more."""
        rollout, claim, target = self._rollout, self._claim, self._target
        if not target.spec.has(rollout.before) or target.spec.command != rollout.spec.command:
            raise BadInput(f"{target} was changed while this waited. Look at it, and start a new rollout.")
        if target.pod_image != rollout.before.image and target.pod_image:  # It has only now been read.
            rollout.plan(target.spec.launch, target.spec.whole(rollout.after), last_good(target))
            claim.save(rollout, bases=rollout.bases)
        keeps_base = target.spec.has_base(rollout.after)
        if rollout.watch != Watch.NONE or not keeps_base:
            claim.phase("Checking the engine's flags" if keeps_base else "Checking the command and image")
            self._controller.check_change(rollout.after, claim.should_stop)
        if rollout.watch == Watch.NONE:
            return self._choose_way()
        if rollout.after == rollout.before:
            return
        claim.phase("Connecting" if self._was_serving else "Starting the target with its settings in force")
        try:
            failure = self._watch_before()
        except (BadInput, Disturbed):
            if not self._was_serving and not self._controller.host.serves(rollout.before_knobs):
                self._controller.retire(self._controller.has_lost_lease)
            raise
        except ServerFailed as error:
            failure = str(error)
        claim.save(rollout, was_failing=bool(failure))
        if failure:
            claim.phase(f"There is nothing to compare with. {failure.partition('. ')[0].rstrip('.')}.")
        if claim.should_stop():
            raise Stopped

    def _choose_way(self) -> None:
        """A live watch goes back and forth, so it must be able to set both."""
        rollout, ask = self._rollout, partial(self._controller.why_restart, should_stop=self._claim.should_stop)
        why = ask(rollout.after) if rollout.after.has_base_of(rollout.before) else NEW_BASE
        why = why or (ask(rollout.before) if rollout.watch != Watch.NONE else "")
        if why:
            self._controller.require_restartable(why)
        is_live = not why and (self._target.live_rollouts or rollout.watch == Watch.NONE)
        bases = {UNSET: self._claim.patiently(partial(unset_values, self._target))} | rollout.bases
        self._claim.save(rollout, is_live=is_live and rollout.after != rollout.before, restart_reason=why, bases=bases)

    def _watch_before(self) -> str:
        """How the old settings fail, if they do: the change may be the cure. A spoilt watch is repeated."""
        rollout, claim, controller = self._rollout, self._claim, self._controller
        endpoint, has_died = self._serve(rollout.before, claim.should_stop), False
        if self._was_serving and not rollout.after.has_base_of(rollout.before):
            claim.save(rollout, model_names=controller.model_names(endpoint, claim.should_stop))
        self._choose_way()
        for attempt in range(1, _MOST_ATTEMPTS + 1):
            try:
                return self._watcher.watch_before(endpoint)
            except CannotMeasure as error:
                problem = str(error)
            if rollout.watch == Watch.TRAFFIC and not self._was_serving:  # Its callers have yet to come.
                return problem
            try:
                controller.require_tokens(endpoint, claim.should_stop)
            except Disturbed:
                pass
            except CannotMeasure:
                if has_died or not controller.host.death():  # One death may have had another cause than its settings.
                    return problem
                has_died = True
            if attempt < _MOST_ATTEMPTS:
                claim.phase(f"Watching the settings in force again. {problem}")
            endpoint = self._serve(rollout.before, claim.should_stop)
        raise CannotMeasure(
            f"Nothing was changed, since {_MOST_ATTEMPTS} watches of the settings in force gave nothing to compare the "
            f"new ones with. {problem}"
        )

    def _try_new_settings(self) -> tuple[Outcome, str]:
        try:
            return self._apply_and_watch()
        except (ClaimLost, *DATABASE_TROUBLE):
            raise
        except Stopped:
            return Outcome.ROLLED_BACK, "It was stopped before its verdict."
        except TailtunerError as error:
            return Outcome.ROLLED_BACK, str(error)
        except Exception as error:
            self._roll_back(bug_report(error))
            self._claim.write(lambda: settle(self._rollout, self._target, Outcome.ROLLED_BACK, self._rollout.reason))
            raise

    def _apply_and_watch(self) -> tuple[Outcome, str]:
        """Live knobs lapse unless they are renewed, until the verdict lets them stand."""
        rollout, claim, target = self._rollout, self._claim, self._target
        if rollout.is_live and rollout.step != Step.BEFORE:  # The server may have restarted since.
            self._choose_way()

        def announce() -> None:
            claim.save(rollout, step=Step.APPLYING)
            link = rollout.get_absolute_url()
            note_setting(target, rollout.after, why=str(rollout), link=link, standing=Standing.ON_TRIAL)

        claim.write(announce)
        restart = f"Starting the server with the new settings. {rollout.restart_reason}".strip(". ")
        claim.phase("Setting the new knobs live" if rollout.is_live else restart)
        is_held = rollout.is_live and rollout.watch != Watch.NONE
        endpoint = self._restart(target.spec.launch if is_held else rollout.after, claim.should_stop)
        self._controller.require_models(endpoint, rollout.model_names, claim.should_stop)
        claim.save(rollout, step=Step.WATCHING)
        if not is_held:
            return self._watch(endpoint)
        with holding(endpoint := replace(endpoint, live_token=live_token(target)), {}) as self._watcher.hold:
            outcome, reason = self._watch(endpoint)
        if outcome != Outcome.ROLLED_BACK:
            self._restart(rollout.after, claim.should_stop)
        return outcome, reason

    def _watch(self, endpoint: Endpoint) -> tuple[Outcome, str]:
        rollout = self._rollout
        if rollout.watch == Watch.NONE:
            return Outcome.PROMOTED, "The server is ready and gives tokens. Its latency was not measured."
        while True:
            spoilt = self._look(endpoint)
            verdict, evidence = self._watcher.verdict()
            if verdict != MISSED:
                self._controller.require_tokens(endpoint, self._claim.should_stop)
            worse, uncompared = self._watcher.compare() if rollout.needs_comparison else ("", "")
            self._claim.save(rollout, looks=rollout.looks + (not spoilt))
            result = ruling(verdict, is_worse=bool(worse), lacks_comparison=bool(spoilt or uncompared))
            if result == MISSED:
                return Outcome.ROLLED_BACK, f"The new settings missed the SLO. {evidence}"
            if result == WORSE:
                met = " met the SLO, but" * (verdict == MET)
                return Outcome.ROLLED_BACK, f"The new settings{met} are worse than the old. {worse}"
            if result == MET:
                caveat = f" {self.uncompared}" * rollout.was_failing
                return Outcome.PROMOTED, f"The new settings met the SLO. {evidence}{caveat}"
            if spoilt:
                return Outcome.PAUSED, f"The new settings could not be watched, in {_MOST_ATTEMPTS} attempts. {spoilt}"
            if rollout.looks >= len(LOOK_LENGTHS):
                caveat = uncompared and f" The new settings could not be compared with the old. {uncompared}"
                return Outcome.PAUSED, f"The watch was inconclusive. {evidence}{caveat}"

    def _look(self, endpoint: Endpoint) -> str:
        """Gives the cause, if our own tools spoilt it. Old and new take turns, where they can."""
        rollout = self._rollout
        length = LOOK_LENGTHS[min(rollout.looks, len(LOOK_LENGTHS) - 1)]
        if not rollout.alternates:
            return self._turn(endpoint, length, AFTER, 0)
        rounds = 2 * length if rollout.turn_load != rollout.load else 1 if rollout.looks else 2
        for number, side in product(range(rounds), (AFTER, BEFORE)):
            if (spoilt := self._turn(endpoint, 1, side, number)) or self._watcher.verdict()[0] == MISSED:
                return spoilt
        return ""

    def _turn(self, endpoint: Endpoint, length: int, side: str, number: int) -> str:
        """Repeats a watch that our own tools spoilt. Gives the cause, if they spoilt every attempt."""
        rollout, hold = self._rollout, self._watcher.hold
        for attempt in range(1, _MOST_ATTEMPTS + 1):
            try:
                if hold:
                    hold.change(self._controller.live_values(rollout.launch_of(side).knobs))
                self._watcher.look(endpoint, length, side, number)
                return ""
            except Disturbed as error:
                problem = str(error)
                if isinstance(error, ServerFailed):  # As with a tunnel that closed, or a pod that was evicted.
                    self._restart(self._target.spec.launch if hold else rollout.after, self._claim.should_stop)
            self._controller.require_tokens(endpoint, self._claim.should_stop)  # A hang or a crash gets no second try.
            if attempt < _MOST_ATTEMPTS:
                self._claim.phase(f"Watching the {SIDE_WORDS[side]} settings again. {problem}")
        return problem

    def _roll_back(self, reason: str) -> None:
        rollout, claim, controller = self._rollout, self._claim, self._controller
        claim.save(rollout, step=Step.ROLLING_BACK, reason=reason)
        claim.phase("Rolling back to the last good settings")
        bring_back = partial(self._restart, rollout.good, controller.has_lost_lease)
        try:
            try:
                bring_back()
            except CannotMeasure as error:
                if self._down_since is not None or self._target.has_owners or isinstance(error, Disturbed):
                    raise
                controller.host.retire()  # Its knobs went back live, and that did not cure it.
                bring_back()
        except TailtunerError as error:
            if isinstance(error, BadInput) and self._target.command and controller.host.serves(rollout.good_knobs):
                return  # Nothing can be launched from here, so the old server was never stopped.
            if not self._was_serving:
                controller.retire(controller.has_lost_lease)
            claim.write(lambda: concluded.send(Rollout, rollout=rollout))
            raise CannotMeasure(
                f"{self._target} is DOWN: the last good settings do not serve either. {error}\n\n"
                f"Why it was rolled back: {reason}"
            ) from None

    def _restart(self, launch: Launch, should_stop: Callable[[], bool]) -> Endpoint:
        """An outage lasts until some settings give tokens again, so it can span a failed start and a rollback."""
        if self._down_since is None and (why := self._controller.why_restart(launch, should_stop)):
            self._controller.require_restartable(why)
            self._controller.drain(should_stop)  # First, since it still serves meanwhile.
            self._down_since = time.monotonic()
        endpoint = self._serve(launch, should_stop)
        self._controller.require_tokens(endpoint, should_stop)
        if self._down_since is not None:
            outage_s, self._down_since = round(time.monotonic() - self._down_since, 1), None
            self._claim.save(self._rollout, outages_s=[*self._rollout.outages_s, outage_s])
        return endpoint

    def _serve(self, launch: Launch, should_stop: Callable[[], bool]) -> Endpoint:
        endpoint = self._controller.serve(launch, should_stop)
        self._watcher.launcher = self._controller.host  # Another command or image has another.
        return endpoint
