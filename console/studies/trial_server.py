"""The server that a study's trials share: started when a trial needs it, and left drained for the next."""

import time
from collections.abc import Callable
from functools import partial

from benchmarks.endpoint import Endpoint
from benchmarks.engines.knobs import format_knobs
from benchmarks.errors import BadInput, CannotMeasure
from benchmarks.http_client import unless_stopped
from benchmarks.launchers.base import Launcher
from benchmarks.reports.timeline import Point
from benchmarks.servers.discovery import generates
from benchmarks.servers.metrics import wait_until_drained
from console.jobs.claims import Claim
from console.runs.jobs import measure_run, require_evidence
from console.runs.models import Run
from tuner.searches import AUTO
from tuner.trials import EarlyStop, EarlyStopRule

_LONGEST_HANG_CHECK_S = 30.0


class TrialServer:
    def __init__(self, launcher: Launcher, claim: Claim) -> None:
        self._launcher, self._claim = launcher, claim
        self._endpoint: Endpoint | None = None

    @property
    def is_up(self) -> bool:
        return self._endpoint is not None

    def check_flags(self, knob_names: list[str], should_stop: Callable[[], bool]) -> None:
        if knob_names:
            self._claim.phase("Checking the engine's flags")
            self._launcher.check_knobs(knob_names, should_stop)

    def measure(
        self,
        run: Run,
        loss_rule: EarlyStopRule | None,
        *,
        should_stop: Callable[[], bool],
        on_point: Callable[[Point], None],
    ) -> None:
        endpoint = self._endpoint if self._endpoint and not run.restarted else self._start(run, should_stop)
        self._claim.phase(f"Trial {run.number}: measuring {format_knobs(run.knobs)}")
        try:
            measure_run(
                run,
                self._claim,
                launcher=self._launcher,
                endpoint=endpoint,
                should_stop=should_stop,
                on_point=on_point,
                is_lost=EarlyStop(loss_rule, run.slo, run.load).add,
            )
        except BadInput as error:
            if error.field == "prompt_tokens" and run.number != 1:  # llama.cpp divides its context among its slots.
                raise CannotMeasure(str(error)) from None
            raise
        if run.study and run.study.plan.strategy != AUTO:  # It repeats a trial that was too short; the others cannot.
            require_evidence(run)
        unless_stopped(partial(self._settle, run, endpoint), should_stop)

    def _start(self, run: Run, should_stop: Callable[[], bool]) -> Endpoint:
        self._claim.phase(f"Trial {run.number}: {'starting the server' if run.restarted else 'connecting'}")
        self._endpoint, began_at = None, time.monotonic()
        try:
            self._endpoint = self._launcher.start(run.knobs, should_stop)
        finally:
            self._claim.save(run, start_s=time.monotonic() - began_at)
        return self._endpoint

    def _settle(self, run: Run, endpoint: Endpoint) -> None:
        assert run.report
        assert run.server
        model, patience_s = run.server["model"], min(run.load.timeout_s, _LONGEST_HANG_CHECK_S)
        shows_metrics = bool(run.report["server_metrics"])
        if shows_metrics:
            wait_until_drained(endpoint, model, timeout_s=patience_s)
        # Left-over work that the server does not report is ahead of this one request, so it drains the server too.
        may_hold_work = not run.report["requests"]["ok"] or run.load.last_sent_s > run.load.last_due_s
        in_doubt = run.report["errors"] or (may_hold_work and not shows_metrics)
        if in_doubt and not generates(endpoint, model, run.workload.api, timeout_s=patience_s):
            log = self._launcher.log_tail()
            raise self._launcher.death() or CannotMeasure(
                f"The server stopped answering: even with the load gone, it gave no token within {patience_s:g} s. "
                "Check the server." + (f"\nThe end of its log:\n{log}" if log else "")
            )
