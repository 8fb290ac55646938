"""Gives a running server each trial's engine knobs, and vouches that they were in force."""

from contextlib import ExitStack

from benchmarks.endpoint import Endpoint
from benchmarks.engines.knobs import Knobs, engine_part, format_knobs
from benchmarks.errors import BadInput, Disturbed, ServerFailed
from benchmarks.live_knobs import LiveState, holding, read_live
from console.runs.models import Run
from tuner.plan import StudyPlan


class TrialKnobs(ExitStack):
    """Of one server, whose command was given the knobs `started_with`. Closing it puts them back."""

    def __init__(self, endpoint: Endpoint, plan: StudyPlan, started_with: Knobs) -> None:
        super().__init__()
        self._endpoint, self._started_with = endpoint, engine_part(started_with)
        self._state = read_live(endpoint) or LiveState()
        # A job that died may have left knobs that are yet to lapse.
        self._overdue = {
            name: value for name, value in self._state.standing.items() if value != self._state.knobs.get(name)
        }
        self._own = plan.own_knobs | self._state.knobs | self._started_with
        if plan.live == "on" and not any(each.name in self._state.limits for each in plan.engine_space):
            raise BadInput(f"Live changes were required, and cannot be made. {self._why_not} Give --live auto instead.")
        width = self._started_with.get("spec_width")
        if (
            width is not None
            and self._state.knobs.get("spec_width", width) != width
            and not self._state.allows({"spec_width": width})
        ):
            raise ServerFailed(
                f"It was started with spec_width {width}, and has another. Write its drafter in the command."
            )
        self._hold = self.enter_context(holding(endpoint, {})) if self._state.limits else None

    def can_be(self, knobs: Knobs) -> bool:
        return not self._needing_a_restart(knobs) and self._started_with.keys() <= knobs.keys()

    def change(self, knobs: Knobs) -> None:
        if fixed := self._needing_a_restart(knobs):
            raise BadInput(
                f"{format_knobs(fixed)} takes a restart, and this server may not be restarted. {self._why_not} "
                "Tune only its live knobs, within their limits."
            )
        if self._hold:
            wanted = self._overdue | knobs
            self._hold.change({name: value for name, value in wanted.items() if self._state.allows({name: value})})

    def check(self, run: Run) -> None:
        """After a trial. Someone else may also have changed a knob that we do not hold."""
        if self._hold:
            self._hold.check()
            then, now = (run.server or {}).get("settings", {}), (read_live(self._endpoint) or LiveState()).settings
            if changed := {name: value for name, value in now.items() if run.server and then.get(name) != value}:
                raise Disturbed(f"The server's knobs changed during the trial, to {format_knobs(changed)}.")

    def _needing_a_restart(self, knobs: Knobs) -> Knobs:
        others = ((name, value) for name, value in engine_part(knobs).items() if value != self._own.get(name))
        return {name: value for name, value in others if not self._state.allows({name: value})}

    @property
    def _why_not(self) -> str:
        live = ", ".join(f"{name} {low}..{high}" for name, (low, high) in self._state.limits.items())
        return f"Its live knobs are {live}." if live else self._state.problem or "It has no live knobs."
