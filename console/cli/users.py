"""`tailtuner user`."""

from argparse import Namespace

from django.contrib.auth.models import User

from console.accounts import services
from console.accounts.roles import role_named
from console.accounts.services import user_json
from console.cli import output
from console.cli.passwords import read_password


def add(options: Namespace) -> int:
    if options.if_missing and User.objects.filter(username=options.name).exists():
        output.say(f"The user {options.name} exists, and is left as it is.")
        return 0
    user = services.add_user(options.name, role=role_named(options.role), password=_password(options))
    output.say(f"Added the {options.role} {user}.")
    return 0


def listing(options: Namespace) -> int:
    users = [user_json(user) for user in User.objects.order_by("username")]
    if options.json:
        output.print_json({"users": users})
    elif users:
        rows = (
            [
                each["name"],
                each["role"],
                _yes(each["active"]),
                _yes(each["has_password"]),
                each["last_login"] or "never",
            ]
            for each in users
        )
        output.print_table(["Name", "Role", "Active", "Password", "Last login"], rows, text_columns=5)
    else:
        output.say("No users yet. Add one with: tailtuner user add NAME --role admin")
    return 0


def role(options: Namespace) -> int:
    services.change_user(services.user_named(options.name), role=role_named(options.role))
    output.say(f"{options.name} now has the role {options.role}.")
    return 0


def password(options: Namespace) -> int:
    services.set_password(services.user_named(options.name), _password(options))
    output.say(f"{'Removed' if options.no_password else 'Set'} the password of {options.name}.")
    return 0


def set_active(options: Namespace) -> int:
    services.change_user(services.user_named(options.name), is_active=options.is_active)
    output.say(f"{'Enabled' if options.is_active else 'Disabled'} {options.name}.")
    return 0


def remove(options: Namespace) -> int:
    services.remove_user(services.user_named(options.name))
    output.say(f"Removed {options.name}.")
    return 0


def login_link(options: Namespace) -> int:
    output.write(f"{options.console.rstrip('/')}{services.login_path(options.username)}\n")
    return 0


def _password(options: Namespace) -> str | None:
    return None if options.no_password else read_password()


def _yes(answer: bool) -> str:
    return "yes" if answer else "no"
