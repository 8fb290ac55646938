"""What other apps ask about rollouts."""

import statistics

from benchmarks.engines.knobs import Knobs
from benchmarks.vllm_plugin import ADMISSION_KNOBS
from console.jobs.launch import Launch
from console.jobs.models import ACTIVE_STATES, State
from console.rollouts.models import UNDECIDED, Outcome, Rollout, Step, freeze_checked
from console.runs.models import Run
from console.studies.models import Study
from console.targets.models import Target
from console.targets.selectors import is_serving

_RECENT_STARTS = 10


def is_overtaken(rollout: Rollout) -> bool:
    """Its outcome says which settings are in force, and that no longer holds."""
    target, ended_at = rollout.target, rollout.ended_at
    if target and rollout.handover and rollout.outcome == Outcome.ROLLED_BACK:  # Its owners did that, after its end.
        return not target.spec.has_change(rollout.after, rollout.before)
    return bool(target and ended_at and target.history.filter(since__gt=ended_at).exists())


def awaits_decision(rollout: Rollout) -> bool:
    """A later rollout, or stopping the target, decides it too."""
    target = rollout.target
    if rollout.outcome not in UNDECIDED or rollout.is_active or not target or not is_serving(target):
        return False
    later = target.rollout_set.filter(pk__gt=rollout.pk)
    has_moved_on = later.exclude(step=Step.BEFORE).exists() or later.filter(state__in=ACTIVE_STATES).exists()
    return target.spec.has(rollout.after) and not has_moved_on


def is_waiting(rollout: Rollout) -> bool:
    """It has watched the old settings, and now the Deployment's owners are to apply the change."""
    return bool(rollout.is_active and rollout.step == Step.BEFORE and rollout.waits_until_s)


def restart_s(target: Target, study: Study | None = None) -> float | None:
    """How long a restart lately took: of this target in rollouts, or else in trials. None if none was timed."""
    applied = target.rollout_set.filter(outcome__in=(Outcome.PROMOTED, Outcome.PAUSED))[:_RECENT_STARTS]
    times_s = [each for outages_s in applied.values_list("outages_s", flat=True) for each in outages_s]
    for trials in (Run.objects.filter(target=target), *([study.trials.all()] if study else [])):
        restarted = trials.filter(restarted=True, state=State.COMPLETED, start_s__gt=0)
        times_s = times_s or list(restarted.values_list("start_s", flat=True)[:_RECENT_STARTS])
    return statistics.median(times_s) if times_s else None


def new_admission_limits(target: Target, launch: Launch) -> Knobs:
    in_force, knobs = target.spec.own_knobs or target.knobs, target.spec.launching(launch).own_knobs or launch.knobs
    return {name: value for name, value in knobs.items() if name in ADMISSION_KNOBS and value != in_force.get(name)}


def why_frozen(target: Target) -> str:
    """Why no change should be made to it without a person. Empty if one may."""
    return " ".join(reason for _, reason in freeze_checked.send(Target, target=target) if reason)
