"""Chooses the next probe: another load for the setting in hand, or another setting."""

import math
from collections.abc import Iterator

from benchmarks.engines.knobs import engine_part, format_value
from tuner.searches.auto.moves import SAFE_TOGETHER, Move, hinted_moves
from tuner.searches.auto.probes import Timing
from tuner.searches.auto.setting import Setting
from tuner.searches.auto.standing import WORTH_A_CHANGE, Standing
from tuner.steps.twin import MODELLED
from tuner.trials import Proposal

_RESTARTS_PER_15_MINUTES = 12
_MOST_PROBES, _MOST_FOR_A_TWIN = 7, 4  # Of one setting.
_FEWEST_REQUESTS = 12
_WORTH_STARTING_OVER = 1.03
_SEEN_ENOUGH = 0.93  # Of the largest batch that a load will make.
_MOST_GROWTH = 4  # Of the load, from one probe to the next.
_LEAST_PRIORITY, _PROMISING = 0.05, 0.4
_OVERRULED = 0.2  # What is left of a hint's priority once a twin has looked along its knob.
_NEIGHBOURS = (1.25, 0.75, 1.5, 0.5, 2, 0.25, 0.125, 0.0625)
_LIVE_SETTINGS = 6  # With time to spare, so many are tried, since a twin may be wrong.
_SHORTEST_LIFE_S = 0.5  # A server that failed sooner than this after its start never got to serve.


