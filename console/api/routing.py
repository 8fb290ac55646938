"""Each operation's role, the errors that all of them share, and the operations that most subjects have."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from django.db.models import Model, QuerySet
from django.http import HttpRequest, HttpResponse
from ninja import FilterSchema, Path, Query, Router

from console.accounts.roles import Role
from console.api.errors import found
from console.api.schemas import Json, Number, Page, Paging
from console.core.removal import removal_warnings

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
        role = view_func.__dict__["role"] = view_func.__dict__.get("role") or usual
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


@dataclass
class Resource:
    """Adds the usual operations on one kind of row. `path` is a row's, such as /studies/{int:study}."""

    router: Subject
    path: str
    schema: Any = None
    as_json: Callable[[Any], Json] = dict
    find: Callable[[Any], Any] = str

    def __post_init__(self) -> None:
        self._collection, _, parameter = self.path.partition("/{")
        kind, _, name = parameter.removesuffix("}").rpartition(":")
        self._plural = self._collection[1:].replace("-", "_")
        self._singular = self._plural.replace("ies", "y").removesuffix("s")
        self._key: Any = Annotated[Number if kind == "int" else str, Path(alias=name)]

    def lists(self, about: str, rows: Callable[[], QuerySet[Any]], by: type[FilterSchema]) -> None:
        """A page of the rows that pass the filters `by`."""

        def operation(request: HttpRequest, paging: Query[Paging], filters: Any) -> Json:
            return paging.page(filters.filter(rows()), self.as_json)

        _declare(operation, f"list_{self._plural}", about, filters=Annotated[by, Query()])
        self.router.get(self._collection, response=Page[self.schema])(operation)  # type: ignore[name-defined]

    def reads(self, about: str, schema: Any = None, as_json: Callable[[Any], Json] | None = None) -> None:
        """A row that is read singly may give more than in a list."""

        def operation(request: HttpRequest, key: Any) -> Json:
            return (as_json or self.as_json)(found(self.find, key))

        _declare(operation, f"get_{self._singular}", about, key=self._key)
        self.router.get(self.path, response=schema or self.schema)(operation)

    def deletes(self, about: str, remove: Callable[[Any], Any] = Model.delete, role: Role = Role.NONE) -> None:
        def operation(request: HttpRequest, response: HttpResponse, key: Any) -> None:
            warn(response, removal_warnings(row := found(self.find, key)))
            remove(row)

        _declare(operation, f"delete_{self._singular}", about, key=self._key)
        self.router.delete(self.path, response={204: None})(needs(role)(operation))


def _declare(operation: Callable[..., Any], name: str, about: str, **types: Any) -> None:
    operation.__name__, operation.__doc__ = name, about
    operation.__annotations__ |= types


def needs(role: Role) -> Callable[[Operation], Operation]:
    def mark(operation: Operation) -> Operation:
        operation.__dict__["role"] = role
        return operation

    return mark


def gives_file(*content_types: str) -> dict[str, Any]:
    """An operation's options, for one that answers with something other than JSON."""
    content: dict[str, Any] = {each: {"schema": {}} for each in content_types}
    return {"response": {200: None}, "openapi_extra": {"responses": {200: {"content": content}}}}
