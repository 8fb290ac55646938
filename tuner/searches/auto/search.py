"""The course of an `auto` study: baseline, exploration, confirmation, and the baseline again."""

import math
from collections.abc import Generator

import msgspec

from benchmarks.engines.knobs import Knobs, engine_part, format_value
from tuner.early_stop import LossRule
from tuner.searches.auto.acceptance import beats, is_sustained, lead_needed, passes
from tuner.searches.auto.adviser import ADVISED_KNOBS, Advice, Adviser, adviser_for
from tuner.searches.auto.hints import Evidence
from tuner.searches.auto.moves import Move, Mover, Tried
from tuner.searches.auto.pacing import Pacing
from tuner.searches.auto.reach import values_in_reach
from tuner.searches.auto.setting import SEARCH_STRAIN, Setting
from tuner.searches.base import Proposals, Search
from tuner.trials import Proposal, Role, Trial, longest_of_each

_RESTARTS_PER_15_MINUTES = 12
_MOST_PROBES = 7
_MOST_CONFIRMATIONS = 4
_MOST_REPEATS = 2
_FEWEST_REQUESTS = 12
_SHORTEST_LIFE_S = 0.5  # A server that failed sooner than this after its start never got to serve.
_ENOUGH_TO_BEAR_OUT_A_TWIN = 300  # Requests.
_GUIDED_BUDGET_S = 240.0  # Of less, a twin would take too large a share for its own thinking.
_PROBE_RULE = LossRule(misses=15, share=0.4)


