from benchmarks.errors import BadInput, CannotMeasure, TailtunerError
from console.jobs.claims import Claim
from console.jobs.registry import executes
from console.rollouts.handover import HandoverRunner
from console.rollouts.models import Rollout, Watch
from console.rollouts.runner import RolloutRunner
from console.targets.launchers import handover_of
from console.targets.models import Target
from console.targets.selectors import CHANGEABLE
from console.targets.servers import ServerController, watchdog


def _recover(rollout: Rollout) -> None:
    rollout.refresh_from_db()
    if rollout.handover and not rollout.is_active:
        rollout.give_up("It was interrupted before its verdict.")


@executes(Rollout, recovery=_recover)
def execute_rollout(rollout: Rollout, claim: Claim) -> None:
    if rollout.outcome:
        return
    if not (target := Target.objects.filter(pk=rollout.target_id or 0).filter(CHANGEABLE).first()):
        raise CannotMeasure("The target was deleted, or is no longer managed. Add it again, and start a new rollout.")
    try:
        controller = ServerController(target, claim)
    except TailtunerError:
        claim.write(rollout.withdraw)
        raise
    # With nothing to wait for, it must still not claim a rollback that only its owners can make.
    has_it = target.spec.launcher.kubernetes and rollout.watch != Watch.NONE and not rollout.has_old
    if not rollout.has_begun and (rollout.wait_s or has_it):
        if handover := handover_of(target, rollout.after):
            claim.save(rollout, handover=handover | {"settings": rollout.settings_text})
        elif rollout.wait_s and not hasattr(rollout, "proposal"):  # Whoever gave --wait expects no patch of ours.
            raise BadInput(
                f"No owner of {target} is seen, so there is nobody to wait for. Leave out --wait for tailtuner to make "
                "the change, or give the target --gitops yes."
            )
    try:
        with watchdog(rollout):
            (HandoverRunner if rollout.handover else RolloutRunner)(rollout, claim, controller).run()
    finally:
        controller.host.stop()
