"""Turns a setting and a load into a trial of a fitting length, and probes for a setting's knee."""

import math
from collections.abc import Generator
from dataclasses import dataclass

import msgspec

from benchmarks.engines.knobs import Knobs, format_value
from benchmarks.workloads.spec import Load
from tuner.plan import StudyPlan
from tuner.searches.auto.setting import SEARCH_SLO_RATIO, Setting
from tuner.searches.base import Proposals, Search, planned_s
from tuner.trials import EarlyStopRule, Proposal, Role, Trial

_FEWEST_IN_A_PROBE = 30
_FEWEST_IN_A_CONFIRMATION = 400

FEWEST_REQUESTS = 12
MOST_REPEATS = 2
_MOST_PROBES = 7
_PROBE_RULE = EarlyStopRule(misses=15, share=0.4)


@dataclass(frozen=True)
class Durations:
    """How long trials are. Everything scales with the budget, the restart and the server's own latency."""

    plan: StudyPlan
    restart_s: float
    recent: list[Trial]  # Trials that served requests, the newest last.

    @property
    def reply_s(self) -> float:
        """How long a slow request takes when the server is not overloaded."""
        if not self.recent:
            return min(
                [self.plan.budget_s / 40, 3.0, *(each.limit_s for each in self.plan.slo if each.metric == "e2e")]
            )
        sound = [trial for trial in self.recent if trial.slo_ratio < 1.3][-3:]
        if sound:
            return max(trial.report["e2e_ms"]["p95"] for trial in sound) / 1000
        return min(trial.report["e2e_ms"]["p95"] for trial in self.recent[-3:]) / 1000

    @property
    def rate_rps(self) -> float:
        return max([trial.report["throughput_rps"] or 0 for trial in self.recent[-3:]] or [0]) or 1e9

    @property
    def setting_s(self) -> float:
        """What the probes of one engine setting may take."""
        budget_s = self.plan.budget_s
        share_s = max(0.04 * budget_s, 0.06 * budget_s - self.restart_s) if self.plan.engine_space else 0.3 * budget_s
        return max(0.5 * self.restart_s, share_s, 2 * self.cost_s(self.shortest_probe_s))

    @property
    def shortest_probe_s(self) -> float:
        return max(1.5 * self.reply_s, min(_FEWEST_IN_A_PROBE / self.rate_rps, self.plan.budget_s / 40), 0.3)

    @property
    def probe_s(self) -> float:
        probes = 3 if self.plan.engine_space else 8
        duration_s = max(self.setting_s / probes - self.cost_s(0), self.shortest_probe_s)
        return duration_s if self.plan.length_is_free else min(duration_s, self.plan.load.duration_s or duration_s)

    @property
    def confirmation_s(self) -> float:
        if not self.plan.length_is_free and self.plan.load.duration_s:
            return min(self.plan.load.duration_s, self.plan.budget_s / 6)
        if self.plan.load.requests:
            return min(max(self.plan.load.requests / self.rate_rps, self.shortest_probe_s), self.plan.budget_s / 6)
        for_a_verdict_s = min(_FEWEST_IN_A_CONFIRMATION / self.rate_rps, self.plan.budget_s / 9)
        return max(self.plan.budget_s / 18, for_a_verdict_s, self.shortest_probe_s)

    def enough_s(self, load: Load) -> float:
        """A window in which this load brings a few requests, at a sparse rate or behind a long queue."""
        needed_s = (
            20 / load.rate_rps / self.plan.sessions.turns
            if load.rate_rps
            else 1.2 * (load.concurrency or 0) / self.rate_rps
        )
        return min(needed_s, self.plan.budget_s / 15)

    def long_trial_s(self, spare_s: float) -> float:
        """Time that exploring left over goes to the trials that decide, up to a point."""
        roomy_s = (
            min(spare_s / 5, 2 * self.confirmation_s)
            if self.plan.length_is_free and not self.plan.load.requests
            else 0.0
        )
        return max(self.confirmation_s, roomy_s)

    @property
    def baseline_again_s(self) -> float:
        own_best_load_s = self.cost_s(2 * self.probe_s) if self.plan.has_random_arrivals else 0.0
        return self.cost_s(self.confirmation_s) + own_best_load_s + 0.02 * self.plan.budget_s

    @property
    def closing_s(self) -> float:
        """Kept back from exploring, for the winner's restart and confirmation and for the baseline's."""
        trials, most_share = (3.3, 0.21) if self.plan.has_random_arrivals else (2.8, 0.28)
        # Slow replies must not starve the search.
        return 2 * self.restart_s + min(trials * self.cost_s(self.confirmation_s), most_share * self.plan.budget_s)

    def warmup_s(self, *, restarted: bool) -> float:
        """Long enough to fill the server; a fresh one is also slow on its first requests."""
        cold_s = min(0.05 * self.restart_s, 4.0) if restarted else 0.0
        sessions_s = self.plan.sessions.earlier_think_s + self.plan.sessions.earlier_replies * self._mean_reply_s
        return round(max(min(self.reply_s, self.plan.budget_s / 20), 0.1) + cold_s + sessions_s, 2)

    @property
    def _mean_reply_s(self) -> float:
        means_s = [trial.report["e2e_ms"]["mean"] / 1000 for trial in self.recent if trial.slo_ratio < 1.3]
        return max(means_s[-3:], default=self.reply_s)

    def cost_s(self, duration_s: float) -> float:
        """With the warm-up before it, and the wait for its last replies."""
        timed = [trial for trial in self.recent if not trial.warns("stopped_early") and trial.slo_ratio < 1.3][-3:]
        drains_s = [trial.outcome.measuring_s - planned_s(trial.proposal.load) for trial in timed]
        return self.warmup_s(restarted=False) + duration_s + max([*drains_s, self.reply_s])


