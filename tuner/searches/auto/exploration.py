"""Chooses the next probe: another load for the setting in hand, or another setting."""

import math
from collections.abc import Iterator

from benchmarks.engines.knobs import Knobs, format_value
from tuner.searches.auto.hints import Evidence
from tuner.searches.auto.moves import PROMISING, Move, moves
from tuner.searches.auto.probes import Timing
from tuner.searches.auto.setting import Setting, prices_settings
from tuner.searches.auto.standing import Standing
from tuner.trials import Proposal

_RESTARTS_PER_15_MINUTES = 12
_MOST_PROBES, _MOST_FOR_A_TWIN = 7, 4  # Of one setting.
_FEWEST_REQUESTS = 12
_SURE = 0.6  # A priority: a twin's gain of 5%, or a strong hint.
_ROOMY = {"max_num_seqs": 256, "max_num_batched_tokens": 2048}  # vLLM's defaults on its smaller cards.
_SEEN_ENOUGH = 0.93  # Of the largest batch that a load will make.
_MOST_GROWTH = 4  # Of the load, from one probe to the next.
_SHORTEST_LIFE_S = 0.5  # A server that failed sooner than this after its start never got to serve.


class Explorer:
    """It may spend `spare_s`. `is_late` once a winner has been confirmed. `left_out` names knobs that found no time."""

    def __init__(self, standing: Standing, spare_s: float, *, is_late: bool = False) -> None:
        self._standing, self._search, self._plan = standing, standing.search, standing.plan
        leader, cap = standing.leader, self._search.live_limits.get("max_num_seqs", (0, math.inf))[1]
        evidence = Evidence(leader.most_telling_trial(), standing.in_force(leader.knobs))
        may_grow = any(each.name == "max_num_seqs" and each.highest > cap for each in self._plan.engine_space)
        self._is_cramped = may_grow and evidence.knobs["max_num_seqs"] == cap and evidence.batch_is_capped
        if self._is_cramped:  # A proof is worth little while a small batch holds everything back.
            spare_s = max(spare_s, self._search.left_s * 0.6)
        self._spare_s, self._is_late, self._timing = spare_s, is_late, Timing(standing, standing.pace(standing.leader))
        restarts = sum(trial.proposal.restart for trial in standing.trials)
        most = _RESTARTS_PER_15_MINUTES * max(1, self._plan.budget_s / 900)
        affords = spare_s > self._search.restart_s + 1.5 * self._timing.probe_cost_s
        self._may_restart = affords and restarts + 3 <= most
        self.left_out: list[str] = []

    def next_probe(self) -> Proposal | None:
        standing, has_time = self._standing, self._spare_s > self._timing.probe_cost_s
        if usable := self._usable_load():
            return usable
        more = self._more_of(standing.current) if has_time and not standing.trials[-1].failed else None
        if more and not (self._is_cramped or (standing.forecast and self._search.live_limits)):
            return more  # Leaving this setting would cost a restart, or what is known of it would not do.
        for move, setting in self._untried(has_time):
            restarts = self._search.needs_restart(setting.knobs)
            if more and (
                (restarts and move.priority < _SURE)
                or (move.priority < PROMISING and standing.current.knobs == standing.leader.knobs)
            ):
                break
            if has_time and (self._may_restart or not restarts):
                before, after = standing.in_force(standing.leader.knobs), standing.in_force(setting.knobs)
                changed = (name for name in after if after[name] != before.get(name))
                steps = ", ".join(
                    f"{name} {format_value(before.get(name))} → {format_value(after[name])}" for name in changed
                )
                return self._probe(setting, f"{steps}, because {move.reason}.", move)
            for name in move.changes if move.priority >= PROMISING else ():
                is_untried = len({each.knobs.get(name) for each in standing.settings}) == 1
                is_gain = move.priority >= 0.7 and setting.knobs.get(name) != standing.leader.knobs.get(name)
                self.left_out += [name] * (is_untried or is_gain)
        return more

    def _untried(self, has_time: bool) -> Iterator[tuple[Move, Setting]]:
        """The most promising first. A long shot is worth a restart only where restarts are what the budget is for."""
        standing, live = self._standing, self._search.live_limits
        found = moves(standing, may_restart=self._may_restart or self._is_late, asks_twin=has_time or self._is_late)
        for move in sorted(found, key=lambda move: -move.priority):
            knobs = standing.changed(standing.leader.knobs, move.changes)
            if knobs is not None and live and self._search.needs_restart(knobs):
                knobs = self._widened(knobs, move)
            if knobs is not None and all(each.knobs != knobs for each in standing.settings):
                is_dear = (live or self._plan.budget_is_free) if self._search.needs_restart(knobs) else self._is_late
                if move.priority >= PROMISING or not is_dear:
                    yield move, standing.setting(knobs)

    def _widened(self, knobs: Knobs, move: Move) -> Knobs | None:
        """Live knobs only go down, so one that is too low gets a start with room to spare. Any other restart waits
        until the live knobs are settled, so that it need not be followed by one back."""
        standing, live = self._standing, self._search.live_limits
        too_low = [
            name for name, value in standing.in_force(knobs).items() if name in live and float(value) > live[name][1]
        ]
        if not (too_low and move.priority >= _SURE):
            return knobs if self._is_late or not self._search.is_serving else None
        roomy = {
            each.name: each.at_most(_ROOMY.get(each.name, 0)) for each in self._plan.engine_space if each.name in live
        }
        wider = {
            name: max(value, live[name][1], float(standing.in_force(knobs)[name])) for name, value in roomy.items()
        }
        widened = standing.changed(knobs, {name: round(value) for name, value in wider.items()})
        return knobs if widened is None or any(each.failed for each in standing.settings) else widened

    def _usable_load(self) -> Proposal | None:
        """Where the baseline's load taught nothing, another load or more time has to."""
        last, own, loads = self._standing.trials[-1], self._standing.own, self._plan.load_dimension
        if last.number > 3 or last.setting != own.knobs or self._plan.replays_trace or last.outcome.ruled_out:
            return None
        if last.failed and loads and last.number == 1 and last.outcome.measuring_s > _SHORTEST_LIFE_S:
            why = "The server died under the baseline's load, so this tries half of that load."
            return self._timing.proposal(own.at(last.load / 2), why, "probe", self._timing.probe_s)
        is_plain = last.count >= _FEWEST_REQUESTS or (last.count >= 3 and last.slo_ratio > 2)
        window_s = min(3 * (last.proposal.load.duration_s or 0), self._plan.budget_s / 10)
        is_too_long = self._timing.cost_s(window_s) > self._search.left_s / 2
        if last.failed or is_plain or self._standing.forecast or is_too_long:
            return None
        factor = 1 if not loads else 4 if loads.name == "rate" else 2 if last.count else 1 / 4
        why = f"Trial {last.number} had too few requests to learn from, so this one gathers more."
        return self._timing.proposal(own.at(last.load * factor), why, "probe", window_s)

    def _more_of(self, setting: Setting) -> Proposal | None:
        """Until its knee is known, or it has plainly lost."""
        standing, loads, probes = self._standing, self._plan.load_dimension, len(setting.in_role("probe"))
        if not loads or setting.failed or setting.in_role("confirmation", "proof") or probes >= _MOST_PROBES:
            return None
        if standing.forecast_of(setting.knobs) and standing.forecast_of(standing.leader.knobs):
            knee = standing.knee(setting.knobs)
            is_highest = setting.trials[-1].load >= min(loads.highest, setting.ceiling)
            has_seen_it = self._seen_batch(setting) > _SEEN_ENOUGH * knee.peak_batch - 1
            is_done = is_highest or has_seen_it or probes >= _MOST_FOR_A_TWIN
            # More GPUs pay only with a larger batch, which a twin must see before it can rule them out.
            has_lost = knee.rate_rps < 0.93 * standing.knee(standing.leader.knobs).rate_rps
            if is_done or (has_lost and not prices_settings(self._plan)):
                return None
            return self._probe(
                setting, "Shows how fast these settings are with a batch as large as a burst would make."
            )
        if not setting.judged:
            why = "The search's model does not match these settings, so this trial measures whole replies."
            return self._probe(setting, why, waits=True)
        if not (load := setting.next_load()):
            return None
        distance = math.log(load / setting.trials[-1].load)
        if distance < 0 and setting.score() * (1.02 - 0.35 * distance) < standing.leader.score():
            return None  # Even a lucky knee would lose.
        why = f"Tries {'more' if distance > 0 else 'less'} load, to find the most that these settings can take."
        return self._timing.proposal(setting.at(load), why, "probe", self._timing.probe_s)

    def _probe(self, setting: Setting, why: str, move: Move | None = None, *, waits: bool = False) -> Proposal:
        """Near its knee. A glimpse of open arrivals sends more, to fill the batch within its few seconds."""
        standing, timing, leader, loads = self._standing, self._timing, self._standing.leader, self._plan.load_dimension
        undrafted = standing.setting(setting.knobs | {"spec_width": 0})
        is_long_shot = move and move.priority < PROMISING and timing.glimpses
        nearest = (leader,) if is_long_shot else (setting, undrafted, leader)  # A long shot keeps the traffic as it is.
        known = next((each for each in nearest if standing.forecast_of(each.knobs)), None)
        if not loads or not leader.served or leader.failed:
            load = standing.trials[0].load / 2
        elif move and move.load:
            load = move.load
        elif known:
            knee, timing = standing.knee(known.knobs), Timing(standing, standing.pace(known), waits=waits)
            most = _MOST_GROWTH * max(each.load for each in standing.trials)
            load, turns = min(knee.load * (1.02 if loads.name == "rate" else 1.1), most), self._plan.sessions.turns
            if timing.glimpses and loads.name == "rate":
                batch = min(1.03 * knee.peak_batch, _MOST_GROWTH * self._seen_batch(leader) + 8)
                in_flight = 0 if self._search.needs_restart(setting.knobs) else standing.carried.in_flight
                filling = ((batch - in_flight) / timing.probe_s + 0.4 * (batch + in_flight) / knee.reply_s) / turns
                wanted = filling if self._seen_batch(known) < _SEEN_ENOUGH * batch else 0.9 * load
                load = min(max(wanted, 0.7 * load), (1.7 if turns == 1 else 1.4) * load)
        else:
            sizes = [float(standing.in_force(each.knobs).get("max_num_seqs", 0)) for each in (leader, setting)]
            load = leader.knee() * (1.7 if 0 < sizes[0] < sizes[1] else 1.04)
        return timing.proposal(setting.at(load), why, "probe", timing.probe_s * (0.6 if is_long_shot else 1))

    def _seen_batch(self, setting: Setting) -> float:
        forecast, width = self._standing.forecast, int(self._standing.in_force(setting.knobs).get("spec_width", 0))
        alike = forecast.twin.alike(setting.knobs) if forecast else []
        return max((each.peak[0] for each in alike if each.width >= width), default=0.0)
