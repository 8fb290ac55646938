"""The load at which an SLO breaks, where other runs measured that."""

from benchmarks.engines.knobs import engine_part
from console.factsheets.document import BreakingPoint, LoadMark
from console.jobs.models import State
from console.runs.models import Run
from console.studies.models import Study
from tuner.searches import SWEEP

_LATEST_SWEEPS = 50


def breaking_point(run: Run) -> BreakingPoint | None:
    """From the run's own study, or else from the latest sweep of the same server, workload and SLO."""
    if not run.slo_specs or run.load.replays_trace or run.scenario or run.imported_from:
        return None
    sweeps = Study.objects.filter(target=run.target, plan_snapshot__strategy=SWEEP)[:_LATEST_SWEEPS]
    for study in [run.study] if run.study else (each for each in sweeps if _is_like(each, run)):
        trials = study.trials.filter(state=State.COMPLETED, counts=True).for_listing()
        if found := _among([trial for trial in trials if _differs_only_in_load(trial, run)], study):
            return found
    return None


def _is_like(sweep: Study, run: Run) -> bool:
    same_server = all(getattr(sweep.spec, name) == getattr(run.spec, name) for name in ("url", "command", "launcher"))
    return same_server and sweep.workload == run.workload and set(sweep.slo_specs) == set(run.slo_specs)


def _differs_only_in_load(trial: Run, run: Run) -> bool:
    def traits(each: Run) -> object:
        load = each.load
        arrivals = load.rate_rps and (load.arrivals, load.burstiness, load.max_in_flight)
        return each.server, each.launched_knobs or engine_part(each.knobs), arrivals

    return traits(trial) == traits(run)


def _among(trials: list[Run], study: Study) -> BreakingPoint | None:
    def mark(trial: Run) -> LoadMark:
        return LoadMark(load=trial.load.concurrency or trial.load.rate_rps or 0, run=trial.pk)

    if len({mark(trial).load for trial in trials}) < 2:
        return None
    missed = [mark(each) for each in trials if (each.report or {})["verdict"] == "missed" or each.was_cut_as_lost]
    broke = min(missed, key=lambda each: each.load, default=None)
    within = [mark(each) for each in trials if (each.report or {})["within_slo"]]
    held = max((each for each in within if not broke or each.load < broke.load), key=lambda m: m.load, default=None)
    if not (held or broke):
        return None
    knob = "concurrency" if trials[0].load.concurrency else "rate"
    return BreakingPoint(knob=knob, found_by=f"{study} of {study.created_at:%Y-%m-%d}", held=held, broke=broke)  # type: ignore[arg-type]
