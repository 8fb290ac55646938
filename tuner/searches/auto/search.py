"""The course of an `auto` study: baseline, exploration, confirmation, and the baseline again."""

import copy
import math
from collections.abc import Generator
from dataclasses import dataclass, field

import msgspec

from benchmarks.engines.knobs import Knobs, engine_part, format_value
from benchmarks.stats.differences import difference
from tuner.early_stop import LossRule
from tuner.searches.auto.capacity import safe_rate_rps
from tuner.searches.auto.hints import Evidence
from tuner.searches.auto.knee import Curve, falls_behind
from tuner.searches.auto.moves import Move, Mover, Tried
from tuner.searches.auto.pacing import Pacing
from tuner.searches.base import Proposals, Search
from tuner.trials import Proposal, Role, Trial

_RESTARTS_PER_15_MINUTES = 12
_MOST_PROBES = 7
_WORTH_A_CHANGE = 1.015
_PROBE_RULE = LossRule(misses=15, share=0.4)
_SEARCH_STRAIN = 0.95
_AIMED_STRAIN = 0.92  # The headroom that a recommendation is chosen with...
_ACCEPTED_STRAIN = 0.97  # ...and the least that its confirmation must show.
_MOST_CONFIRMATIONS = 4


@dataclass
class _Setting:
    knobs: Knobs
    curve: Curve | None
    trials: list[Trial] = field(default_factory=list)
    failed: bool = False
    ceiling: float = math.inf  # No higher load is recommended: one was refuted.


