"""What a rollout's outcome means for its target."""

from console.rollouts.models import Outcome, Rollout
from console.serving.history import note_return, settle_trial
from console.serving.models import Standing
from console.targets.models import Target


def settle(rollout: Rollout, target: Target, outcome: Outcome, reason: str) -> None:
    """Call it in a transaction. Until now the settings in force were the old ones, which a crash falls back to."""
    if outcome == Outcome.ROLLED_BACK:
        note_return(target, rollout.good_knobs, why=f"{rollout} was rolled back", link=rollout.get_absolute_url())
    elif outcome == Outcome.PROMOTED:
        settle_trial(target, Standing.GOOD)
    target.knobs = rollout.good_knobs if outcome == Outcome.ROLLED_BACK else rollout.after_knobs
    target.save(update_fields=["knobs"])
    rollout.conclude(outcome, reason)
