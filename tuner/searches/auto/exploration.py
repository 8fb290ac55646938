"""Spends restarts on other engine settings, and keeps the one that leads."""

from collections.abc import Generator

from benchmarks.engines.knobs import Knobs, Value
from tuner.searches.auto.adviser import ADVISED_KNOBS, Advice, Advisers
from tuner.searches.auto.confirmation import lead_needed
from tuner.searches.auto.hints import Evidence
from tuner.searches.auto.moves import Move, MovePlanner, Tried
from tuner.searches.auto.probes import Prober
from tuner.searches.auto.setting import Setting
from tuner.searches.base import Proposals, Search
from tuner.space import Dimension, Space
from tuner.trials import Proposal, Trial

_MOST_GROWTH = 4  # Times the highest value that has served...
_ALWAYS_ALLOWED = {"max_num_seqs": 64, "spec_width": 4, "max_num_batched_tokens": 4096}  # ...or up to these.
_WIDTHS = (0, 1, 2, 3, 4, 6, 8)
_BATCH_SIZES = tuple(base << shift for shift in range(11) for base in (2, 3))
_TOKEN_BUDGETS = tuple(1 << shift for shift in range(7, 17))

_RESTARTS_PER_15_MINUTES = 12


class Explorer:
    """`settings` begins with the baseline's, and gains each one that is tried."""

    def __init__(self, search: Search, settings: list[Setting], prober: Prober, advisers: Advisers) -> None:
        self._search, self._plan, self._prober, self._advisers = search, search.plan, prober, advisers
        self._settings = settings
        self._own = self._leader = settings[0]

    def explore(self) -> Proposals:
        planner, most_restarts = MovePlanner(self._plan), _RESTARTS_PER_15_MINUTES * max(1, self._plan.budget_s / 900)
        is_last = False
        while self._plan.engine_space and not is_last:
            leader, durations = self._leader, self._prober.durations
            spare_s = self._search.left_s - (
                durations.closing_s if planner.history else durations.cost_s(durations.confirmation_s)
            )
            # The restart that is kept for the winner may go to a twin's choice among values that have all served.
            is_last = spare_s < self._search.restart_s + 0.75 * durations.setting_s
            restarts = sum(trial.proposal.restart for trial in self._search.trials)
            if restarts + 3 > most_restarts or spare_s < 0 or (is_last and not planner.history):
                return
            evidence = Evidence(leader.most_telling_trial() or self._search.trials[0], self._plan.own_knobs)
            advice, seen = self._advice(evidence, may_extrapolate=not is_last), [each.knobs for each in self._settings]
            if not (move := planner.next_move(leader.knobs, evidence, seen, advice, only_advised=is_last)):
                return
            if not (move.changes.keys() <= set(ADVISED_KNOBS) or self._search.needs_restart(leader.knobs)):
                yield from self._prober.find_even_knee(leader)  # No twin can compare these two.
            planner.history.append((yield from self._try(move, evidence)))

    def finalist(self) -> Setting | None:
        return self._right_sized(self._leader) if self._leader.served and not self._leader.failed else None

    def runner_up(self, finalist: Setting | None) -> Setting | None:
        alive = [each for each in self._settings if each.served and not each.failed and each is not finalist]
        return max(alive, key=lambda each: each.score(self._prober.reply_tokens), default=None)

    def untried_knobs(self) -> list[str]:
        own = self._own.knobs
        tried = {name for each in self._settings for name, value in each.knobs.items() if value != own.get(name)}
        return [each.name for each in self._plan.engine_space if each.name not in tried]

    def _try(self, move: Move, evidence: Evidence) -> Generator[Proposal, Trial, Tried]:
        """A twin allows for the luck of random arrivals and learns more from them, so one such probe may do."""
        leader, load = self._leader, self._first_load(move, evidence)
        self._settings.append(setting := Setting(self._plan, leader.knobs | move.changes))
        at_random = bool(move.load) and self._plan.has_random_arrivals
        duration_s = self._prober.durations.probe_s * (1.5 if at_random else 1)
        trial = yield from self._prober.measure(
            setting, setting.at(load), move.why, "probe", duration_s, evenly=not at_random
        )
        if not (at_random and trial.slo_ratio < 1.2 and self._advisers.for_knobs(setting, leader)):
            yield from self._prober.find_knee(setting, rival=leader)
        if setting.failed or not setting.served:
            return Tried(move=move, gain=None, won=False)
        if (adviser := self._advisers.for_knobs(setting, leader)) and adviser.knows(leader):
            lead, needed = adviser.score(setting) / adviser.score(leader), 1.0
        else:
            lead = self._prober.lead(setting, leader)
            needed = lead_needed(rival_lacks_knee=leader.lacks_even_knee, tames_bursts=move.tames_bursts)
        self._leader = setting if leader.failed or lead > needed else leader
        return Tried(move=move, gain=lead - 1, won=self._leader is setting)

    def _advice(self, evidence: Evidence, *, may_extrapolate: bool) -> Advice | None:
        if self._leader.failed or not (adviser := self._advisers.for_knobs(self._leader)):
            return None
        values = _candidate_values(
            self._plan.engine_space, evidence.knobs, self._settings, may_extrapolate=may_extrapolate
        )
        return adviser.advice(self._leader, values)

    def _first_load(self, move: Move, evidence: Evidence) -> float:
        if not (loads := self._plan.load_dimension):
            return 0.0
        if not self._leader.served:
            return loads.at_most(float(self._plan.start[loads.name]) / 2)
        if remembered := move.lesson.get(loads.name):
            return loads.at_most(float(remembered))
        if move.load:
            return loads.at_most(move.load)
        is_larger = float(move.changes.get("max_num_seqs", 0)) > float(move.origin.get("max_num_seqs", 0))
        growth = 1.04 if not (is_larger and evidence.batch_is_capped) else 2 if loads.name == "concurrency" else 1.6
        return loads.at_most(growth * self._leader.knee(self._prober.reply_tokens))

    def _right_sized(self, setting: Setting) -> Setting:
        """Exploring opens the batch wide. If a restart is due anyway, it is cut back to what the load can fill."""
        batch_sizes = next((each for each in self._plan.engine_space if each.name == "max_num_seqs"), None)
        opened = setting.knobs.get("max_num_seqs")
        if not (
            batch_sizes
            and opened
            and setting.curve
            and setting.curve.is_closed
            and self._search.needs_restart(setting.knobs)
        ):
            return setting
        enough = batch_sizes.beside(1.3 * setting.safe_load(self._prober.reply_tokens), 1)
        smaller = setting.variant({"max_num_seqs": enough})
        is_known = any(each.knobs == smaller.knobs for each in self._settings)
        if is_known or opened == self._own.knobs.get("max_num_seqs") or 1.3 * float(enough) > float(opened):
            return setting
        self._settings.append(smaller)
        return smaller