class Auto(Search):
    def propose(self) -> Proposals:
        self._settings: list[_Setting] = []
        self._confirmed: Trial | None = None
        self._rejected: list[Trial] = []
        own = self._new_setting(engine_part(self.plan.start))
        yield from self._measure(own, self.plan.start, "The baseline.", "baseline", self._pacing.probe_s)
        yield from self._find_knee(own, rival=None)
        yield from self._explore(own)
        for setting in sorted(self._usable(), key=lambda each: each is not self._leader)[:2]:
            if not self._confirmed and (setting is self._leader or self._leader.failed):
                yield from self._confirm(setting, own)
        yield from self._measure_baseline_again(own)
        self.ending = self.ending or "The search is complete."

    # What it concludes.

    def baseline(self) -> Trial | None:
        """Its longest measurement, which is the one made in the same way as the winner's."""
        measured = [trial for trial in self.trials if trial.knobs == self.plan.start and not trial.failed]
        return max(measured, key=lambda trial: trial.proposal.load.duration_s or 0, default=super().baseline())

    def best(self) -> Trial | None:
        baseline = self.baseline()
        if self._confirmed:
            keeps_baseline = baseline and self._passes(baseline) and not self._beats(self._confirmed, baseline)
            return baseline if keeps_baseline else self._confirmed
        candidates = [trial for trial in self.trials if trial.within_slo and not self._is_discredited(trial)]
        return max([trial for trial in candidates if self._passes(trial)] or candidates, key=self.merit, default=None)

    def baseline_at_best_load(self) -> Trial | None:
        own = self._settings[0]
        if self._confirmed and self._confirmed.setting == own.knobs:
            return self.best()
        passing = [trial for trial in own.trials if self._passes(trial)] if own.curve else []
        return max(passing, key=self.merit, default=None)

    def is_confirmed(self, trial: Trial) -> bool:
        return trial is self._confirmed or (trial is self.baseline() and trial.number > 1)

    # Its phases.

    def _explore(self, leader: _Setting) -> Proposals:
        self._leader, mover = leader, Mover(self.plan)
        most_restarts = _RESTARTS_PER_15_MINUTES * max(1, self.plan.budget_s / 900)
        while self.plan.engine_space and (witness := self._witness(leader)):
            pacing = self._pacing
            if sum(trial.proposal.restart for trial in self.trials) + 3 > most_restarts:
                return
            if self.left_s < self.restart_s + 0.75 * pacing.setting_s + self._closing_s(first_move=not mover.history):
                return
            move = mover.next_move(
                leader.knobs, Evidence(witness, self.plan.own_knobs), [each.knobs for each in self._settings]
            )
            if move is None:
                return
            setting = self._new_setting(leader.knobs | move.changes)
            knobs = self._knobs(setting, self._first_load(leader, move, witness))
            yield from self._measure(setting, knobs, move.why, "probe", pacing.probe_s)
            yield from self._find_knee(setting, rival=leader)
            gain = None if setting.failed else self._score(setting) / max(self._score(leader), 1e-12) - 1
            won = gain is not None and (leader.failed or 1 + gain > _WORTH_A_CHANGE)
            mover.history.append(Tried(move=move, gain=gain, won=won))
            self._leader = leader = setting if won else leader

    def _find_knee(self, setting: _Setting, rival: _Setting | None) -> Proposals:
        began_s = self.left_s + setting.trials[0].outcome.took_s - setting.trials[0].outcome.start_s
        while setting.curve and not setting.failed and len(setting.trials) < _MOST_PROBES:
            load = setting.curve.next_load(_SEARCH_STRAIN, mean_output_tokens=self._mean_output_tokens)
            pacing, last = self._pacing, setting.trials[-1]
            if load is None or self.left_s < pacing.cost_s(pacing.probe_s) + 1.5 * pacing.cost_s(pacing.confirmation_s):
                return
            distance = math.log(load / self._load_of(last))
            lead = self._score(setting) / max(self._score(rival), 1e-12) if rival else math.inf
            if distance < 0 and lead * (1.02 - 0.35 * distance) < 1:
                return  # Even a lucky knee would lose.
            if began_s - self.left_s > pacing.setting_s * (1.4 if abs(distance) > 0.3 else 0.8):
                return
            side = "within the SLO" if last.strain < _SEARCH_STRAIN else "too near the SLO or past it"
            why = f"Looking for the knee: {self._load_name} {format_value(last.knobs[self._load_name])} was {side}."
            yield from self._measure(setting, self._knobs(setting, load), why, "probe", pacing.probe_s)

    def _confirm(self, setting: _Setting, own: _Setting) -> Proposals:
        """Each attempt has its load fixed beforehand and requests of its own, so no probe's luck carries over."""
        setting = self._right_sized(setting, own)
        keep_s = self._baseline_again_s(own, setting)
        for share in (0.22, 0.3) if setting.curve else ():
            pacing = self._pacing
            spare_s = self.left_s - keep_s - self.restart_s * self.needs_restart(setting.knobs)
            duration_s = min(share * spare_s - pacing.cost_s(0), pacing.confirmation_s)
            if not setting.failed and duration_s >= pacing.probe_s:
                why = "A closer look at the best setting's knee, on fresh requests."
                knobs = self._knobs(setting, self._safe_load(setting))
                yield from self._measure(setting, knobs, why, "trial", duration_s)
        why = "Confirming the best setting, with headroom, on fresh requests."
        for attempt in range(_MOST_CONFIRMATIONS if setting.curve else 1):
            pacing = self._pacing
            spare_s = self.left_s - self.restart_s * self.needs_restart(setting.knobs) - 1.5 * pacing.cost_s(0)
            duration_s = min(pacing.confirmation_s, max(spare_s - keep_s, spare_s / 2))
            knobs = self._knobs(setting, self._safe_load(setting))
            if (
                setting.failed
                or duration_s < pacing.shortest_probe_s
                or any(each.knobs == knobs for each in self._rejected)
            ):
                return
            trial = yield from self._measure(setting, knobs, why, "confirmation", duration_s)
            if self._passes(trial) or (trial.within_slo and self._is_lowest(trial) and not self._falls_behind(trial)):
                self._confirmed = trial
                return
            self._rejected.append(trial)
            setting.ceiling = self._load_of(trial) * (0.96 - 0.04 * attempt)
            why = f"Trial {trial.number} showed too little headroom, so confirming at a lower load."

    def _measure_baseline_again(self, own: _Setting) -> Proposals:
        if own.failed or (self._confirmed and self._confirmed.knobs == self.plan.start):
            return
        pacing = self._pacing
        drain_s = (
            self.trials[0].outcome.took_s
            - self.trials[0].outcome.start_s
            - (self.trials[0].proposal.load.duration_s or 0)
        )
        spare_s = (
            self.left_s
            - self.restart_s * self.needs_restart(own.knobs)
            - 1.2 * max(drain_s, pacing.cost_s(0))
            - 0.01 * self.plan.budget_s
        )
        like_winner_s = self._confirmed and self._confirmed.proposal.load.duration_s
        duration_s = min(like_winner_s or pacing.confirmation_s, spare_s)
        if duration_s >= pacing.shortest_probe_s:
            why = "The baseline again, measured like the winner, which also shows any drift."
            yield from self._measure(own, self.plan.start, why, "baseline", duration_s)

    # One trial.

    def _measure(
        self, setting: _Setting, knobs: Knobs, why: str, role: Role, duration_s: float
    ) -> Generator[Proposal, Trial, Trial]:
        restart, load = self.needs_restart(knobs), self.load_for(knobs)
        is_probe = role == "probe" or not self.trials
        if not load.replays_trace:
            warmup_s = self._pacing.warmup_s(restarted=restart)
            if not is_probe:
                warmup_s = max(warmup_s, min(load.warmup_s, duration_s))
            # Probes share their random numbers, so that they differ by their knobs and not by luck.
            seed = self.plan.load.seed if is_probe else load.seed
            if (
                role == "probe" and setting.curve and self._has_random_arrivals
            ):  # A few seconds of random arrivals would measure only their luck.
                load = msgspec.structs.replace(load, arrivals="constant")
            load = msgspec.structs.replace(
                load, duration_s=round(duration_s, 2), requests=None, warmup_s=warmup_s, seed=seed
            )
        rule = None if role == "baseline" else _PROBE_RULE if role == "probe" else self._long_rule(duration_s)
        trial = yield Proposal(knobs=knobs, load=load, why=why, restart=restart, role=role, loss_rule=rule)
        setting.trials.append(trial)
        setting.failed |= trial.failed
        if setting.curve and not trial.failed and (is_probe or not self._has_random_arrivals):
            setting.curve.add(trial)
        return trial

    def _long_rule(self, duration_s: float) -> LossRule:
        allowed = max(each.allowed_share for each in self.plan.slo)
        return LossRule(misses=math.ceil(2 * allowed * self._pacing.rate_rps * duration_s) + 10, share=5 * allowed)

    # Judging settings and trials.

    def _score(self, setting: _Setting) -> float:
        """What the setting would give for the goal at its best load, scaled down by any distance from the SLO."""
        trials = [trial for trial in setting.trials if not trial.failed]
        if not trials:
            return 0.0
        if setting.curve is None:
            trial = trials[0]
            merit = (
                self.merit(trial) if self.plan.goal in ("energy", "latency") else trial.report["throughput_rps"] or 0
            )
            if trial.proposal.load.concurrency is None and self.plan.goal in ("goodput", "cost"):
                merit = 1 / trial.strain  # Every setting completes a fixed open load, so the most headroom is best.
            return float(merit / max(trial.strain / _SEARCH_STRAIN, 1) ** 3)
        load = setting.curve.best_load(_SEARCH_STRAIN, mean_output_tokens=self._mean_output_tokens)
        score = setting.curve.rate_at(load, self._mean_output_tokens)
        if self.plan.goal == "energy":
            watts = [(each.report["energy"] or {}).get("mean_watts") for each in self._by_nearness(trials, load)]
            score /= next(filter(None, watts), math.inf)
        is_stuck = self.plan.load_dimension and load == self.plan.load_dimension.lowest
        return score / (max(setting.curve.strain_at(load) / _SEARCH_STRAIN, 1) ** 3 if is_stuck else 1)

    def _passes(self, trial: Trial) -> bool:
        if self._has_random_arrivals:  # Their headroom is in the rate, and evenly paced probes prove nothing of them.
            is_true_load = trial.proposal.load.arrivals == self.plan.load.arrivals
            return is_true_load and trial.within_slo and not self._falls_behind(trial)
        return trial.within_slo and trial.strain <= _ACCEPTED_STRAIN and not self._falls_behind(trial)

    def _beats(self, winner: Trial, baseline: Trial) -> bool:
        winner_rps, baseline_rps = winner.proposal.load.rate_rps, baseline.proposal.load.rate_rps
        if self.plan.goal in ("goodput", "cost") and winner_rps and baseline_rps:  # Both serve what they are offered.
            return winner_rps > _WORTH_A_CHANGE * baseline_rps
        before, after = (self.goal.figure(trial.report, 1.0) for trial in (baseline, winner))
        if not before or not after:
            return False
        change = difference(*before, *after)
        if math.isinf(change.low) or math.isinf(change.high):  # Too few requests for an interval: ask for a wide lead.
            return self.merit(winner) > 1.15 * self.merit(baseline)
        return change.exceeds_noise and self.merit(winner) > self.merit(baseline)

    def _is_discredited(self, trial: Trial) -> bool:
        crashed = any(each.failed and each.knobs == trial.setting for each in self._settings[1:])
        overruled = (each for each in self._rejected if each.setting == trial.setting and not each.within_slo)
        return (
            crashed
            or trial.proposal.load.arrivals != self.plan.load.arrivals
            or any(self._load_of(each) <= self._load_of(trial) for each in overruled)
        )

    def _is_lowest(self, trial: Trial) -> bool:
        return self.plan.load_dimension is None or self._load_of(trial) <= self.plan.load_dimension.lowest

    @staticmethod
    def _falls_behind(trial: Trial) -> bool:
        return trial.proposal.load.rate_rps is not None and falls_behind(trial)

    # Small things.

    def _new_setting(self, knobs: Knobs) -> _Setting:
        loads = self.plan.load_dimension
        self._settings.append(_Setting(knobs, Curve(loads) if loads else None))
        return self._settings[-1]

    def _right_sized(self, setting: _Setting, own: _Setting) -> _Setting:
        """Exploring opens the batch wide. If a restart is due anyway, it is cut back to what the load can fill."""
        places = next((each for each in self.plan.engine_space if each.name == "max_num_seqs"), None)
        opened = setting.knobs.get("max_num_seqs")
        if not (places and opened and setting.curve and setting.curve.is_closed and self.needs_restart(setting.knobs)):
            return setting
        enough = places.beside(1.3 * self._safe_load(setting), 1)
        if opened == own.knobs.get("max_num_seqs") or float(enough) * 1.3 > float(opened):
            return setting
        self._settings.append(_Setting(setting.knobs | {"max_num_seqs": enough}, copy.deepcopy(setting.curve)))
        return self._settings[-1]

    def _usable(self) -> list[_Setting]:
        return sorted((each for each in self._settings if not each.failed), key=self._score, reverse=True)

    def _witness(self, setting: _Setting) -> Trial | None:
        """Its trial at the highest load that was not far past the knee, which shows what holds it back."""
        trials = [trial for trial in setting.trials if not trial.failed]
        near = [trial for trial in trials if trial.strain < 1.5]
        return max(near, key=self._load_of) if near else min(trials, key=self._load_of, default=None)

    def _first_load(self, leader: _Setting, move: Move, witness: Trial) -> float:
        if not leader.curve or not (loads := self.plan.load_dimension):
            return 0.0
        if remembered := move.lesson.get(loads.name):
            return loads.at_most(float(remembered))
        knee = leader.curve.best_load(_SEARCH_STRAIN, mean_output_tokens=self._mean_output_tokens)
        uncapped = float(move.changes.get("max_num_seqs", 0)) > float(move.origin.get("max_num_seqs", 0))
        return loads.at_most(
            knee
            * (
                (2 if leader.curve.is_closed else 1.6)
                if uncapped and Evidence(witness, self.plan.own_knobs).batch_is_capped
                else 1.04
            )
        )

    def _safe_load(self, setting: _Setting) -> float:
        if not setting.curve or not (loads := self.plan.load_dimension):
            return 0.0
        # Short probes can show a plateau that is only noise, so the first long trial goes up to the knee.
        looked = any(map(self._is_long, setting.trials))
        load = setting.curve.best_load(
            _AIMED_STRAIN, mean_output_tokens=self._mean_output_tokens, trusts_plateau=looked
        )
        if self._has_random_arrivals:
            knee = setting.curve.load_at(1.0)
            served = [trial for trial in setting.trials if trial.report.get("e2e_ms")]
            near = min(served, key=lambda trial: abs(math.log(trial.strain)), default=None)
            load = safe_rate_rps(
                even_knee_rps=knee,
                slow_reply_s=near.report["e2e_ms"]["p99"] / 1000 / min(near.strain, 1) if near else 0,
                gap_variation=self.plan.load.burstiness**-0.5 if self.plan.load.arrivals == "gamma" else 1,
                trials=[
                    trial for trial in setting.trials if self._is_long(trial) and self._load_of(trial) < loads.highest
                ],
            )
        return loads.at_most(min(load, setting.ceiling))

    def _is_long(self, trial: Trial) -> bool:
        return trial.proposal.role in ("trial", "confirmation") and not trial.failed

    @property
    def _has_random_arrivals(self) -> bool:
        return "rate" in self.plan.start and self.plan.load.arrivals != "constant"

    def _knobs(self, setting: _Setting, load: float) -> Knobs:
        return self.plan.start | setting.knobs | ({self._load_name: load} if setting.curve else {})

    def _load_of(self, trial: Trial) -> float:
        return float(trial.knobs.get(self._load_name, 0))

    def _by_nearness(self, trials: list[Trial], load: float) -> list[Trial]:
        return sorted(trials, key=lambda trial: abs(self._load_of(trial) - load))

    def _closing_s(self, *, first_move: bool) -> float:
        """Kept back for the winner's restart and confirmation, and for the baseline's."""
        pacing = self._pacing
        confirmation_s = pacing.cost_s(pacing.confirmation_s)
        return (
            confirmation_s
            if first_move
            else 2 * self.restart_s + (4 if self._has_random_arrivals else 2.8) * confirmation_s
        )

    def _baseline_again_s(self, own: _Setting, winner: _Setting) -> float:
        pacing = self._pacing
        return self.restart_s * (own is not winner) + pacing.cost_s(pacing.confirmation_s) + 0.02 * self.plan.budget_s

    @property
    def _load_name(self) -> str:
        return self.plan.load_dimension.name if self.plan.load_dimension else ""

    @property
    def _pacing(self) -> Pacing:
        return Pacing(self.plan, self.restart_s, [trial for trial in self.trials if trial.report.get("e2e_ms")])

    @property
    def _mean_output_tokens(self) -> float:
        reports = [trial.report for trial in self.trials if not trial.failed]
        return (
            float(
                sum(each["output_tokens"] for each in reports) / max(sum(each["requests"]["ok"] for each in reports), 1)
            )
            or 1.0
        )
