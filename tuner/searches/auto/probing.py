"""Turns a setting and a load into a trial, and probes for a setting's knee."""

import math
from collections.abc import Generator

import msgspec

from benchmarks.engines.knobs import Knobs, format_value
from tuner.early_stop import LossRule
from tuner.searches.auto.pacing import Pacing
from tuner.searches.auto.setting import SEARCH_STRAIN, Setting
from tuner.searches.base import Proposals, Search
from tuner.trials import Proposal, Role, Trial

FEWEST_REQUESTS = 12
MOST_REPEATS = 2
_MOST_PROBES = 7
_PROBE_RULE = LossRule(misses=15, share=0.4)


class Prober:
    def __init__(self, search: Search) -> None:
        self._search, self._plan = search, search.plan

    @property
    def pacing(self) -> Pacing:
        return Pacing(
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
            duration_s = max(duration_s, self.pacing.enough_s(load)) if is_short else duration_s
            changes = {"duration_s": round(duration_s, 2), "requests": None}
            warmup_s = self.pacing.warmup_s(restarted=restart)
            if is_short:
                # Probes share their random numbers, so that they differ by their knobs and not by luck.
                changes |= {"warmup_s": warmup_s, "seed": self._plan.load.seed}
            else:
                changes |= {"warmup_s": max(warmup_s, min(load.warmup_s, duration_s))}
            load = msgspec.structs.replace(load, **changes)
            if role == "probe" and evenly and setting.curve and self._plan.has_random_arrivals:
                load = msgspec.structs.replace(load, arrivals="constant")  # Seconds of random ones would measure luck.
        rule = None if role == "baseline" else _PROBE_RULE if role == "probe" else self._long_rule(duration_s)
        trial = yield Proposal(knobs=knobs, load=load, why=why, restart=restart, role=role, loss_rule=rule)
        for _ in range(MOST_REPEATS if is_short else 0):
            longer_s = self._longer_s(trial)
            if not longer_s:
                break
            warmup_s, seed = self.pacing.warmup_s(restarted=False), load.seed + (not trial.count) * 10**6
            load = msgspec.structs.replace(load, duration_s=longer_s, warmup_s=warmup_s, seed=seed)
            why = f"Trial {trial.number} held too few requests to learn from, so the same again for longer."
            trial = yield Proposal(knobs=knobs, load=load, why=why, restart=False, role=role, loss_rule=rule)
        setting.add(trial)
        return trial

    def find_knee(self, setting: Setting, rival: Setting | None) -> Proposals:
        loads = self._plan.load_dimension
        while loads and setting.curve and setting.trials[-1].count and len(setting.trials) < _MOST_PROBES:
            load = setting.curve.next_load(SEARCH_STRAIN, mean_output_tokens=self.reply_tokens)
            pacing, last = self.pacing, setting.trials[-1]
            if (
                load is None
                or load > setting.ceiling
                or self._search.left_s < pacing.cost_s(pacing.probe_s) + 1.5 * pacing.cost_s(pacing.confirmation_s)
            ):
                return
            distance = math.log(load / setting.load_of(last))
            if rival and distance < 0 and self.lead(setting, rival) * (1.02 - 0.35 * distance) < 1:
                return  # Even a lucky knee would lose.
            spent_s = sum(trial.outcome.measuring_s for trial in setting.trials)
            is_far_below = distance > 0.5  # A score from here would say how far we probed, not what it can do.
            if spent_s > pacing.setting_s * (3 if is_far_below else 1.4 if abs(distance) > 0.3 else 0.8):
                return
            side = "had room to spare" if distance > 0 else "was too much"
            why = f"Looking for the knee: {loads.name} {format_value(last.knobs[loads.name])} {side}."
            yield from self.measure(setting, setting.at(load), why, "probe", pacing.probe_s)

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
        if trial.count >= 3 and trial.strain > 2:  # Plainly too much already.
            return None
        longer_s = min(
            max(3 * duration_s, trial.outcome.measuring_s),
            self._plan.budget_s / 10,
            self._search.left_s / 4,
        )
        return round(longer_s, 2) if longer_s > 1.5 * duration_s else None

    def _long_rule(self, duration_s: float) -> LossRule:
        allowed = max(each.allowed_share for each in self._plan.slo)
        return LossRule(misses=math.ceil(2 * allowed * self.pacing.rate_rps * duration_s) + 10, share=5 * allowed)