class Prober:
    def __init__(self, search: Search) -> None:
        self._search, self._plan = search, search.plan

    @property
    def durations(self) -> Durations:
        return Durations(
            self._plan, self._search.restart_s, [trial for trial in self._search.trials if trial.report.get("e2e_ms")]
        )

    @property
    def reply_tokens(self) -> float:
        reports = [trial.report for trial in self._search.trials if not trial.failed]
        replies = sum(report["requests"]["ok"] for report in reports)
        return sum(report["output_tokens"] for report in reports) / replies if replies else 1.0

    def measure(
        self, setting: Setting, knobs: Knobs, why: str, role: Role, duration_s: float, *, evenly: bool = True
    ) -> Generator[Proposal, Trial, Trial]:
        restart, load = self._search.needs_restart(knobs), self._search.load_for(knobs)
        is_short = role == "probe" or not self._search.trials
        if not load.replays_trace:
            duration_s = max(duration_s, self.durations.enough_s(load)) if is_short else duration_s
            changes = {"duration_s": round(duration_s, 2), "requests": None}
            warmup_s = self.durations.warmup_s(restarted=restart)
            if is_short:
                # Probes share their random numbers, so that they differ by their knobs and not by luck.
                changes |= {"warmup_s": warmup_s, "seed": self._plan.load.seed}
            else:
                changes |= {"warmup_s": max(warmup_s, min(load.warmup_s, duration_s))}
            load = msgspec.structs.replace(load, **changes)
            if role == "probe" and evenly and setting.curve and self._plan.has_random_arrivals:
                load = msgspec.structs.replace(load, arrivals="constant")  # Seconds of random ones would measure luck.
        rule = None if role == "baseline" else _PROBE_RULE if role == "probe" else self._long_rule(duration_s)
        trial = yield Proposal(knobs=knobs, load=load, why=why, restart=restart, role=role, early_stop=rule)
        for _ in range(MOST_REPEATS if is_short else 0):
            longer_s = self._longer_s(trial)
            if not longer_s:
                break
            warmup_s, seed = self.durations.warmup_s(restarted=False), load.seed + (not trial.count) * 10**6
            load = msgspec.structs.replace(load, duration_s=longer_s, warmup_s=warmup_s, seed=seed)
            why = f"Trial {trial.number} held too few requests to learn from, so the same again for longer."
            trial = yield Proposal(knobs=knobs, load=load, why=why, restart=False, role=role, early_stop=rule)
        setting.add(trial)
        return trial

    def find_knee(self, setting: Setting, rival: Setting | None) -> Proposals:
        loads = self._plan.load_dimension
        while loads and setting.curve and setting.trials[-1].count and len(setting.trials) < _MOST_PROBES:
            load = setting.curve.next_load(SEARCH_SLO_RATIO, mean_output_tokens=self.reply_tokens)
            durations, last = self.durations, setting.trials[-1]
            if (
                load is None
                or load > setting.ceiling
                or self._search.left_s
                < durations.cost_s(durations.probe_s) + 1.5 * durations.cost_s(durations.confirmation_s)
            ):
                return
            distance = math.log(load / setting.load_of(last))
            if rival and distance < 0 and self.lead(setting, rival) * (1.02 - 0.35 * distance) < 1:
                return  # Even a lucky knee would lose.
            spent_s = sum(trial.outcome.measuring_s for trial in setting.trials)
            is_far_below = distance > 0.5  # A score from here would say how far we probed, not what it can do.
            if spent_s > durations.setting_s * (3 if is_far_below else 1.4 if abs(distance) > 0.3 else 0.8):
                return
            side = "had room to spare" if distance > 0 else "was too much"
            why = f"Looking for the knee: {loads.name} {format_value(last.knobs[loads.name])} {side}."
            yield from self.measure(setting, setting.at(load), why, "probe", durations.probe_s)

    def find_even_knee(self, setting: Setting) -> Proposals:
        if setting.lacks_even_knee and not setting.failed and not self._search.needs_restart(setting.knobs):
            yield from self.find_knee(setting, rival=None)

    def lead(self, setting: Setting, rival: Setting) -> float:
        return setting.score(self.reply_tokens) / max(rival.score(self.reply_tokens), 1e-12)

    def _longer_s(self, trial: Trial) -> float | None:
        """How long to repeat a probe for, if it was too short for the server that it met."""
        duration_s = trial.proposal.load.duration_s
        if not duration_s or trial.failed or trial.count >= FEWEST_REQUESTS or trial.warns("stopped_early"):
            return None
        if trial.count >= 3 and trial.slo_ratio > 2:  # Plainly too much already.
            return None
        longer_s = min(
            max(3 * duration_s, trial.outcome.measuring_s),
            self._plan.budget_s / 10,
            self._search.left_s / 4,
        )
        return round(longer_s, 2) if longer_s > 1.5 * duration_s else None

    def _long_rule(self, duration_s: float) -> EarlyStopRule:
        allowed = max(each.allowed_share for each in self._plan.slo)
        return EarlyStopRule(
            misses=math.ceil(2 * allowed * self.durations.rate_rps * duration_s) + 10, share=5 * allowed
        )
