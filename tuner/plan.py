"""What a study is asked to do."""

import msgspec

from benchmarks.engines.knobs import Knobs
from benchmarks.slo import Slo
from benchmarks.workloads.spec import Load
from tuner.space import Space

DEFAULT_BUDGET_S = 900.0


class ClimbSettings(msgspec.Struct, frozen=True, kw_only=True):
    """The defaults are those of the SLO-Tuner paper (arXiv 2603.11340)."""

    steps: dict[str, float] = {}  # By knob; one that is not named takes its default step.
    rounds: int = 8
    min_gain: float = 0.02
    miss_penalty_per_s: float = 5.0


class StudyPlan(msgspec.Struct, frozen=True, kw_only=True):
    strategy: str
    space: Space
    start: Knobs  # The baseline. A knob that is absent keeps the command's own value.
    slo: Slo
    load: Load  # What every trial's load has in common; load knobs replace its concurrency or rate.
    restarts_engine: bool  # False for an attached target.
    budget_s: float = DEFAULT_BUDGET_S
    climb: ClimbSettings = ClimbSettings()

    def load_for(self, knobs: Knobs) -> Load:
        if "concurrency" in knobs:
            return msgspec.structs.replace(self.load, concurrency=int(knobs["concurrency"]), rate_rps=None)
        if "rate" in knobs:
            return msgspec.structs.replace(self.load, rate_rps=float(knobs["rate"]), concurrency=None)
        return self.load
