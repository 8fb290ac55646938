"""The one format of an error."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar

from django.core.exceptions import NON_FIELD_ERRORS, SuspiciousOperation
from django.core.exceptions import ValidationError as InvalidModel
from django.db import IntegrityError, InterfaceError, OperationalError
from django.forms import BaseForm
from django.http import Http404, HttpRequest, JsonResponse
from django.http.multipartparser import MultiPartParserError
from ninja.errors import HttpError, ValidationError

from benchmarks.errors import BadInput, TailtunerError

logger = logging.getLogger(__name__)

Row = TypeVar("Row")

STATUSES = {
    "bad_input": 400,
    "unauthorized": 401,
    "forbidden": 403,
    "not_found": 404,
    "wrong_method": 405,
    "conflict": 409,
    "unknown_outcome": 409,
    "gone": 410,
    "too_large": 413,
    "failed": 424,
    "too_many_calls": 429,
    "bug": 500,
    "unavailable": 503,
}
# From the names that services blame to those of the bodies.
_FIELDS = {"settings": "knobs", "changes": "knobs", "command": "launch", "least_severity": "severity"}


class Refusal(Exception):
    def __init__(self, code: str, message: str, *, field: str | None = None) -> None:
        super().__init__(message)
        self.code, self.field = code, field


def error_response(code: str, message: str, *, field: str | None = None, **headers: str) -> JsonResponse:
    error = {"code": code, "message": message, "field": field}
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    return JsonResponse({"error": error}, status=STATUSES[code], headers=named)


def found(look_up: Callable[[Any], Row], key: Any) -> Row:
    """For what a path names. What a body names is bad input instead."""
    try:
        return look_up(key)
    except BadInput as error:
        raise Refusal("not_found", str(error)) from None


def check_form(form: BaseForm, **renamed: str) -> None:
    """For a subject whose checks are its page's form."""
    for name, errors in form.errors.items():
        raise BadInput(str(errors[0]), field=None if name == NON_FIELD_ERRORS else renamed.get(name, name))


def answer_error(request: HttpRequest, error: Any) -> JsonResponse:
    match error:
        case Refusal():
            return error_response(error.code, str(error), field=error.field)
        case BadInput():
            return error_response("bad_input", str(error), field=_FIELDS.get(error.field or "", error.field))
        case TailtunerError():
            return error_response("failed", str(error))
        case ValidationError():
            return _invalid(error.errors[0])
        case InvalidModel() if hasattr(error, "error_dict"):
            field, messages = next(iter(error.message_dict.items()))
            return error_response("bad_input", f"{field}: {messages[0]}", field=field)
        case Http404():
            return error_response("not_found", f"There is nothing at {request.path}. List what there is, one level up.")
        case HttpError() | SuspiciousOperation() | MultiPartParserError():
            message = "The request cannot be read. Send JSON, or a form where there is a file."
            return error_response("bad_input", message)
    logger.error("An API call failed: %s %s", request.method, request.path, exc_info=error)
    if isinstance(error, IntegrityError):
        return error_response("conflict", "Someone else changed this at the same moment. Read it, and try again.")
    if isinstance(error, OperationalError | InterfaceError):
        return error_response("unavailable", "The console's database does not answer. Try again.", Retry_After="2")
    return error_response("bug", "tailtuner hit a bug of its own. Please report it, with the console's log.")


def _invalid(problem: dict[str, Any]) -> JsonResponse:
    """A place begins with where the value came from, and for a body with the name of our parameter."""
    source, *place = problem["loc"]
    names = place[1:] if source == "body" else place
    field = ".".join(str(name) for name in names if name not in ("str", "int", "float", "bool")) or None
    remedy = {
        "missing": "It is required. Give it.",
        "extra_forbidden": "There is no such field. /api/v1/docs lists those that there are.",
    }.get(problem["type"], problem["msg"] + ".")
    return error_response("bad_input", f"{field or 'The body'}: {remedy}", field=field)