def _candidate_values(
    space: Space, here: Knobs, settings: list[Setting], *, may_extrapolate: bool
) -> dict[str, list[Value]]:
    """For each knob that a twin models, in rising order. `here` has the engine's own values filled in.

    A twin knows nothing of crashes, and errs more the further it looks, so they stay near those that have served.
    """
    values: dict[str, list[Value]] = {}
    for dimension in space:
        if (name := dimension.name) in _ALWAYS_ALLOWED:
            now, top = float(here[name]), _top(dimension, float(here[name]), settings, may_extrapolate)
            if name == "spec_width":
                wanted = list(_WIDTHS)
            elif name == "max_num_seqs":
                wanted = [each for each in _BATCH_SIZES if each >= min(now, top / 2) / 4]
            else:
                wanted = [each for each in _TOKEN_BUDGETS if each >= now / 4]
            values[name] = sorted({dimension.at_most(min(each, top)) for each in (*wanted, top)})
    return values


def _top(dimension: Dimension, now: float, settings: list[Setting], may_extrapolate: bool) -> float:
    tried = [(float(each.knobs.get(dimension.name, now)), each) for each in settings]
    served = max([now, *(value for value, each in tried if each.served and not each.failed)])
    top = max(_MOST_GROWTH * served, _ALWAYS_ALLOWED[dimension.name]) if may_extrapolate else served
    if failed := [value for value, each in tried if each.failed and value > served]:
        return min(top, float(dimension.towards(served, min(failed), 0.6 ** len(failed))))
    return top
