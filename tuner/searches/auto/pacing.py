"""How long `auto`'s trials are. Everything scales with the budget, the restart and the server's own latency."""

from dataclasses import dataclass

from benchmarks.workloads.spec import Load
from tuner.plan import StudyPlan
from tuner.searches.base import planned_s
from tuner.trials import Trial

_FEWEST_IN_A_PROBE = 30
_FEWEST_IN_A_CONFIRMATION = 400


@dataclass(frozen=True)
class Pacing:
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
        sound = [trial for trial in self.recent if trial.strain < 1.3][-3:]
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
        needed_s = 20 / load.rate_rps if load.rate_rps else 1.2 * (load.concurrency or 0) / self.rate_rps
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
        return round(max(min(self.reply_s, self.plan.budget_s / 20), 0.1) + cold_s, 2)

    def cost_s(self, duration_s: float) -> float:
        """With the warm-up before it, and the wait for its last replies."""
        timed = [trial for trial in self.recent if not trial.warns("stopped_early") and trial.strain < 1.3][-3:]
        drains_s = [trial.outcome.measuring_s - planned_s(trial.proposal.load) for trial in timed]
        return self.warmup_s(restarted=False) + duration_s + max([*drains_s, self.reply_s])
