"""Says which schedules would break without a target or a user."""

from typing import Any

from django.contrib.auth.models import User
from django.dispatch import receiver

from console.core.removal import removal_checked
from console.schedules.models import Schedule
from console.targets.models import Target


@receiver(removal_checked, sender=Target)
def _without_target(row: Target, **_: Any) -> list[str]:
    fed = Schedule.objects.filter(rollout_target=row).exclude(target=row)
    return [
        *(f"The schedule {each} runs on {row}, and fails until it is given a new job." for each in row.schedules.all()),
        *(f"The schedule {each} rolls its winners out to {row}, and can do so no longer." for each in fed),
    ]


@receiver(removal_checked, sender=User)
def _without_author(row: User, **_: Any) -> list[str]:
    return [
        f"The schedule {each} acts as {row}, and fails until someone else edits and saves it."
        for each in Schedule.objects.filter(author_user=row)
    ]
