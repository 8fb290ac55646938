"""Drives a search against a target: ask, restart, measure, tell."""

import time
from typing import Any

import msgspec
from django.utils import timezone

from benchmarks.endpoint import Endpoint
from benchmarks.engines.knobs import format_knobs
from benchmarks.errors import CannotMeasure, Stopped
from benchmarks.launchers.base import Launcher
from benchmarks.reports.timeline import Point
from console.jobs.claims import Claim, ClaimLost
from console.jobs.models import State
from console.jobs.services import ending_for
from console.runs.measuring import measure_run
from console.runs.models import Run
from console.studies.models import Study
from console.studies.presenting import trial_line
from console.targets.launching import launcher_for
from tuner.searches import new_search
from tuner.searches.base import Outcome, Proposal

_MAX_FAILURES_IN_A_ROW = 3  # On an attached target, where no restart can mend anything.


def conduct(study: Study, claim: Claim) -> None:
    with launcher_for(study.spec, study.secrets) as launcher:
        _Conductor(study, claim, launcher).run()


class _Conductor:
    def __init__(self, study: Study, claim: Claim, launcher: Launcher) -> None:
        self._study, self._claim, self._launcher = study, claim, launcher
        self._plan = study.plan
        self._search = new_search(self._plan)
        self._runs: list[Run] = []
        self._endpoint: Endpoint | None = None
        self._began_at = time.monotonic()

    def run(self) -> None:
        while not self._should_stop() and (proposal := self._search.ask()):
            run = self._begin_trial(proposal)
            error = self._carry_out(run)
            if error is not None and not isinstance(error, CannotMeasure | Stopped):
                raise error
            if isinstance(error, Stopped):
                break
            report = None if error else run.report
            self._search.tell(Outcome(report=report, start_s=run.start_s, took_s=run.took_s or 0.0))
            self._save_standing()
            if error and self._is_hopeless(run):
                raise error
        if not self._claim.should_stop():
            if not self._search.trials:
                raise CannotMeasure("The budget ran out before the baseline was measured. Give a larger budget.")
            self._claim.save(self._study, ending=self._search.ending or "The budget is spent.")

    @property
    def _elapsed_s(self) -> float:
        return time.monotonic() - self._began_at

    def _should_stop(self) -> bool:
        return self._claim.should_stop() or self._elapsed_s > self._plan.budget_s

    def _begin_trial(self, proposal: Proposal) -> Run:
        before = self._runs[-1].knobs if self._runs else {}
        with self._claim.writing():
            run = Run.objects.create(
                **self._study.snapshot_fields(),
                study=self._study,
                number=len(self._runs) + 1,
                state=State.RUNNING,
                inline=True,
                started_at=timezone.now(),
                load_snapshot=msgspec.to_builtins(proposal.load),
                knobs=proposal.knobs,
                why=proposal.why,
                restarted=proposal.restart,
            )
            changes = {name: value for name, value in run.knobs.items() if before.get(name) != value}
            mark = {"number": run.number, "time_s": self._elapsed_s, "why": run.why, "restart": run.restarted}
            self._claim.emit("trial", mark | {"change": format_knobs(changes), "knobs": format_knobs(run.knobs)})
        self._runs.append(run)
        return run

    def _carry_out(self, run: Run) -> Exception | None:
        began_s = sum(trial.outcome.took_s for trial in self._search.trials)
        failure = None
        try:
            self._measure(run)
        except ClaimLost:
            raise
        except Exception as error:
            failure = error
        ending: dict[str, Any] = ending_for(failure) if failure else {"state": State.COMPLETED}
        self._claim.save(run, **ending, took_s=self._elapsed_s - began_s, ended_at=timezone.now())
        self._claim.emit("trial_ended", {"number": run.number, "text": trial_line(run)})
        return failure

    def _measure(self, run: Run) -> None:
        if run.restarted or self._endpoint is None:
            self._claim.phase(f"Trial {run.number}: {'starting the server' if run.restarted else 'connecting'}")
            before_s = self._elapsed_s
            try:
                self._endpoint = self._launcher.start(run.knobs, self._should_stop)
            finally:
                self._claim.save(run, start_s=self._elapsed_s - before_s)
        self._claim.phase(f"Trial {run.number}: measuring {format_knobs(run.knobs)}")

        def on_point(point: Point) -> None:
            self._claim.emit("tick", point | {"trial": run.number, "time_s": round(self._elapsed_s, 2)})

        measure_run(
            run,
            self._claim,
            launcher=self._launcher,
            endpoint=self._endpoint,
            should_stop=self._should_stop,
            on_point=on_point,
        )

    def _is_hopeless(self, run: Run) -> bool:
        """A baseline that never served a request is a mistake in the setup, which every other trial would share."""
        if run.number == 1:
            return not (run.report and run.report["requests"]["ok"])
        recent = self._search.trials[-_MAX_FAILURES_IN_A_ROW:]
        return not self._plan.restarts_engine and sum(trial.failed for trial in recent) == _MAX_FAILURES_IN_A_ROW

    def _save_standing(self) -> None:
        baseline, best = self._search.baseline(), self._search.best()
        self._claim.save(
            self._study,
            baseline=baseline and self._runs[baseline.number - 1],
            best=best and self._runs[best.number - 1],
            verdict=self._search.verdict() or "",
            simulated=any(run.simulated for run in self._runs),
        )
        self._claim.emit("standing", {})
