"""Search strategies, behind one interface."""

from tuner.plan import StudyPlan
from tuner.searches.base import Search
from tuner.searches.hill_climb import HillClimb

STRATEGIES: dict[str, type[Search]] = {"hill-climb": HillClimb}
DEFAULT_STRATEGY = "hill-climb"


def new_search(plan: StudyPlan) -> Search:
    return STRATEGIES[plan.strategy](plan)
