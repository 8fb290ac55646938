"""Carries out a run: the one path from a Run row to its records and report."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
from django.utils import timezone

from benchmarks.endpoint import Endpoint
from benchmarks.engines.knobs import engine_part
from benchmarks.errors import CannotMeasure, Stopped
from benchmarks.http_client import unless_stopped
from benchmarks.launchers.base import Launcher
from benchmarks.load.generator import LoadGenerator, Progress
from benchmarks.load.traffic import Traffic
from benchmarks.power.draw import latest_watts
from benchmarks.records import Records
from benchmarks.reports.timeline import Point, Timeline, power_figures
from benchmarks.servers.discovery import discover
from benchmarks.servers.measurement import measure, with_idle_power
from benchmarks.workloads.spec import Load
from console.jobs.claims import Claim
from console.jobs.events import charted_s
from console.jobs.models import State
from console.jobs.registry import executes
from console.jobs.services import ending_for
from console.runs.models import LoadJob, Run
from console.runs.records import recover_run, report_fields, store_records
from console.runs.shares import SpreadLoad
from console.targets.selectors import given_meter
from console.targets.servers import launcher_for
from console.workloads.services import with_data

_DEATH_NOTICE_S = 0.5  # A server's sockets close a moment before its supervisor reports the exit.


@executes(Run, recovery=recover_run)
def execute_run(run: Run, claim: Claim) -> None:
    claim.phase("Starting the server" if run.spec.command else "Connecting")
    with launcher_for(run, claim) as launcher:
        endpoint = launcher.start(run.knobs, claim.should_stop)
        claim.phase("Measuring")
        tick = partial(claim.emit, "tick")
        measure_run(run, claim, launcher=launcher, endpoint=endpoint, should_stop=claim.should_stop, on_point=tick)
    require_evidence(run)


def measure_run(
    run: Run,
    claim: Claim,
    *,
    launcher: Launcher,
    endpoint: Endpoint,
    should_stop: Callable[[], bool],
    on_point: Callable[[Point], None],
    is_lost: Callable[[Records], bool] = lambda ended: False,
    traffic: Traffic | None = None,
    is_glimpse: bool = False,
) -> None:
    """Whatever goes wrong once the load has begun, the records and their report are saved before it is raised.

    With `traffic`, it takes over what is flowing, and leaves its own load flowing.
    """
    try:
        server = unless_stopped(lambda: discover(endpoint, run.spec.model, run.spec.engine_name), should_stop)
    except CannotMeasure as error:
        raise _death(run, launcher) or error from None
    claim.save(run, server=msgspec.to_builtins(server), simulated=server.is_simulated)
    last_sent_s = math.inf if traffic else run.load.last_sent_s
    timeline = Timeline(run.slo, is_filling=not (traffic and traffic.plan), last_sent_s=last_sent_s)
    lost, is_spread = False, run.load.workers > 1

    def must_end() -> bool:
        return should_stop() or launcher.death() is not None

    def on_progress(progress: Progress) -> None:
        nonlocal lost
        lost = is_lost(progress.records)
        point = timeline.add(progress.records, time_s=progress.elapsed_s, in_flight=progress.in_flight)
        if log := progress.power:
            point |= power_figures(log, latest_watts(log, progress.elapsed_s), server_is_simulated=server.is_simulated)

        def store() -> None:
            if not is_spread:  # Each worker stores its own.
                store_records(run, progress.records)
            on_point(point)

        claim.write(store)

    meter = given_meter(run.spec.holding(run.spec.knobs | engine_part(run.knobs)), claim.job)
    meter = meter and msgspec.structs.replace(meter, gpu_count=run.gpus)
    here = partial(traffic.generator, is_glimpse=is_glimpse) if traffic else LoadGenerator
    conditions, failure = measure(
        endpoint=endpoint,
        server=server,
        workload=with_data(run.workload),
        load=run.load,
        meter=meter,
        new_generator=partial(SpreadLoad, run, claim) if is_spread else partial(here, should_stop=should_stop),
        flowing=traffic.plan if traffic else None,
        on_progress=on_progress,
        should_stop=lambda: lost or must_end(),
    )
    is_metered = conditions.power and conditions.power.cards and not failure and conditions.stopped_at_s is None
    if is_metered and run.spec.idle_s and not run.study_id:  # A study's budget is for its trials.
        claim.phase("Measuring idle power")
        conditions = with_idle_power(
            conditions, endpoint=endpoint, server=server, meter=meter, idle_s=run.spec.idle_s, should_stop=must_end
        )
    claim.save(run, **claim.patiently(lambda: report_fields(run, conditions)))
    had_errors = not run.report or run.report["requests"]["failed"]
    if failure := (_death(run, launcher) if had_errors else None) or failure:
        raise failure
    if conditions.stopped_at_s is not None and not lost:
        raise launcher.death() or Stopped


def _death(run: Run, launcher: Launcher) -> CannotMeasure | None:
    if run.spec.command and not launcher.death():
        time.sleep(_DEATH_NOTICE_S)
    return launcher.death()


def require_evidence(run: Run) -> None:
    if not run.report or not run.report["requests"]["sent"]:
        raise CannotMeasure("No request was due in the window. Raise the rate or the duration, or shorten the warm-up.")
    if not run.report["requests"]["ok"] and not run.slo:  # With an SLO, that is a result: it is missed.
        error = run.report["errors"][0]
        raise CannotMeasure(
            f"All {run.report['requests']['sent']:,} requests failed ({error['kind']}: {error['example']}). "
            "Check the server's log, or lower the load."
        )


class RunSeries:
    """The runs that a job makes under its own claim, as a study does its trials. They share the job's one chart."""

    def __init__(self, job: LoadJob, claim: Claim) -> None:
        self._job, self._claim = job, claim
        self._origin = time.monotonic() - charted_s(job.stream)  # A resumed job's chart goes on from where it was.

    def clock(self) -> dict[str, float]:
        return {"time_s": round(time.monotonic() - self._origin, 2)}

    def new_run(self, load: Load, **fields: Any) -> Run:
        """Not yet saved. It is never queued."""
        # Its target may have been deleted since.
        self._job.target_id = self._claim.patiently(self._job.row().values_list("target", flat=True).get)
        begun = {"state": State.RUNNING, "inline": True, "started_at": timezone.now()}
        return Run(**self._job.snapshot_fields() | begun | fields, load_snapshot=msgspec.to_builtins(load))

    def end_run(self, run: Run, failure: Exception | None, **values: Any) -> None:
        ending = ending_for(failure) if failure else {"state": State.COMPLETED}
        self._claim.save(run, **ending, **values, ended_at=timezone.now())
