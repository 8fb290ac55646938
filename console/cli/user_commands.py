"""The flags of `tailtuner user` and `tailtuner login-link`."""

from typing import Any

from console.accounts.roles import ROLE_NAMES
from console.cli.flags import add_json
from console.cli.flags import add_actions, add_command


def add_user(commands: Any) -> None:
    actions = add_actions(commands, "user", "manage users")
    add = add_command(
        actions,
        "add",
        "users:add",
        "add a user, with a password from TAILTUNER_PASSWORD, a prompt or standard input",
        "tailtuner user add NAME --role operator",
        "tailtuner user add admin --role admin --if-missing < password.txt",
    )
    role = add_command(actions, "role", "users:role", "change a user's role", "tailtuner user role NAME admin")
    password = add_command(
        actions,
        "password",
        "users:password",
        "set a user's password, given as for add",
        "tailtuner user password admin",
    )
    disable = add_command(actions, "disable", "users:set_active", "keep a user out", "tailtuner user disable intern")
    enable = add_command(actions, "enable", "users:set_active", "let a user in again", "tailtuner user enable intern")
    remove = add_command(actions, "remove", "users:remove", "delete a user", "tailtuner user remove intern")
    for parser in (add, role, password, disable, enable, remove):
        parser.add_argument("name")
    for parser in (add, password):
        parser.add_argument("--no-password", action="store_true", help="for single sign-on or login links")
    add.add_argument("--role", choices=ROLE_NAMES, default="viewer", help="default: viewer")
    add.add_argument("--if-missing", action="store_true", help="leave a user of that name as it is, and exit 0")
    role.add_argument("role", choices=ROLE_NAMES)
    disable.set_defaults(is_active=False)
    enable.set_defaults(is_active=True)
    add_json(add_command(actions, "list", "users:listing", "list the users", "tailtuner user list --json"))


def add_login_link(commands: Any) -> None:
    parser = add_command(
        commands, "login-link", "users:login_link", "print a link that logs in once", "tailtuner login-link"
    )
    parser.add_argument("username", nargs="?", help="default: the first admin")
    parser.add_argument("--console", default="http://127.0.0.1:8000", metavar="URL")
