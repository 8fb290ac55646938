"""Making, finding and revoking tokens."""

import secrets
from datetime import timedelta
from typing import Any

from django.contrib.auth.models import User
from django.db.models import QuerySet
from django.utils import timezone

from benchmarks.errors import BadInput
from console.accounts.roles import Role, current_actor, role_of
from console.core.names import checked_name
from console.tokens.models import Token
from gateway.settings import digest_of

MOST_DAYS = 366

_PREFIX = "tailtuner_"  # So that a secret scanner can know one.
_USE_NOTED_EVERY = timedelta(minutes=1)


def make_token(user: User, name: str, *, role: Role, days: float) -> tuple[Token, str]:
    """With its secret, which nothing keeps."""
    name = checked_name(name, longest=60)
    if role > role_of(user):
        standing = f"has the role {role_of(user)}" if user.is_active else "is disabled"
        raise BadInput(f"{user} {standing}, so no token of theirs can be {role}. Choose a lower role.", field="role")
    if not 0 < days <= MOST_DAYS:
        raise BadInput(f"A token lasts more than 0 days, and at most {MOST_DAYS}.", field="days")
    secret, expires_at = _PREFIX + secrets.token_hex(32), timezone.now() + timedelta(days=days)
    known_by = {"digest": _digest(secret), "hint": secret[-4:]}
    return Token.objects.create(user=user, name=name, role=str(role), expires_at=expires_at, **known_by), secret


def token_for(secret: str) -> Token | None:
    return Token.objects.select_related("user").filter(digest=_digest(secret)).first()


def note_use(token: Token) -> None:
    if not token.last_used_at or token.last_used_at < timezone.now() - _USE_NOTED_EVERY:
        Token._base_manager.filter(pk=token.pk).update(last_used_at=timezone.now())


def visible_tokens() -> QuerySet[Token]:
    """One's own, or for an admin everybody's."""
    tokens, actor = Token.objects.select_related("user"), current_actor()
    return tokens if actor.is_admin else tokens.filter(user__username=actor.name)


def token_numbered(number: int) -> Token:
    if token := visible_tokens().filter(pk=number).first():
        return token
    raise BadInput(f"You have no token {number}. List them with: tailtuner token list")


def revoke(token: Token) -> None:
    if token.role_now > current_actor().role:
        raise BadInput(f"That token is {token.role_now}, which is above your role here. Revoke it in the console.")
    token.revoked_at = token.revoked_at or timezone.now()
    token.save(update_fields=["revoked_at"])


def token_json(token: Token) -> dict[str, Any]:
    times = {name: getattr(token, name) for name in ("created_at", "expires_at", "revoked_at", "last_used_at")}
    return {
        "token": token.pk,
        "name": token.name,
        "user": token.user.get_username(),
        "role": str(token.role_now or token.role),
        "state": token.state,
        "ends_with": token.hint,
    } | {name: moment and moment.isoformat(timespec="seconds") for name, moment in times.items()}


def _digest(secret: str) -> str:
    return digest_of(secret.encode(errors="replace"))
