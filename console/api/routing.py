"""Each operation's role, and the errors that all of them share."""

from collections.abc import Callable
from typing import Any, TypeVar

from django.http import HttpResponse
from ninja import Router

from console.accounts.roles import Role

Operation = TypeVar("Operation", bound=Callable[..., Any])

_ERROR = {
    "description": "A refusal",
    "content": {"application/json": {"schema": {"$ref": "#/components/schemas/Error"}}},
}


def warn(response: HttpResponse, warnings: list[str]) -> None:
    """For an answer that has no body."""
    if warnings:
        response["Tailtuner-Warning"] = " ".join(" ".join(warnings).split()).encode("ascii", "backslashreplace")


class Subject(Router):
    """Reading takes a viewer and changing an operator, unless `least` or `needs` says otherwise."""

    def __init__(self, name: str, *, least: Role = Role.VIEWER) -> None:
        super().__init__(tags=[name])
        self._least = least

    def add_api_operation(self, path: str, methods: list[str], view_func: Callable[..., Any], **options: Any) -> None:
        usual = max(self._least, Role.VIEWER if methods == ["GET"] else Role.OPERATOR)
        role = view_func.__dict__.setdefault("role", usual)
        summary, _, more = (view_func.__doc__ or "").partition("\n")
        extra = options["openapi_extra"] or {}
        responses = extra.get("responses", {}) | {"4XX": _ERROR}
        options |= {
            "operation_id": view_func.__name__,
            "summary": summary.rstrip("."),
            "description": " ".join([*more.split(), f"Role: {role}."]),
            "exclude_unset": True,
            "openapi_extra": {"responses": responses, "x-role": str(role), "security": [{"token": []}]},
        }
        super().add_api_operation(path, methods, view_func, **options)


def needs(role: Role) -> Callable[[Operation], Operation]:
    def mark(operation: Operation) -> Operation:
        operation.__dict__["role"] = role
        return operation

    return mark


def gives_file(*content_types: str) -> dict[str, Any]:
    """An operation's options, for one that answers with something other than JSON."""
    content: dict[str, Any] = {each: {"schema": {}} for each in content_types}
    return {"response": {200: None}, "openapi_extra": {"responses": {200: {"content": content}}}}
