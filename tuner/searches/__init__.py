"""Search strategies, behind one interface. Each is imported when it is used, since some need SciPy or Optuna."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

from tuner.plan import StudyPlan

if TYPE_CHECKING:
    from tuner.searches.base import Search

AUTO, HILL_CLIMB, SWEEP = "auto", "hill-climb", "sweep"
STRATEGIES = {
    AUTO: "auto.search:Auto",
    HILL_CLIMB: "hill_climb:HillClimb",
    "tpe": "tpe:Tpe",
    "random": "blind:RandomSearch",
    "grid": "blind:Grid",
}
DEFAULT_STRATEGY = AUTO


def new_search(plan: StudyPlan) -> "Search":
    search_class: type[Search] = resolve_name(f"{__name__}.{(STRATEGIES | {SWEEP: 'sweep:Sweep'})[plan.strategy]}")
    return search_class(plan)