class Explorer:
    """`spare_s` may go to probes that matter, and `idle_s` to those that might. `left_out` names what found no time."""

    def __init__(self, standing: Standing, *, spare_s: float, idle_s: float, may_restart: bool) -> None:
        self._standing, self._search, self._plan = standing, standing.search, standing.plan
        self._spare_s, self._idle_s, self._may_restart = spare_s, idle_s, may_restart
        self._timing = Timing(standing, standing.pace(standing.leader))
        self.left_out: list[str] = []

    def next_probe(self) -> Proposal | None:
        standing, cost_s = self._standing, self._timing.probe_cost_s
        if usable := self._usable_load():
            return usable
        more = self._more_of(standing.current) if self._search.is_serving and self._spare_s > cost_s else None
        if more and not (self._timing.glimpses and self._search.live_limits):
            return more
        restarts = sum(trial.proposal.restart for trial in standing.trials)
        has_restarts = self._may_restart and restarts + 3 <= _RESTARTS_PER_15_MINUTES * max(
            1, self._plan.budget_s / 900
        )
        for move in sorted(self._moves(), key=lambda move: -move.priority):
            knobs = standing.changed(standing.leader.knobs, move.changes)
            if knobs is None or any(each.knobs == knobs for each in standing.settings):
                continue
            restart = self._search.needs_restart(knobs)
            if more and (restart or (move.priority < _PROMISING and standing.current.knobs == standing.leader.knobs)):
                break
            room_s = (
                self._spare_s
                if move.priority >= _PROMISING or (restart and not self._plan.budget_is_free)
                else self._idle_s
            )
            is_worth_it = move.priority >= _PROMISING or not (
                restart and (self._plan.budget_is_free or self._search.live_limits)
            )
            if (
                is_worth_it
                and room_s > cost_s + restart * (self._search.restart_s + cost_s)
                and (has_restarts or not restart)
            ):
                before = standing.in_force(standing.leader.knobs)
                steps = (
                    f"{name} {format_value(before.get(name))} → {format_value(to)}"
                    for name, to in standing.in_force(knobs).items()
                    if to != before.get(name)
                )
                return self._probe(standing.setting(knobs), f"{', '.join(steps)}, because {move.reason}.", move)
            if move.priority >= _PROMISING:
                self.left_out += (
                    name for name in move.changes if len({each.knobs.get(name) for each in standing.settings}) == 1
                )
        return more

    def _usable_load(self) -> Proposal | None:
        """Where the baseline's load taught nothing, another load or more time has to."""
        last, own, loads = self._standing.trials[-1], self._standing.own, self._plan.load_dimension
        if last.number > 3 or last.setting != own.knobs or self._plan.replays_trace:
            return None
        window_s = min(3 * (last.proposal.load.duration_s or 0), self._plan.budget_s / 10)
        if last.failed:
            if not (loads and last.number == 1 and last.outcome.measuring_s > _SHORTEST_LIFE_S):
                return None
            why = "The server died under the baseline's load, so half of that."
            return self._timing.proposal(own.at(last.load / 2), why, "probe", self._timing.probe_s)
        if last.count >= _FEWEST_REQUESTS or self._standing.forecast or (last.count >= 3 and last.slo_ratio > 2):
            return None
        factor = 1 if not loads else 4 if loads.name == "rate" else 1 / 4 if not last.count else 2
        why = f"Trial {last.number} held too few requests to learn from."
        return self._timing.proposal(own.at(last.load * factor), why, "probe", window_s)

    def _more_of(self, setting: Setting) -> Proposal | None:
        """Until its knee is known, or it has plainly lost."""
        standing, loads, probes = self._standing, self._plan.load_dimension, len(setting.in_role("probe"))
        if not loads or setting.failed or setting.in_role("confirmation", "proof"):
            return None
        if standing.forecast and standing.forecast_of(setting.knobs):
            is_near = standing.knee(setting.knobs).rate_rps > 0.93 * standing.knee(standing.leader.knobs).rate_rps
            knee, why = standing.knee(setting.knobs), "To see the steps of a batch as large as its bursts will make."
            is_seen = self._seen_batch(setting) > _SEEN_ENOUGH * knee.peak_batch - 1 or setting.trials[-1].load >= min(
                loads.highest, setting.ceiling
            )
            return self._probe(setting, why) if is_near and not is_seen and probes < _MOST_FOR_A_TWIN else None
        if not setting.judged and probes < _MOST_PROBES:
            return self._probe(setting, "No twin reproduces the trials, so this one waits for its replies.")
        if probes >= _MOST_PROBES or not (load := setting.next_load()):
            return None
        distance = math.log(load / setting.trials[-1].load)
        if distance < 0 and setting.score() * (1.02 - 0.35 * distance) < standing.leader.score():
            return None  # Even a lucky knee would lose.
        why = f"{'More' if distance > 0 else 'Less'} load, to find this setting's knee."
        return self._timing.proposal(setting.at(load), why, "probe", self._timing.probe_s)

    def _moves(self) -> Iterator[Move]:
        standing, leader = self._standing, self._standing.leader
        if len(standing.settings) == 1:
            for winner in self._plan.lessons.winners[:1]:
                allowed = {
                    each.name: winner[each.name]
                    for each in self._plan.engine_space
                    if winner.get(each.name, "") in each
                }
                yield Move(math.inf, allowed, "an earlier study found it best")
        moves = [move for move in hinted_moves(standing) if move.priority >= _LEAST_PRIORITY]
        unforeseen = [
            move
            for move in moves
            if not (move.changes.keys() <= set(MODELLED) and standing.forecast_of(leader.knobs | move.changes))
        ]
        if not any(each.failed for each in standing.settings):  # Sure things share a restart.
            sure = [move for move in unforeseen if move.priority >= 0.7 and move.changes.keys() <= set(SAFE_TOGETHER)]
            if len(sure) > 1:
                yield Move(
                    1.05,
                    {k: v for move in sure for k, v in move.changes.items()},
                    ", and ".join(move.reason for move in sure),
                )
        yield from unforeseen
        if not standing.forecast_of(leader.knobs):
            return
        if not self._search.live_limits:
            overruled = (move for move in moves if move not in unforeseen and move.priority >= _PROMISING)
            yield from (move._replace(priority=_OVERRULED * move.priority) for move in overruled)
        may_restart = self._may_restart and self._spare_s > self._search.restart_s
        knobs, lead = standing.advice(may_restart=may_restart, may_extrapolate=True)
        changes, reason = (
            standing.in_force(knobs)
            if lead > (_WORTH_STARTING_OVER if leader.in_role("confirmation") else WORTH_A_CHANGE)
            else {},
            f"a twin that reproduces the trials gains {lead - 1:.0%} that way",
        )
        changes = {each.name: changes[each.name] for each in self._plan.engine_space if each.name in changes}
        # A twin tells the knobs' effects apart, so a first look at another width can share the trial.
        widths, width = (
            {standing.in_force(each.knobs).get("spec_width", 0) for each in standing.settings},
            standing.in_force(knobs).get("spec_width", 0),
        )
        dimension = next((each for each in self._plan.engine_space if each.name == "spec_width"), None)
        is_free = (
            "spec_width" in self._search.live_limits if width else bool(changes) and self._search.needs_restart(knobs)
        )
        if (
            dimension
            and widths == {width}
            and is_free
            and (other := dimension.nearest(int(width) // 2 if width else 2)) != width
        ):
            yield Move(
                0.995,
                changes | {"spec_width": other},
                f"{reason}, and another width is untried" if changes else "another width is untried",
            )
        if changes:
            yield Move(min(0.5 + 2 * (lead - 1), 0.99), changes, reason)
        if self._search.live_limits and len(standing.settings) < _LIVE_SETTINGS:
            around = standing.in_force(leader.knobs)
            for rank, factor in enumerate(_NEIGHBOURS):
                for each in self._plan.engine_space:
                    if (
                        around.get(each.name)
                        and each.name in self._search.live_limits
                        and (each.name != "max_num_seqs" or len(self._plan.engine_space) == 1)
                    ):
                        changes = {each.name: each.nearest(factor * float(around[each.name]))}
                        yield Move(_LEAST_PRIORITY / (1 + rank), changes, "a twin may be wrong about its neighbours")

    def _probe(self, setting: Setting, why: str, move: Move | None = None) -> Proposal:
        """Near its knee. A glimpse of open arrivals sends more, to fill the batch within its few seconds."""
        standing, timing, leader = self._standing, self._timing, self._standing.leader
        if not (loads := self._plan.load_dimension):
            load = 0.0
        elif not leader.served or leader.failed:
            load = float(self._plan.start[loads.name]) / 2
        elif move and move.priority == math.inf and (load := float(self._plan.lessons.winners[0].get(loads.name, 0))):
            pass
        elif (
            standing.forecast_of(known := setting.knobs)
            or standing.forecast_of(known := leader.knobs)
            or standing.forecast_of(known := engine_part(setting.knobs | {"spec_width": 0}))
        ):
            knee, most = standing.knee(known), _MOST_GROWTH * max(each.load for each in standing.trials)
            load = min(knee.load * (1.1 if loads.name == "concurrency" else 1.02), most)
            timing = Timing(standing, standing.pace(standing.setting(known)))
            if timing.glimpses and loads.name == "rate":
                batch = min(1.03 * knee.peak_batch, _MOST_GROWTH * self._seen_batch(leader) + 8)
                in_flight = 0 if self._search.needs_restart(setting.knobs) else standing.in_flight
                filling_rps = (batch - in_flight) / timing.probe_s + 0.4 * (batch + in_flight) / knee.reply_s
                is_needed = self._seen_batch(standing.setting(known)) < _SEEN_ENOUGH * batch
                wanted = filling_rps / self._plan.sessions.turns if is_needed else 0.9 * load
                load = min(max(wanted, 0.7 * load), (1.7 if self._plan.sessions.turns == 1 else 1.4) * load)
        else:
            is_larger = float(setting.knobs.get("max_num_seqs", 0)) > float(
                standing.in_force(leader.knobs).get("max_num_seqs", math.inf)
            )
            load = leader.knee() * (1.7 if is_larger else 1.04)
        return timing.proposal(setting.at(load), why, "probe", timing.probe_s)

    def _seen_batch(self, setting: Setting) -> float:
        assert self._standing.forecast
        width = self._standing.in_force(setting.knobs).get("spec_width", 0)
        alike = [each for each in self._standing.forecast.twin.alike(setting.knobs) if each.width >= int(width)]
        return max((each.peak()[0] for each in alike), default=0.0)
