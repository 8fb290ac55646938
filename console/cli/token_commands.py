"""The flags of `tailtuner token`."""

from typing import Any

from console.accounts.roles import ROLE_NAMES
from console.cli.flags import add_actions, add_command, add_json


def add_token(commands: Any) -> None:
    summary = "manage tokens for the API and the remote command line"
    actions = add_actions(commands, "token", summary)
    add = add_command(
        actions,
        "add",
        "users:add_token",
        "make a token, and print it this once",
        "TAILTUNER_TOKEN=$(tailtuner token add ci --user deploy --role operator --days 30)",
    )
    add.add_argument("name", help="what it is for")
    add.add_argument("--user", help="default: the first admin")
    add.add_argument("--role", choices=ROLE_NAMES, help="default: the user's")
    add.add_argument("--days", type=float, default=90, help="until it expires (default 90)")
    listing = add_command(actions, "list", "users:list_tokens", "list the tokens", "tailtuner token list --json")
    revoke = add_command(actions, "revoke", "users:revoke_token", "end a token, at once", "tailtuner token revoke 3")
    revoke.add_argument("token", type=int, metavar="TOKEN", help="its number")
    for parser in (add, listing, revoke):
        add_json(parser)
