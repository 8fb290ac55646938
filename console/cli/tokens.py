"""`tailtuner token`."""

from argparse import Namespace

from console.accounts.roles import granted_role, role_named
from console.accounts.services import first_admin, user_named
from console.cli import output
from console.tokens import services as tokens


def add_token(options: Namespace) -> int:
    user = first_admin() if options.user is None else user_named(options.user)
    role = role_named(options.role) if options.role else granted_role(user)
    token, secret = tokens.make_token(user, options.name, role=role, days=options.days)
    if options.json:
        output.print_json(tokens.token_json(token) | {"secret": secret})
    else:
        output.note(f"Token {token.pk}: {role}, for {user}, until {token.expires_at:%Y-%m-%d}. It is not shown again.")
        output.write(secret + "\n")
    return 0


def list_tokens(options: Namespace) -> int:
    found = list(map(tokens.token_json, tokens.visible_tokens()))
    if options.json or not found:
        return output.answer(options, {"tokens": found}, "No tokens yet. Make one with: tailtuner token add NAME")
    rows = (
        [
            str(each["token"]),
            *(each[name] for name in ("name", "user", "role", "state")),
            each["expires_at"][:10],
            (each["last_used_at"] or "never")[:10],
        ]
        for each in found
    )
    output.print_table(["Token", "Name", "User", "Role", "State", "Expires", "Last used"], rows, text_columns=7)
    return 0


def revoke_token(options: Namespace) -> int:
    tokens.revoke(token := tokens.token_numbered(options.token))
    return output.answer(options, tokens.token_json(token), f"Revoked the token {token}.")
