"""A schedule acts for whoever saved it last, with no more than the role that they had then and have now."""

from django.contrib.auth.models import User

from benchmarks.errors import BadInput
from console.accounts.actors import Actor, command_line_actor, current_actor
from console.accounts.roles import Role, role_of
from console.schedules.models import Schedule


def sign(schedule: Schedule) -> None:
    actor = current_actor()
    user = None if actor.via == command_line_actor().via else User.objects.filter(username=actor.name).first()
    schedule.author, schedule.author_role = actor.name, int(actor.role)
    schedule.author_user, schedule.author_is_user = user, user is not None


def actor_of(schedule: Schedule) -> Actor:
    role = Role(schedule.author_role)
    if schedule.author_is_user:
        role = min(role, role_of(schedule.author_user) if schedule.author_user else Role.NONE)
    if role < (needed := Role.ADMIN if schedule.is_privileged else Role.OPERATOR):
        raise BadInput(f"It takes an {needed}, and {schedule.author} is not one. Have one edit and save the schedule.")
    return Actor(schedule.author, schedule.signature, role)
