"""Fills the database as a busy team would, by copying a few rows that were really made.

A new kind of row belongs here too, or the tests and timings of its list page see an empty list.
"""

import copy
from itertools import cycle, islice

from django.db import transaction

from benchmarks.slo import parse_slo
from benchmarks.workloads.spec import Load, Workload
from console.accounts.roles import acting_as, command_line_actor
from console.alerts.services import announce, fire
from console.factsheets.builders import run_factsheet
from console.factsheets.inputs import Inputs
from console.factsheets.services import publish
from console.gateways.models import Gateway, Member
from console.jobs.services import execute
from console.monitoring.services import save_monitor
from console.rollouts.models import Rollout
from console.runs.models import Run
from console.runs.services import load_job_fields, start_run
from console.schedules.job import ScheduledJob
from console.schedules.services import save_schedule
from console.slos.models import StoredSlo
from console.studies.services import start_study
from console.targets.models import Target
from console.whatif.bases import profile_basis
from console.whatif.question import Simulation
from console.whatif.services import ask
from console.workloads.models import StoredWorkload
from tests.support.measuring import SHORT
from tuner.searches import SearchSpec
from tuner.space import parse_dimension

SLO = parse_slo(["e2e:p99<=5s", "ttft:p95<=2s"])
_INLINE = {"slo": SLO, "created_by": "test", "inline": True}


def done(job):
    execute(job)
    job.refresh_from_db()
    assert job.state == "completed", job.error
    return job


def finished_study(target):
    """Of two short trials."""
    space = (parse_dimension(target.spec.engine.knob("concurrency"), "1,4"),)
    request = SearchSpec(space=space, start={"concurrency": 1}, strategy="grid")
    return done(start_study(request, target=target, workload=SHORT, load=Load(duration_s=0.5, warmup_s=0), **_INLINE))


def finished_what_if(duration_s=60):
    workload = Workload(prompt_tokens="32..400", output_tokens="16..64")
    asked = Simulation(load=Load(rate_rps=10, duration_s=duration_s, warmup_s=5))
    return done(ask(asked, basis=profile_basis("demo"), knobs={}, workload=workload, **_INLINE))


class Crowd:
    def __init__(self, emulator_url):
        self.target = Target.objects.create(name="emulated", url=emulator_url, gpu_model="H100", gpu_count=2)
        self.study, self.what_if = finished_study(self.target), finished_what_if()
        load = Load(concurrency=8, requests=40, warmup_s=0)
        self.run = done(start_run(target=self.target, workload=SHORT, load=load, **_INLINE))
        self.version = publish(run_factsheet(self.run, Inputs()), published_by="test")
        # The measured runs are brief, so their copies take the bulky parts of a simulated minute.
        minute = self.what_if.run
        self._bulk = {"charts": minute.charts, "conditions": minute.conditions}
        self._report = {key: minute.report[key] for key in ("tail", "ttft_ms", "tpot_ms", "e2e_ms")}

    @transaction.atomic
    def add_targets(self, count):
        """Each brings 50 runs: 25 benchmarks, two studies of 12 trials, and a what-if's. One of each other row too."""
        for number in range(first := Target.objects.count(), first + count):
            target = _saved_copy(self.target, name=f"target {number}")
            StoredSlo.objects.create(name=f"SLO {number}", objectives="e2e:p99<=5s")
            StoredWorkload.objects.create(name=f"workload {number}")
            self.add_runs(target, 25)
            for _ in range(2):
                self.add_study(target, trials=12)
            _saved_copy(self.what_if, run=_saved_copy(self.what_if.run))
            _saved_copy(self.version, series=f"target {target.pk}")
            _keep_watch(target)

    def add_runs(self, target, count):
        Run.objects.bulk_create(self._run_like(self.run, target=target) for _ in range(count))

    def add_study(self, target, *, trials):
        study = _saved_copy(self.study, target=target)
        originals = islice(cycle(self.study.trials.order_by("number")), trials)
        copies = Run.objects.bulk_create(
            self._run_like(trial, target=target, study=study, number=number)
            for number, trial in enumerate(originals, 1)
        )
        study.row().update(baseline=copies[0], best=copies[1])
        return study

    def _run_like(self, run, **changes):
        return _copy(run, **self._bulk, report=run.report | self._report, **changes)


def _keep_watch(target):
    load = Load(concurrency=1, duration_s=30)
    save_monitor(target, slo=list(map(str, SLO)))
    with acting_as(command_line_actor()):
        job = ScheduledJob.of(target=target, slo=SLO, workload=SHORT, load=load)
        save_schedule(f"nightly {target.pk}", cron="0 3 1 1 *", job=job, target=target)
    for raise_alert in (fire, announce):
        raise_alert(f"{raise_alert.__name__} {target.pk}", target=target, kind="latency", severity="page", title="Slow")
    Member.objects.create(gateway=Gateway.objects.create(name=f"gateway {target.pk}"), target=target)
    knobs = dict.fromkeys(("before_knobs", "after_knobs", "good_knobs"), {})  # noqa: RUF024
    done_with = {"state": "completed", "outcome": "promoted", "watch": "probe", "load_snapshot": {}}
    Rollout.objects.create(**load_job_fields(target, SLO, SHORT), **knobs, **done_with)


def _copy(row, **changes):
    twin = copy.copy(row)
    twin.pk, twin._state.adding = None, True
    twin._state.fields_cache.clear()
    for name, value in changes.items():
        setattr(twin, name, value)
    return twin


def _saved_copy(row, **changes):
    twin = _copy(row, **changes)
    twin.save()
    return twin
