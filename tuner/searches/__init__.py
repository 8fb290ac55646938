"""Search strategies, behind one interface. Each is imported when it is used, since some need SciPy or Optuna."""

from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from benchmarks.engines.knobs import LOAD_KNOBS, Knobs
from benchmarks.workloads.spec import DEFAULT_WARMUP_S, Workload
from tuner.plan import DEFAULT_BUDGET_S, ClimbSettings, StudyPlan
from tuner.space import Space

if TYPE_CHECKING:
    from tuner.searches.base import Search

AUTO, HILL_CLIMB, SWEEP = "auto", "hill-climb", "sweep"
STRATEGIES = {
    AUTO: "auto.search:Auto",
    HILL_CLIMB: "hill_climb:HillClimb",
    "tpe": "tpe:Tpe",
    "random": "uninformed:RandomSearch",
    "grid": "uninformed:Grid",
}
DEFAULT_STRATEGY = AUTO

# As in the SLO-Tuner paper (arXiv 2603.11340).
HILL_CLIMB_STEPS = {"concurrency": 2, "max_num_seqs": 3, "spec_width": 4}
_HILL_CLIMB_WARMUP_S = 10.0


@dataclass(frozen=True, kw_only=True)
class SearchSpec:
    """What a user asks of a search. An empty space stands for the usual one."""

    space: Space = ()
    start: Knobs = field(default_factory=dict)
    strategy: str = DEFAULT_STRATEGY
    goal: str = "goodput"
    budget_s: float = DEFAULT_BUDGET_S
    climb: ClimbSettings = field(default_factory=ClimbSettings)
    length_is_free: bool = False
    budget_is_free: bool = False  # None was given, and the target has time to spare.
    live: str = "auto"
    is_scheduled: bool = False

    @property
    def has_load_knob(self) -> bool:
        return any(name in LOAD_KNOBS for name in [*self.start, *(dimension.name for dimension in self.space)])


def usual_warmup_s(strategy: str) -> float:
    """`auto` works out its own, so any warm-up that it is given is one that the user asked for."""
    return {AUTO: 0.0, HILL_CLIMB: _HILL_CLIMB_WARMUP_S}.get(strategy, DEFAULT_WARMUP_S)


def new_search(plan: StudyPlan, workload: Workload | None = None) -> "Search":
    """Given the workload with its data, a search need not learn the lengths of requests from its trials."""
    search_class: type[Search] = resolve_name(f"{__name__}.{(STRATEGIES | {SWEEP: 'sweep:Sweep'})[plan.strategy]}")
    return search_class(plan, workload)
