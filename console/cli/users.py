"""`tailtuner user`, `login-link` and `token`."""

from argparse import Namespace
from operator import itemgetter

from django.contrib.auth.models import User

from console.accounts import services
from console.accounts.roles import Role, granted_role, role_named, role_of
from console.accounts.services import first_admin, user_json, user_named
from console.alerts.messages import console_url
from console.cli import output
from console.cli.inputs import read_password
from console.core.removal import removal_warnings
from console.core.search import alphabetical
from console.tokens import services as tokens


def add(options: Namespace) -> None:
    if options.if_missing and User.objects.filter(username=options.name).exists():
        return output.say(f"The user {options.name} exists, and is left as it is.")
    user = services.add_user(options.name, role=role_named(options.role), password=_password(options))
    output.say(f"Added the {options.role} {user}.")


def listing(options: Namespace) -> None:
    users = [user_json(user) for user in sorted(User.objects.all(), key=lambda user: alphabetical(user.username))]
    headings = ["Name", "Role", "Active", "Password", "Last login"]
    rows = (
        [each["name"], each["role"], _yes(each["active"]), _yes(each["has_password"]), _when(each["last_login"])]
        for each in users
    )
    none = "No users yet. Add one with: tailtuner user add NAME --role admin"
    output.answer_with_table(options, {"users": users}, headings, rows, if_empty=none)


def role(options: Namespace) -> None:
    _change(options.name, role=role_named(options.role))
    output.say(f"{options.name} now has the role {options.role}.")


def password(options: Namespace) -> None:
    services.set_password(services.user_named(options.name), _password(options))
    output.say(f"{'Removed' if options.no_password else 'Set'} the password of {options.name}.")


def set_active(options: Namespace) -> None:
    _change(options.name, is_active=options.is_active)
    output.say(f"{'Enabled' if options.is_active else 'Disabled'} {options.name}.")


def remove(options: Namespace) -> None:
    warnings = removal_warnings(user := user_named(options.name))
    services.remove_user(user)
    output.say(" ".join([f"Removed {options.name}.", *warnings]))


def login_link(options: Namespace) -> None:
    console = options.console or console_url()
    output.write(f"{console.rstrip('/')}{services.login_path(options.username)}\n")


def add_token(options: Namespace) -> None:
    user = first_admin() if options.user is None else user_named(options.user)
    role = role_named(options.role) if options.role else granted_role(user)
    token, secret = tokens.make_token(user, options.name, role=role, days=options.days)
    if options.json:
        output.print_json(tokens.token_json(token) | {"secret": secret})
    else:
        output.note(f"Token {token.pk}: {role}, for {user}, until {token.expires_at:%Y-%m-%d}. It is not shown again.")
        output.write(secret + "\n")


def list_tokens(options: Namespace) -> None:
    found = list(map(tokens.token_json, tokens.visible_tokens()))
    headings = ["Token", "Name", "User", "Role", "State", "Expires", "Last used"]
    same = itemgetter("token", "name", "user", "role", "state")
    rows = ([*same(each), each["expires_at"][:10], (each["last_used_at"] or "never")[:10]] for each in found)
    none = "No tokens yet. Make one with: tailtuner token add NAME"
    output.answer_with_table(options, {"tokens": found}, headings, rows, if_empty=none)


def revoke_token(options: Namespace) -> None:
    tokens.revoke(token := tokens.token_numbered(options.token))
    output.answer(options, tokens.token_json(token), f"Revoked the token {token}.")


def _change(name: str, *, role: Role | None = None, is_active: bool | None = None) -> None:
    services.change_user(user := user_named(name), role=role, is_active=is_active)
    for warning in removal_warnings(user) if role_of(user) < Role.OPERATOR else ():
        output.note(warning)


def _password(options: Namespace) -> str | None:
    return None if options.no_password else read_password()


def _when(iso: str | None) -> str:
    return f"{iso[:10]} {iso[11:16]} UTC" if iso else "never"


def _yes(answer: bool) -> str:
    return "yes" if answer else "no"
