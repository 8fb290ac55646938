"""What a target was tuned for, the energy that it was measured to use, and a workload like its traffic of today."""

import time
from typing import Any

from django.db.models import F, Q
from django.utils import timezone

from benchmarks.engines.knobs import engine_part
from benchmarks.errors import BadInput
from benchmarks.monitoring.drift import Tuning, lengths_like
from benchmarks.monitoring.histograms import LENGTHS
from benchmarks.units import HOUR_S
from console.choices.selectors import studies_of_variations
from console.jobs.launch import Launch
from console.jobs.models import State
from console.monitoring.history import windows_of
from console.monitoring.models import Monitor
from console.rollouts.models import Outcome, Rollout
from console.runs.models import Run
from console.slos.models import StoredSlo
from console.studies.models import Study
from console.workloads.models import StoredWorkload

_STUDIES_TRIED = _RUNS_TRIED = 10
_ENERGY_FIGURES = ("joules_per_request", "mean_watts")


def find_tuning(monitor: Monitor) -> Tuning | None:
    """From the latest study of the target, or of another whose winner it got. One with a knee comes first."""
    rolled_out = Rollout.objects.filter(target=monitor.target_id, outcome=Outcome.PROMOTED)
    is_own = Q(target=monitor.target_id) & ~Q(pk__in=studies_of_variations())
    studies = Study.objects.filter(is_own | Q(pk__in=rolled_out.values("study")), state=State.COMPLETED)
    bests = list(studies.exclude(best=None).values_list("best", flat=True)[:_STUDIES_TRIED])
    runs = Run.objects.filter(pk__in=bests).for_listing().order_by("-study")
    sound = [run for run in runs if run.report and run.report["requests"]["ok"] and run.report["throughput_rps"]]
    brought = {each.study_id: each.after for each in rolled_out.filter(study__best__in=bests).order_by("pk")}
    tunings = [_tuning(run, monitor, brought.get(run.study_id, run.spec.launch)) for run in sound]
    return next((each for each in tunings if each.knee_rps), next(iter(tunings), None))


def find_energy(monitor: Monitor) -> dict[str, Any] | None:
    """Of its latest benchmark, or best trial, with a meter and the settings in force. No meter reads real traffic."""
    spec, is_result = monitor.target.spec, Q(study=None) | Q(study__best=F("pk"))
    runs = Run.objects.filter(is_result, target=monitor.target_id, state=State.COMPLETED, imported_from="")
    for run in runs.for_listing().order_by("-pk")[:_RUNS_TRIED]:
        if not (energy := (run.report or {}).get("energy")) or run.scenario or not run.ended_at:
            continue
        ran = run.launched_knobs or run.spec.knobs | engine_part(run.knobs)
        if ran == (spec.own_knobs or spec.knobs) and spec.has_base(run.spec.launch) and run.spec.url == spec.url:
            ends = (max(1 - energy["uncertainty"], 0), 1 + energy["uncertainty"])
            figures = {key: energy[key] and [energy[key] * end for end in ends] for key in _ENERGY_FIGURES}
            origin = {"run": run.pk, "load": run.load_text, "at_s": run.ended_at.timestamp()}
            return origin | {"simulated": energy["source"] == "simulated"} | figures
    return None


def live_workload(monitor: Monitor) -> StoredWorkload:
    """Stores one with the lengths of the last hour, unless there is one like it."""
    tally = windows_of(monitor.status, [HOUR_S], time.time())[HOUR_S].tally
    lengths = {key: lengths_like(tally[key]) for key in LENGTHS}
    if not all(lengths.values()):
        raise BadInput("No request's lengths were seen in the last hour. Choose a workload yourself.")
    name = f"{monitor.target.name[:70]}, live {timezone.now():%Y-%m-%d %H:%M:%S}"
    plain = StoredWorkload.objects.filter(shared_prefix_tokens=0, turns="", extra_body="", file__isnull=True)
    alike = plain.filter(**lengths).first()
    return alike or StoredWorkload.objects.update_or_create(name=name, defaults=lengths)[0]


def stored_slo_of(monitor: Monitor) -> StoredSlo:
    alike = monitor.stored_slo or StoredSlo.objects.filter(objectives=monitor.objectives).first()
    name = f"{monitor.target.name[:70]}, {timezone.now():%Y-%m-%d %H:%M:%S}"
    return alike or StoredSlo.objects.update_or_create(name=name, defaults={"objectives": monitor.objectives})[0]


def _tuning(run: Run, monitor: Monitor, launch: Launch) -> Tuning:
    """`launch` has the command and image that the run stands for, on this target."""
    assert run.report
    assert run.study_id
    report, succeeded, spec = run.report, run.report["requests"]["ok"], monitor.target.spec
    is_in_force = run.launched_knobs == (spec.own_knobs or {}) and spec.has_base(launch)
    holds_today = report["within_slo"] and is_in_force and set(monitor.slo) <= set(run.slo)
    return Tuning(
        study=run.study_id,
        prompt_tokens=report["prompt_tokens"] / succeeded,
        output_tokens=report["output_tokens"] / succeeded,
        rate_rps=report["throughput_rps"],
        knee_rps=report["goodput_rps"] if holds_today else None,
        is_closed_loop=run.load.concurrency is not None,
        simulated=run.simulated,
    )
