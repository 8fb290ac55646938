"""Signs a call in by its token. The API takes no cookie, so no other site can make a browser call it."""

import math
import time
from collections.abc import Callable
from typing import Any

from django.conf import settings
from django.contrib.auth.models import AnonymousUser
from django.core.cache import cache
from django.db import InterfaceError, OperationalError
from django.http import HttpRequest, HttpResponse

from console.accounts.access import View, access_of, request_role
from console.accounts.roles import Role
from console.api.errors import answer_error, error_response
from console.api.limits import MOST_BODY_BYTES, MOST_UPLOAD_BYTES
from console.tokens.models import Token
from console.tokens.services import note_use, token_for

PREFIX = "/api/v1/"
DOCS_PATH = f"{PREFIX}docs"  # A page, like any other.

_WINDOW_S = 60


class TokenMiddleware:
    def __init__(self, get_response: Callable[[HttpRequest], HttpResponse]) -> None:
        self._get_response = get_response

    def __call__(self, request: Any) -> HttpResponse:
        if not _is_call(request):
            return self._get_response(request)
        try:
            token = _sign_in(request)
        except (OperationalError, InterfaceError) as error:
            return answer_error(request, error)
        response = (token and _too_frequent(token)) or _too_large(request) or self._get_response(request)
        if response.status_code == 405:
            allowed = response["Allow"]
            response = error_response("wrong_method", f"This path takes {allowed}.", Allow=allowed)
        elif response.status_code == 404 and not request.resolver_match:
            response = error_response("not_found", f"There is no such path. {DOCS_PATH} lists them.")
        response.headers.setdefault("Cache-Control", "no-store")
        return response

    def process_view(self, request: Any, view: View, *_: Any) -> HttpResponse | None:
        """Refuses in JSON what AccessMiddleware would refuse with a page."""
        if not _is_call(request) or not (access := access_of(view)):
            return None
        role, needed = request_role(request), access.needed_for(request.method)
        if role >= needed:
            return None
        if role:
            return error_response("forbidden", refusal_of(needed, role))
        why = f"The token is {request.token.state}." if request.token else "No token that this console knows was sent."
        remedy = "Make one on its Tokens page, and send it as Authorization: Bearer TOKEN."
        return error_response("unauthorized", f"{why} {remedy}", WWW_Authenticate="Bearer")


def refusal_of(needed: Role, role: Role) -> str:
    return f"That takes the role {needed}, and this token's is {role}. Use one with a higher role."


def _is_call(request: HttpRequest) -> bool:
    return request.path.startswith(PREFIX) and request.path != DOCS_PATH


def _sign_in(request: Any) -> Token | None:
    scheme, _, secret = request.headers.get("authorization", "").partition(" ")
    token = request.token = token_for(secret.strip()) if scheme.lower() == "bearer" else None
    request.role_limit = token.role_now if token else Role.NONE
    if not (token and request.role_limit):
        request.user = AnonymousUser()
        return None
    request.user, request.via = token.user, f"token {token.name}"
    note_use(token)
    return token


def _too_frequent(token: Token) -> HttpResponse | None:
    """Counted in this process, since a count in the database would make every reader a writer."""
    window, elapsed_s = divmod(time.time(), _WINDOW_S)
    cache.add(key := f"calls-{token.digest}-{window}", 0, 2 * _WINDOW_S)
    if cache.incr(key) <= settings.API_CALLS_PER_MINUTE:
        return None
    wait_s = math.ceil(_WINDOW_S - elapsed_s)
    message = f"A token may make {settings.API_CALLS_PER_MINUTE:,} calls a minute. Try again in {wait_s} s."
    return error_response("too_many_calls", message, Retry_After=str(wait_s))


def _too_large(request: HttpRequest) -> HttpResponse | None:
    most = MOST_UPLOAD_BYTES if request.content_type == "multipart/form-data" else MOST_BODY_BYTES
    length = request.headers.get("content-length", "")
    if length.isascii() and length.isdecimal() and int(length[:18]) > most:
        return error_response("too_large", f"The body is over {most / 2**20:g} MiB. Send less, or gzip a file.")
    return None
