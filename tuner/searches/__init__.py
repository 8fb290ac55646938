"""Search strategies, behind one interface."""

from tuner.plan import StudyPlan
from tuner.searches.base import Search
from tuner.searches.hill_climb import HillClimb
from tuner.searches.sweep import Sweep

STRATEGIES: dict[str, type[Search]] = {"hill-climb": HillClimb}
DEFAULT_STRATEGY = "hill-climb"
SWEEP = "sweep"


def new_search(plan: StudyPlan) -> Search:
    return (STRATEGIES | {SWEEP: Sweep})[plan.strategy](plan)
