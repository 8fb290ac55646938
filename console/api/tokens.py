"""No token makes another, which could outlive its revocation."""

from typing import Any, Literal

from django.http import HttpRequest
from ninja import Query

from console.accounts.roles import Role
from console.api.errors import found
from console.api.routing import Subject, needs
from console.api.schemas import Json, Number, Out, Page, Paging
from console.tokens import services

router = Subject("Tokens")


class TokenOut(Out):
    token: int
    name: str
    user: str
    role: str
    state: Literal["active", "expired", "revoked", "disabled"]
    expires_at: str


@router.get("/tokens", response=Page[TokenOut])
def list_tokens(request: HttpRequest, paging: Query[Paging], user: str | None = None) -> Json:
    """List your tokens, or as an admin everybody's."""
    rows = services.visible_tokens()
    return paging.page(rows if user is None else rows.filter(user__username=user), services.token_json)


@router.get("/tokens/current", response=TokenOut)
def get_current_token(request: Any) -> Json:
    """Read the token of this call, such as to see when it expires."""
    return services.token_json(request.token)


@router.delete("/tokens/{int:token}", response={204: None})
@needs(Role.VIEWER)
def revoke_token(request: HttpRequest, token: Number) -> None:
    """Revoke a token of yours, or as an admin anybody's."""
    services.revoke(found(services.token_numbered, token))
