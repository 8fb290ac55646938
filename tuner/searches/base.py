"""A search is ask and tell: it proposes a trial, and whoever drives it says what happened.

It is a pure function of its plan and of what it was told, so telling it the stored trials again resumes it.
"""

from abc import ABC, abstractmethod
from collections.abc import Generator
from dataclasses import replace

import msgspec

from benchmarks.engines.knobs import Knobs, engine_part
from benchmarks.records import Records
from benchmarks.workloads.spec import Load
from tuner.goals import GOALS
from tuner.plan import StudyPlan
from tuner.trials import Outcome, Proposal, Trial, longest_of_each
from tuner.twin.stretch import Observed, Stretch, stretch_of

Proposals = Generator[Proposal, Trial, None]

_SHORTEST_TIMEOUT_S = 10.0
_NEAR_THE_LIMIT = 1.1
_KEPT_REQUESTS = 1500


class Search(ABC):
    def __init__(self, plan: StudyPlan) -> None:
        self.plan, self.goal = plan, GOALS[plan.goal]
        self.trials: list[Trial] = []
        self.ending = ""  # Why it proposes nothing more.
        self.outlook, self.ran_out_of_time = "", False
        self._proposals = self.propose()
        self._pending = next(self._proposals, None)

    @abstractmethod
    def propose(self) -> Proposals:
        """Yields each proposal, and is sent the trial that it became. The first is the baseline."""

    def ask(self) -> Proposal | None:
        if self._pending and self.trials and self.expected_cost_s(self._pending) > self.left_s:
            self._pending, self.ending = None, "The budget has no room for another trial."
            self.ran_out_of_time = True
        return self._pending

    def tell(self, outcome: Outcome) -> None:
        assert self._pending
        trial = Trial(number=len(self.trials) + 1, proposal=self._pending, outcome=replace(outcome, records=None))
        if self.reads_records and outcome.records and not trial.failed:
            trial = replace(trial, stretch=self._stretch_of(trial, outcome.records))
        self.trials.append(trial)
        try:
            self._pending = self._proposals.send(self.trials[-1])
        except StopIteration:
            self._pending = None

    @property
    def reads_records(self) -> bool:
        return False

    def _stretch_of(self, trial: Trial, records: Records) -> Stretch | None:
        run = Observed(
            name=f"trial {trial.number}",
            records=records,
            load=trial.proposal.load,
            knobs=self.plan.own_knobs | trial.knobs,
            server_metrics=trial.report["server_metrics"],
        )
        return stretch_of(run, requests=_KEPT_REQUESTS)

    @property
    def left_s(self) -> float:
        return (
            self.plan.budget_s
            + self.plan.added_s
            - sum(trial.outcome.took_s + trial.outcome.lost_s for trial in self.trials)
        )

    def baseline(self) -> Trial | None:
        return self.trials[0] if self.trials else None

    def best(self) -> Trial | None:
        """The best for the goal among the trials that were within the SLO as measured."""
        return max((trial for trial in self.trials if trial.within_slo), key=self.merit, default=None)

    def baseline_at_best_load(self) -> Trial | None:
        """The baseline's engine settings under the load that suits them best, where a search looks for that."""
        return None

    def is_confirmed(self, trial: Trial) -> bool:
        """Measured on fresh requests, at knobs that were fixed beforehand."""
        return False

    def verdict(self) -> str | None:
        """The best trial's. With none, the SLO is missed unless some trial came near enough to leave it open."""
        if best := self.best():
            return str(best.report["verdict"])
        if not (nearest := self.nearest()):
            return self._any_missed() or ("inconclusive" if any(trial.count for trial in self.trials) else None)
        is_open = nearest.report["verdict"] != "missed" and nearest.slo_ratio < _NEAR_THE_LIMIT
        return "inconclusive" if is_open else self._any_missed() or "inconclusive"

    def conclusion(self) -> str | None:
        """The verdict of a search that has ended. It is open if a better answer may have gone unseen."""
        verdict = self.verdict()
        return "inconclusive" if verdict and (self.unjudged() or self._compared_nothing()) else verdict

    def _compared_nothing(self) -> bool:
        """Only the baseline was measured. That settles the load if the highest held, or the lowest did not."""
        if any(trial.knobs != self.plan.start for trial in self.trials):
            return False
        loads = self.plan.load_dimension
        is_settled = loads and self.plan.start.get(loads.name) == (loads.highest if self.best() else loads.lowest)
        unsettled = self.plan.engine_space if is_settled else self.plan.space
        return any(len(each.choices) > 1 or each.low < each.high for each in unsettled)

    def unjudged(self) -> list[Trial]:
        """Less those whose setting held under as much load in another trial, or missed under as little."""
        sound = [trial for trial in self.trials if trial.count and not trial.is_unjudged]

        def is_settled(trial: Trial) -> bool:
            others = [each for each in sound if each.setting == trial.setting]
            alike = (each for each in others if each.proposal.load.arrivals == trial.proposal.load.arrivals)
            held = any(each.report["within_slo"] is not False and each.load >= trial.load for each in alike)
            return held or any(each.report["within_slo"] is False and each.load <= trial.load for each in others)

        return [trial for trial in self.trials if trial.is_unjudged and not is_settled(trial)]

    def nearest(self) -> Trial | None:
        """The trial that came closest to the SLO, among those that can judge the server."""
        judged = (each for each in longest_of_each(self.trials) if each.report["e2e_ms"] and not each.is_unjudged)
        return min(judged, key=lambda trial: trial.slo_ratio, default=None)

    def _any_missed(self) -> str | None:
        judged = (trial for trial in self.trials if trial.count and not trial.is_unjudged)
        lost = (trial.report["verdict"] == "missed" or trial.warns("stopped_early") for trial in judged)
        return "missed" if any(lost) else None

    def merit(self, trial: Trial) -> float:
        return 0.0 if trial.failed else self.goal.merit(trial.report)

    def needs_restart(self, knobs: Knobs) -> bool:
        last = self.trials[-1] if self.trials else None
        return self.plan.restarts_engine and (last is None or last.failed or last.setting != engine_part(knobs))

    def trial_of(self, knobs: Knobs, why: str, *, always_restart: bool = False) -> Proposal:
        """A trial of the plan's own length, on fresh random numbers."""
        return Proposal(
            knobs=knobs,
            load=self.load_for(knobs),
            why=why,
            restart=self.needs_restart(knobs) or (always_restart and self.plan.restarts_engine),
            role="trial" if self.trials else "baseline",
        )

    def load_for(self, knobs: Knobs) -> Load:
        load = self.plan.load_for(knobs)
        return msgspec.structs.replace(load, seed=load.seed + len(self.trials), timeout_s=self.timeout_s)

    @property
    def timeout_s(self) -> float:
        """A server that hangs must cost one trial, not the whole budget."""
        e2e_limits_s = [each.limit_s for each in self.plan.slo if each.metric == "e2e" and not each.output_range]
        patience_s = 5 * max(e2e_limits_s) if e2e_limits_s else self.plan.budget_s / 8
        return min(self.plan.load.timeout_s, max(patience_s, _SHORTEST_TIMEOUT_S))

    def expected_cost_s(self, proposal: Proposal) -> float:
        last = next((trial for trial in reversed(self.trials) if not trial.failed), self.trials[-1])
        beyond_plan_s = max(last.outcome.measuring_s - planned_s(last.proposal.load), 0.0)
        return self.restart_s * proposal.restart + planned_s(proposal.load) + beyond_plan_s

    @property
    def restart_s(self) -> float:
        """The slowest of the recent starts; the very first may have included a download."""
        starts_s = [trial.outcome.start_s for trial in self.trials if trial.proposal.restart and not trial.failed]
        return max((starts_s[1:] or starts_s)[-3:], default=0.0)


def planned_s(load: Load) -> float:
    return load.warmup_s + (load.duration_s or 0.0)
