"""When a study may ask a twin, and the one that it fitted last."""

from tuner.searches.auto.adviser import ADVISED_KNOBS, Adviser, adviser_for
from tuner.searches.auto.setting import Setting
from tuner.searches.base import Search

_GUIDED_BUDGET_S = 240.0  # Of less, a twin would take too large a share for its own thinking.


class Consultant:
    """A guide compares settings, and a placer finds a rate of random arrivals. `settings` grows as the study goes."""

    def __init__(self, search: Search, settings: list[Setting]) -> None:
        self._search, self._plan, self._settings = search, search.plan, settings
        self._fitted: tuple[int, Setting, Adviser | None] = 0, settings[0], None

    @property
    def is_needed(self) -> bool:
        return self._is_guided or self._places_on_a_twin

    def guide(self, *chief: Setting) -> Adviser | None:
        return self._adviser(list(chief)) if self._is_guided else None

    def placer(self, setting: Setting) -> Adviser | None:
        return self._adviser([setting]) if self._places_on_a_twin else None

    def _adviser(self, chief: list[Setting]) -> Adviser | None:
        """A fit takes time from the budget, so the last one is used for as long as it is up to date."""
        trials, first, adviser = self._fitted
        if trials != len(self._search.trials) or not (first is chief[0] or (adviser and adviser.knows(chief[0]))):
            adviser = adviser_for(self._plan, chief, [each for each in self._settings[::-1] if each not in chief])
            self._fitted = len(self._search.trials), chief[0], adviser
        return adviser

    @property
    def _is_guided(self) -> bool:
        is_modelled = any(each.name in ADVISED_KNOBS for each in self._plan.engine_space)
        is_for_goodput = self._plan.goal in ("goodput", "cost")
        return self._suits_a_twin and is_modelled and is_for_goodput and self._plan.budget_s >= _GUIDED_BUDGET_S

    @property
    def _places_on_a_twin(self) -> bool:
        return self._suits_a_twin and self._plan.has_random_arrivals

    @property
    def _suits_a_twin(self) -> bool:
        """It has no queue in the client, which a limit on requests in flight would make."""
        return bool(self._plan.load_dimension) and not self._plan.load.max_in_flight
