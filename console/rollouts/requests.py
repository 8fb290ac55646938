"""The options of a rollout."""

from benchmarks.engines.knobs import Knobs
from benchmarks.options import option
from console.runs.requests import LoadRequest


class RolloutRequest(LoadRequest, frozen=True, kw_only=True):
    omits = ("workers",)

    target: str | None = option(group="change", metavar="NAME", help="it is started first, if it is stopped")
    knobs: Knobs = option(
        {},
        flag="--set",
        group="change",
        help="an engine knob to change",
        label="New settings",
        hint="Such as max_num_seqs=64. Blank starts the target, and checks the settings that it has.",
        description="Engine knobs, on top of those in force.",
    )
    real_traffic: bool = option(
        False,
        group="change",
        help="watch the server's own metrics, and send no load",
        description="Watch the server's own metrics, and send no load.",
    )
    study: int | None = option(
        group="winner",
        help="take its winner's knobs, and by default its SLO and load",
        description="Take its winner's knobs, and by default its SLO and load.",
    )
