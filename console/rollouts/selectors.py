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
    if target and rollout.handover and rollout.outcome:  # Its owners' later commits and their revert are part of it.
        links = target.history.values_list("link", flat=True)[: 1 + (rollout.outcome == Outcome.ROLLED_BACK)]
        return rollout.get_absolute_url() not in links
    return bool(target and ended_at and target.history.filter(since__gt=ended_at).exists())


def is_undecided(rollout: Rollout) -> bool:
    """A later rollout's change, or stopping the target, decides it too."""
    target = rollout.target
    if rollout.outcome not in UNDECIDED or not target or not is_serving(target):
        return False
    is_in_force = rollout.is_on_trial(target) if rollout.handover else target.spec.has(rollout.after)
    return is_in_force and not target.rollout_set.filter(pk__gt=rollout.pk).exclude(step=Step.BEFORE).exists()


def awaits_decision(rollout: Rollout) -> bool:
    active = Rollout.objects.filter(target=rollout.target_id, state__in=ACTIVE_STATES)
    return is_undecided(rollout) and not active.exists()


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
