"""Search strategies, behind one interface. Each is imported when it is used, since some need SciPy or Optuna."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

from benchmarks.engines.knobs import Knobs
from tuner.plan import StudyPlan
from tuner.space import Dimension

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
HILL_CLIMB_SPACE = (
    Dimension(name="concurrency", low=2, high=16),
    Dimension(name="max_num_seqs", low=4, high=16),
    Dimension(name="spec_width", low=0, high=16),
)
HILL_CLIMB_START: Knobs = {"concurrency": 8, "max_num_seqs": 8, "spec_width": 8}
HILL_CLIMB_STEPS = {"concurrency": 2, "max_num_seqs": 3, "spec_width": 4}
HILL_CLIMB_WARMUP_S = 10.0


def new_search(plan: StudyPlan) -> "Search":
    search_class: type[Search] = resolve_name(f"{__name__}.{(STRATEGIES | {SWEEP: 'sweep:Sweep'})[plan.strategy]}")
    return search_class(plan)
