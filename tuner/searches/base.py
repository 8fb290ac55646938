"""A search is ask and tell: it proposes a trial, and whoever drives it says what happened.

It is a pure function of its plan and of what it was told, so telling it the stored trials again resumes it.
"""

from abc import ABC, abstractmethod
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

import msgspec

from benchmarks.engines.knobs import Knobs, engine_part
from benchmarks.workloads.spec import Load
from tuner.plan import StudyPlan


@dataclass(frozen=True, kw_only=True)
class Proposal:
    knobs: Knobs
    load: Load
    why: str
    restart: bool


@dataclass(frozen=True, kw_only=True)
class Outcome:
    report: dict[str, Any] | None  # None when the setting failed to start, or could not be measured.
    start_s: float  # Spent on starting the server.
    took_s: float  # In all.


@dataclass(frozen=True, kw_only=True)
class Trial:
    number: int  # From 1.
    proposal: Proposal
    outcome: Outcome

    @property
    def knobs(self) -> Knobs:
        return self.proposal.knobs

    @property
    def report(self) -> dict[str, Any]:
        return self.outcome.report or {}

    @property
    def failed(self) -> bool:
        return self.outcome.report is None

    @property
    def goodput_rps(self) -> float:
        return self.report.get("goodput_rps") or 0.0

    @property
    def within_slo(self) -> bool:
        return bool(self.report.get("within_slo"))


Proposals = Generator[Proposal, Trial, None]


class Search(ABC):
    def __init__(self, plan: StudyPlan) -> None:
        self.plan = plan
        self.trials: list[Trial] = []
        self.ending = ""  # Why it proposes nothing more.
        self._proposals = self.propose()
        self._pending = next(self._proposals, None)

    @abstractmethod
    def propose(self) -> Proposals:
        """Yields each proposal, and is sent the trial that it became. The first is the baseline."""

    def ask(self) -> Proposal | None:
        if self._pending and self.trials and self.expected_cost_s(self._pending) > self.left_s:
            self._pending, self.ending = None, "The budget has no room for another trial."
        return self._pending

    def tell(self, outcome: Outcome) -> None:
        assert self._pending
        self.trials.append(Trial(number=len(self.trials) + 1, proposal=self._pending, outcome=outcome))
        try:
            self._pending = self._proposals.send(self.trials[-1])
        except StopIteration:
            self._pending = None

    @property
    def left_s(self) -> float:
        return self.plan.budget_s - sum(trial.outcome.took_s for trial in self.trials)

    def baseline(self) -> Trial | None:
        return self.trials[0] if self.trials else None

    def best(self) -> Trial | None:
        """The most goodput among the trials that were within the SLO as measured."""
        return max((each for each in self.trials if each.within_slo), key=lambda each: each.goodput_rps, default=None)

    def verdict(self) -> str | None:
        """The best trial's. With none, the SLO is missed unless some trial could not tell."""
        if best := self.best():
            return str(best.report["verdict"])
        verdicts = {trial.report["verdict"] for trial in self.trials if not trial.failed}
        return "missed" if verdicts == {"missed"} else "inconclusive" if verdicts else None

    def trial_of(self, knobs: Knobs, why: str, *, always_restart: bool = False) -> Proposal:
        """A trial of the plan's own length, on fresh random numbers."""
        last = self.trials[-1] if self.trials else None
        changed = last is None or last.failed or engine_part(last.knobs) != engine_part(knobs)
        load = msgspec.structs.replace(self.plan.load_for(knobs), seed=self.plan.load.seed + len(self.trials))
        restart = self.plan.restarts_engine and (always_restart or changed)
        return Proposal(knobs=knobs, load=load, why=why, restart=restart)

    def expected_cost_s(self, proposal: Proposal) -> float:
        last = next((trial for trial in reversed(self.trials) if not trial.failed), self.trials[-1])
        planned_s = _planned_s(last.proposal.load)
        beyond_plan_s = max(last.outcome.took_s - last.outcome.start_s - planned_s, 0.0)
        return self.restart_s * proposal.restart + _planned_s(proposal.load) + beyond_plan_s

    @property
    def restart_s(self) -> float:
        """The slowest of the recent starts; the very first may have included a download."""
        starts_s = [trial.outcome.start_s for trial in self.trials if trial.proposal.restart and not trial.failed]
        return max((starts_s[1:] or starts_s)[-3:], default=0.0)


def _planned_s(load: Load) -> float:
    return load.warmup_s + (load.duration_s or 0.0)