class Auto(Search):
    def propose(self) -> Proposals:
        self._own = self._leader = Setting(self.plan, engine_part(self.plan.start))
        self._settings = [self._own]
        self._confirmed: Trial | None = None
        self._settled = 1 + _MOST_REPEATS
        self._rejected: list[Trial] = []
        self._fitted: tuple[int, Setting, Adviser | None] = 0, self._own, None
        yield from self._measure(self._own, self.plan.start, "The baseline.", "baseline", self._pacing.probe_s)
        self._settled = len(self.trials)  # Trials up to here are the first measurement of the baseline.
        yield from self._find_footing()
        yield from self._find_knee(self._own, rival=None)
        yield from self._explore()
        finalist = self._right_sized(self._leader) if self._leader.served and not self._leader.failed else None
        if finalist:
            yield from self._confirm(finalist)
        if not self._confirmed and (runner_up := self._runner_up(finalist)):
            yield from self._confirm(runner_up)
        if self._own.served and not self._own.failed and not self.trials[self._settled - 1].failed:
            yield from self._measure_baseline_again()
        tried = {
            name for each in self._settings for name, value in each.knobs.items() if value != self._own.knobs.get(name)
        }
        untried = [each.name for each in self.plan.engine_space if each.name not in tried]
        self.ending = "The search is complete." + (
            f" It left {', '.join(untried)} untried, for lack of time or promise." if untried else ""
        )

    @property
    def reads_records(self) -> bool:
        return self._is_guided or self._places_on_a_twin

    def baseline(self) -> Trial | None:
        """Its longest measurement, which is the one made in the same way as the winner's."""
        measured = [trial for trial in self._own.served if self._is_baseline(trial)]
        return max(measured, key=lambda trial: trial.proposal.load.duration_s or 0, default=super().baseline())

    def best(self) -> Trial | None:
        baseline = self.baseline()
        if self._confirmed:
            stands = baseline and passes(self.plan, baseline) and not beats(self.plan, self._confirmed, baseline)
            return baseline if stands else self._confirmed
        candidates = [
            trial
            for trial in longest_of_each(self.trials)
            if is_sustained(self.plan, trial) and not self._is_refuted(trial)
        ]
        return max(
            [trial for trial in candidates if passes(self.plan, trial)] or candidates, key=self.merit, default=None
        )

    def baseline_at_best_load(self) -> Trial | None:
        if self._confirmed and self._confirmed.setting == self._own.knobs:
            return self.best()
        measured = longest_of_each(self._own.served) if self._own.curve else []
        passing = [
            trial for trial in measured if is_sustained(self.plan, trial) and trial.count >= 2 * _FEWEST_REQUESTS
        ]
        if self.plan.has_random_arrivals and not any(trial.proposal.role == "trial" for trial in passing):
            return None  # Only the given rate was tried under the arrivals that count.
        return max(passing, key=self.merit, default=None)

    def is_confirmed(self, trial: Trial) -> bool:
        return trial is self._confirmed or (trial is self.baseline() and trial.number > self._settled)

    def _find_footing(self) -> Proposals:
        """Where the baseline's load taught nothing, another load has to."""
        loads, first = self.plan.load_dimension, self.trials[-1]
        if loads and not first.failed and not first.count:
            load = loads.at_most(self._own.load_of(first) * (8 if loads.name == "rate" else 1 / 8))
            why = "No request was due under the baseline's load, so one at which some will be."
            yield from self._measure(self._own, self._own.at(load), why, "probe", self._pacing.probe_s)
        elif loads and first.failed and first.outcome.took_s > first.outcome.start_s + _SHORTEST_LIFE_S:
            self._own.failed, load = False, loads.at_most(self._own.load_of(first) / 2)
            why = "The server died under the baseline's load, so half of that."
            yield from self._measure(self._own, self._own.at(load), why, "probe", self._pacing.probe_s)

    def _explore(self) -> Proposals:
        mover, most_restarts = Mover(self.plan), _RESTARTS_PER_15_MINUTES * max(1, self.plan.budget_s / 900)
        is_last = False
        while self.plan.engine_space and not is_last:
            leader, pacing = self._leader, self._pacing
            spare_s = self.left_s - (pacing.closing_s if mover.history else pacing.cost_s(pacing.confirmation_s))
            # The restart that is kept for the winner may go to a twin's choice among values that have all served.
            is_last = spare_s < self.restart_s + 0.75 * pacing.setting_s
            restarts = sum(trial.proposal.restart for trial in self.trials)
            if restarts + 3 > most_restarts or spare_s < 0 or (is_last and not mover.history):
                return
            evidence = Evidence(leader.witness() or self.trials[0], self.plan.own_knobs)
            advice, seen = self._advice(evidence, may_leap=not is_last), [each.knobs for each in self._settings]
            if not (move := mover.next_move(leader.knobs, evidence, seen, advice, only_advised=is_last)):
                return
            if not (move.changes.keys() <= set(ADVISED_KNOBS) or self.needs_restart(leader.knobs)):
                yield from self._find_even_knee(leader)  # No twin can compare these two.
            mover.history.append((yield from self._try(move, evidence)))

    def _try(self, move: Move, evidence: Evidence) -> Generator[Proposal, Trial, Tried]:
        """A twin allows for the luck of random arrivals and learns more from them, so one such probe may do."""
        leader, load = self._leader, self._first_load(move, evidence)
        self._settings.append(setting := Setting(self.plan, leader.knobs | move.changes))
        at_random = bool(move.load) and self.plan.has_random_arrivals
        duration_s = self._pacing.probe_s * (1.5 if at_random else 1)
        trial = yield from self._measure(setting, setting.at(load), move.why, "probe", duration_s, evenly=not at_random)
        if not (at_random and trial.strain < 1.2 and self._guide(setting, leader)):
            yield from self._find_knee(setting, rival=leader)
        if setting.failed or not setting.served:
            return Tried(move=move, gain=None, won=False)
        if (guide := self._guide(setting, leader)) and guide.knows(leader):
            lead, needed = guide.score(setting) / guide.score(leader), 1.0
        else:
            lead = self._lead(setting, leader)
            needed = lead_needed(rival_lacks_knee=leader.lacks_even_knee, tames_bursts=move.tames_bursts)
        self._leader = setting if leader.failed or lead > needed else leader
        return Tried(move=move, gain=lead - 1, won=self._leader is setting)

    def _advice(self, evidence: Evidence, *, may_leap: bool) -> Advice | None:
        if self._leader.failed or not (guide := self._guide(self._leader)):
            return None
        values = values_in_reach(self.plan.engine_space, evidence.knobs, self._settings, may_leap=may_leap)
        return guide.advice(self._leader, values)

    def _find_even_knee(self, setting: Setting) -> Proposals:
        if setting.lacks_even_knee and not setting.failed and not self.needs_restart(setting.knobs):
            yield from self._find_knee(setting, rival=None)

    def _find_knee(self, setting: Setting, rival: Setting | None) -> Proposals:
        loads = self.plan.load_dimension
        while loads and setting.curve and setting.trials[-1].count and len(setting.trials) < _MOST_PROBES:
            load = setting.curve.next_load(SEARCH_STRAIN, mean_output_tokens=self._reply_tokens)
            pacing, last = self._pacing, setting.trials[-1]
            if (
                load is None
                or load > setting.ceiling
                or self.left_s < pacing.cost_s(pacing.probe_s) + 1.5 * pacing.cost_s(pacing.confirmation_s)
            ):
                return
            distance = math.log(load / setting.load_of(last))
            if rival and distance < 0 and self._lead(setting, rival) * (1.02 - 0.35 * distance) < 1:
                return  # Even a lucky knee would lose.
            spent_s = sum(trial.outcome.took_s - trial.outcome.start_s for trial in setting.trials)
            is_far_below = distance > 0.5  # A score from here would say how far we probed, not what it can do.
            if spent_s > pacing.setting_s * (3 if is_far_below else 1.4 if abs(distance) > 0.3 else 0.8):
                return
            side = "had room to spare" if distance > 0 else "was too much"
            why = f"Looking for the knee: {loads.name} {format_value(last.knobs[loads.name])} {side}."
            yield from self._measure(setting, setting.at(load), why, "probe", pacing.probe_s)

    def _confirm(self, setting: Setting) -> Proposals:
        """Each attempt has its load fixed beforehand and requests of its own, so no probe's luck carries over."""
        if setting.lacks_even_knee and not self._placer(setting):
            yield from self._find_even_knee(setting)
        kept_s = self.restart_s * (setting is not self._own) + self._pacing.baseline_again_s
        longest_s = self._pacing.long_trial_s(self._spare_s(setting) - kept_s)
        shares = (0.4, 0.3) if self.plan.has_random_arrivals else (0.22, 0.3)
        for share in shares if setting.curve else ():
            duration_s = min(share * (self._spare_s(setting) - kept_s) - self._pacing.cost_s(0), longest_s)
            if not setting.failed and duration_s >= self._pacing.probe_s:
                why = "A closer look at the best setting's knee, on fresh requests."
                knobs = self._placed(setting, to_learn=True)[0]
                yield from self._measure(setting, knobs, why, "trial", duration_s)
        why = "Confirming the best setting, with headroom, on fresh requests."
        for attempt in range(_MOST_CONFIRMATIONS):
            spare_s = self._spare_s(setting) - 1.5 * self._pacing.cost_s(0)
            duration_s = min(longest_s, max(spare_s - kept_s, spare_s / 2))
            if setting.failed or duration_s < self._pacing.shortest_probe_s:
                return
            knobs, was_rehearsed = self._placed(setting)
            if any(each.knobs == knobs for each in self._rejected):
                return
            why += " Its rate was found on a twin that reproduces its trials." * was_rehearsed
            trial = yield from self._measure(setting, knobs, why, "confirmation", duration_s)
            loads = self.plan.load_dimension
            cannot_back_off = not loads or setting.load_of(trial) <= loads.lowest
            # A twin has shown the headroom that one trial cannot.
            needs_no_more = cannot_back_off or (was_rehearsed and trial.count >= _ENOUGH_TO_BEAR_OUT_A_TWIN)
            if passes(self.plan, trial) or (needs_no_more and is_sustained(self.plan, trial)):
                self._confirmed = trial
                return
            self._rejected.append(trial)
            setting.ceiling = min(setting.ceiling, setting.load_of(trial) * (0.96 - 0.04 * attempt))
            why = f"Trial {trial.number} did not hold with headroom, so confirming at a lower load."

    def _measure_baseline_again(self) -> Proposals:
        own, winner, first = self._own, self._confirmed, self.trials[self._settled - 1]
        like_winner_s = (winner and winner.proposal.load.duration_s) or self._pacing.confirmation_s
        # An overloaded baseline takes long to drain, and the longer the more it was given.
        overrun = max(
            (first.outcome.took_s - first.outcome.start_s) / self._pacing.cost_s(first.proposal.load.duration_s or 0), 1
        )
        if not (winner and winner.knobs == self.plan.start):
            duration_s = min(like_winner_s, self._room_s(own) / overrun)
            if duration_s >= self._pacing.shortest_probe_s:
                why = "The baseline again, measured like the winner, which also shows any drift."
                yield from self._measure(own, self.plan.start, why, "baseline", duration_s)
        if winner and winner.setting != own.knobs and not own.failed and not self.needs_restart(own.knobs):
            duration_s = min(like_winner_s, self._room_s(own))
            if own.curve and duration_s >= self._pacing.probe_s:
                why = "The baseline's settings at their own best load, to tell the engine's gain from the load's."
                yield from self._measure(own, self._placed(own)[0], why, "trial", duration_s)

    def _measure(
        self, setting: Setting, knobs: Knobs, why: str, role: Role, duration_s: float, *, evenly: bool = True
    ) -> Generator[Proposal, Trial, Trial]:
        restart, load = self.needs_restart(knobs), self.load_for(knobs)
        is_short = role == "probe" or not self.trials
        if not load.replays_trace:
            duration_s = max(duration_s, self._pacing.enough_s(load)) if is_short else duration_s
            changes = {"duration_s": round(duration_s, 2), "requests": None}
            warmup_s = self._pacing.warmup_s(restarted=restart)
            if is_short:
                # Probes share their random numbers, so that they differ by their knobs and not by luck.
                changes |= {"warmup_s": warmup_s, "seed": self.plan.load.seed}
            else:
                changes |= {"warmup_s": max(warmup_s, min(load.warmup_s, duration_s))}
            load = msgspec.structs.replace(load, **changes)
            if role == "probe" and evenly and setting.curve and self.plan.has_random_arrivals:
                load = msgspec.structs.replace(load, arrivals="constant")  # Seconds of random ones would measure luck.
        rule = None if role == "baseline" else _PROBE_RULE if role == "probe" else self._long_rule(duration_s)
        trial = yield Proposal(knobs=knobs, load=load, why=why, restart=restart, role=role, loss_rule=rule)
        for _ in range(_MOST_REPEATS if is_short else 0):
            longer_s = self._longer_s(trial)
            if not longer_s:
                break
            warmup_s, seed = self._pacing.warmup_s(restarted=False), load.seed + (not trial.count) * 10**6
            load = msgspec.structs.replace(load, duration_s=longer_s, warmup_s=warmup_s, seed=seed)
            why = f"Trial {trial.number} held too few requests to learn from, so the same again for longer."
            trial = yield Proposal(knobs=knobs, load=load, why=why, restart=False, role=role, loss_rule=rule)
        setting.add(trial)
        return trial

    def _longer_s(self, trial: Trial) -> float | None:
        """How long to repeat a probe for, if it was too short for the server that it met."""
        duration_s = trial.proposal.load.duration_s
        if not duration_s or trial.failed or trial.count >= _FEWEST_REQUESTS or trial.warns("stopped_early"):
            return None
        if trial.count >= 3 and trial.strain > 2:  # Plainly too much already.
            return None
        longer_s = min(
            max(3 * duration_s, trial.outcome.took_s - trial.outcome.start_s), self.plan.budget_s / 10, self.left_s / 4
        )
        return round(longer_s, 2) if longer_s > 1.5 * duration_s else None

    def _long_rule(self, duration_s: float) -> LossRule:
        allowed = max(each.allowed_share for each in self.plan.slo)
        return LossRule(misses=math.ceil(2 * allowed * self._pacing.rate_rps * duration_s) + 10, share=5 * allowed)

    def _first_load(self, move: Move, evidence: Evidence) -> float:
        if not (loads := self.plan.load_dimension):
            return 0.0
        if not self._leader.served:
            return loads.at_most(float(self.plan.start[loads.name]) / 2)
        if remembered := move.lesson.get(loads.name):
            return loads.at_most(float(remembered))
        if move.load:
            return loads.at_most(move.load)
        more_places = float(move.changes.get("max_num_seqs", 0)) > float(move.origin.get("max_num_seqs", 0))
        leap = 1.04 if not (more_places and evidence.batch_is_capped) else 2 if loads.name == "concurrency" else 1.6
        return loads.at_most(leap * self._leader.knee(self._reply_tokens))

    def _right_sized(self, setting: Setting) -> Setting:
        """Exploring opens the batch wide. If a restart is due anyway, it is cut back to what the load can fill."""
        places = next((each for each in self.plan.engine_space if each.name == "max_num_seqs"), None)
        opened = setting.knobs.get("max_num_seqs")
        if not (places and opened and setting.curve and setting.curve.is_closed and self.needs_restart(setting.knobs)):
            return setting
        enough = places.beside(1.3 * setting.safe_load(self._reply_tokens), 1)
        smaller = setting.variant({"max_num_seqs": enough})
        is_known = any(each.knobs == smaller.knobs for each in self._settings)
        if is_known or opened == self._own.knobs.get("max_num_seqs") or 1.3 * float(enough) > float(opened):
            return setting
        self._settings.append(smaller)
        return smaller

    def _runner_up(self, finalist: Setting | None) -> Setting | None:
        alive = [each for each in self._settings if each.served and not each.failed and each is not finalist]
        return max(alive, key=lambda each: each.score(self._reply_tokens), default=None)

    def _is_baseline(self, trial: Trial) -> bool:
        return trial.knobs == self.plan.start and trial.proposal.load.arrivals == self.plan.load.arrivals

    def _is_refuted(self, trial: Trial) -> bool:
        """Its setting later crashed, or missed the SLO under no more load."""
        setting = next(each for each in self._settings if each.knobs == trial.setting)
        missed = (each for each in self._rejected if each.setting == trial.setting and not each.within_slo)
        crashed = setting.failed and setting is not self._own
        return crashed or any(setting.load_of(each) <= setting.load_of(trial) for each in missed)

    def _lead(self, setting: Setting, rival: Setting) -> float:
        return setting.score(self._reply_tokens) / max(rival.score(self._reply_tokens), 1e-12)

    def _placed(self, setting: Setting, *, to_learn: bool = False) -> tuple[Knobs, bool]:
        """Its knobs at a load with headroom, and whether a twin found that load."""
        if not (self.plan.load_dimension and (placer := self._placer(setting))):
            return setting.at(setting.safe_load(self._reply_tokens)), False
        rate_rps = min(placer.safe_rate_rps(setting, to_learn=to_learn), setting.highest_rate_rps())
        return setting.at(self.plan.load_dimension.at_most(rate_rps)), True

    def _guide(self, *chief: Setting) -> Adviser | None:
        return self._adviser(list(chief)) if self._is_guided else None

    def _placer(self, setting: Setting) -> Adviser | None:
        return self._adviser([setting]) if self._places_on_a_twin else None

    def _adviser(self, chief: list[Setting]) -> Adviser | None:
        """A fit takes time from the budget, so the last one is used for as long as it is up to date."""
        trials, first, adviser = self._fitted
        if trials != len(self.trials) or not (first is chief[0] or (adviser and adviser.knows(chief[0]))):
            adviser = adviser_for(self.plan, chief, [each for each in self._settings[::-1] if each not in chief])
            self._fitted = len(self.trials), chief[0], adviser
        return adviser

    @property
    def _is_guided(self) -> bool:
        is_modelled = any(each.name in ADVISED_KNOBS for each in self.plan.engine_space)
        is_for_goodput = self.plan.goal in ("goodput", "cost")
        return self._suits_a_twin and is_modelled and is_for_goodput and self.plan.budget_s >= _GUIDED_BUDGET_S

    @property
    def _places_on_a_twin(self) -> bool:
        return self._suits_a_twin and self.plan.has_random_arrivals

    @property
    def _suits_a_twin(self) -> bool:
        """It has no queue in the client, which a limit on requests in flight would make."""
        return bool(self.plan.load_dimension) and not self.plan.load.max_in_flight

    def _spare_s(self, setting: Setting) -> float:
        return self.left_s - self.restart_s * self.needs_restart(setting.knobs)

    def _room_s(self, setting: Setting) -> float:
        """The longest window that still ends safely inside the budget."""
        return (
            self._spare_s(setting) - 1.3 * self._pacing.cost_s(0) - self.plan.load.warmup_s - 0.01 * self.plan.budget_s
        )

    @property
    def _pacing(self) -> Pacing:
        return Pacing(self.plan, self.restart_s, [trial for trial in self.trials if trial.report.get("e2e_ms")])

    @property
    def _reply_tokens(self) -> float:
        reports = [trial.report for trial in self.trials if not trial.failed]
        replies = sum(report["requests"]["ok"] for report in reports)
        return sum(report["output_tokens"] for report in reports) / replies if replies else 1.0
