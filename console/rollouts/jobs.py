from benchmarks.errors import CannotMeasure, TailtunerError
from console.jobs.claims import Claim
from console.jobs.registry import executes
from console.rollouts.handover import HandoverRunner
from console.rollouts.models import Rollout
from console.rollouts.runner import RolloutRunner
from console.targets.launchers import handover_of
from console.targets.models import Target
from console.targets.selectors import CHANGEABLE
from console.targets.servers import ServerController, watchdog


@executes(Rollout)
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
    if rollout.wait_s and not rollout.has_begun and (handover := handover_of(target, rollout.after)):
        claim.save(rollout, handover=handover | {"settings": rollout.settings_text})
    try:
        with watchdog(rollout):
            (HandoverRunner if rollout.handover else RolloutRunner)(rollout, claim, controller).run()
    finally:
        controller.host.stop()
