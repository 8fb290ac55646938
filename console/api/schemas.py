"""What the bodies of every subject are made of."""

import json
from collections.abc import Callable, Collection, Sequence
from datetime import date, datetime
from typing import Annotated, Any, BinaryIO, Generic, Literal, TypeVar, cast

from django.core.files.uploadedfile import UploadedFile
from django.db.models import QuerySet
from ninja import FilterLookup, FilterSchema
from pydantic import AfterValidator, AwareDatetime, BaseModel, ConfigDict, Field, create_model

from benchmarks.engines import knobs
from benchmarks.errors import BadInput
from benchmarks.files.options import ReadOptions
from benchmarks.options import Option, Upload, options_of
from console.api.errors import STATUSES
from console.api.limits import MOST_BODY_BYTES, MOST_ITEMS
from console.runs.requests import ServerLoadRequest
from console.runs.services import resolve
from console.targets.requests import ServerRequest

Item = TypeVar("Item")
Body = TypeVar("Body", bound=type[BaseModel])
Json = dict[str, Any]


def _printable(name: str) -> str:
    if not (name.strip() and name.isprintable()):
        raise ValueError("give a name of printable characters")
    return name.strip()


def _near(moment: datetime) -> datetime:
    if not 1970 <= moment.year < 3000:
        raise ValueError("give a year from 1970 to 2999")
    return moment


Name = Annotated[str, Field(min_length=1, max_length=100), AfterValidator(_printable)]
Text = Annotated[str, Field(max_length=4000)]
Texts = Annotated[list[Text], Field(max_length=100)]
Number = Annotated[int, Field(ge=0, lt=2**53)]
Knobs = Annotated[dict[str, int | float | bool | str], Field(max_length=100)]
Day = Annotated[date, Field(strict=False)]
Moment = Annotated[AwareDatetime, AfterValidator(_near)]
Verdict = Literal["met", "missed", "inconclusive"]
Source = Literal["measured", "simulated"]
JobState = Literal["queued", "running", "completed", "paused", "stopped", "failed", "errored"]

# A body names a stored workload for a file, and a stored target for the rest of a server's options.
NOT_IN_BODIES = tuple(options_of(ReadOptions))
_API_TYPES: dict[Any, Any] = {
    int: Number,
    str: Text,
    Upload: str,
    tuple[str, ...]: Texts,
    dict[str, str]: dict[str, Text],
    knobs.Knobs: Knobs,
}


class In(BaseModel):
    # Bounding the length also refuses half a surrogate pair, which nothing could encode.
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, str_max_length=MOST_BODY_BYTES)

    def given(self, *names: str) -> Json:
        """What the caller sent: of these fields, or of all."""
        return {name: getattr(self, name) for name in self.model_fields_set if name in names or not names}


class Out(BaseModel):
    """The main keys. There are more, and releases add others."""

    model_config = ConfigDict(extra="allow")


class Problem(BaseModel):
    code: str = Field(json_schema_extra={"enum": list(STATUSES)})
    message: str = Field(description="The cause, and the remedy.")
    field: str | None = Field(description="The one at fault, where there is one.")


class Error(BaseModel):
    error: Problem


class Page(BaseModel, Generic[Item]):
    count: int = Field(description="Of all that pass the filters.")
    next_offset: int | None
    items: list[Item]


class Paging(BaseModel):
    limit: int = Field(50, ge=1, le=MOST_ITEMS)
    offset: int = Field(0, ge=0, le=10**9)

    def page(self, rows: "QuerySet[Any] | Sequence[Any]", as_json: Callable[[Any], Json]) -> Json:
        count, end = rows.count() if isinstance(rows, QuerySet) else len(rows), self.offset + self.limit
        items = [as_json(row) for row in rows[self.offset : end]]
        return {"count": count, "next_offset": end if end < count else None, "items": items}


def search_in(column: str) -> Any:
    """The filters of a list that can only be searched."""
    part = Annotated[str | None, FilterLookup(f"{column}__icontains")]
    return create_model("Search", __base__=FilterSchema, search=(part, Field(None, description="A part of the name.")))


Search: Any = search_in("name")


def with_options(kind: Any, *, without: Collection[str] = (), nullable: bool = True) -> Callable[[Body], Body]:
    """Gives a body a field for each option that it does not declare itself. With `nullable`, null leaves one out."""

    def extend(body: Any) -> Any:
        skipped = {*without, *body.model_fields}
        options = [each for each in options_of(kind).values() if each.in_api and each.name not in skipped]
        fields: dict[str, Any] = {each.name: _field_for(each, nullable=nullable) for each in options}
        return create_model(body.__name__, __base__=body, __doc__=body.__doc__, __module__=body.__module__, **fields)

    return extend


def _field_for(option: Option, *, nullable: bool) -> tuple[Any, Any]:
    kind: Any = _API_TYPES.get(option.type, option.type)
    if option.choices:
        kind = Literal[tuple(option.choices)]
    elif option.reads_file:
        kind = str  # Longer than any other text.
    elif option.metavar == "JSON":
        kind = Annotated[str | Json, AfterValidator(lambda value: value if type(value) is str else json.dumps(value))]
    default = list(option.default) if option.container is tuple else option.default
    if default is None or (nullable and not option.container and kind is not bool):
        kind, default = kind | None, None
    return kind, Field(default, description=option.description, examples=option.example and [option.example])


@with_options(ReadOptions)
class Reading(BaseModel):
    """Settles what an uploaded file leaves ambiguous."""

    def read_options(self) -> ReadOptions:
        return ReadOptions(**self.model_dump(include=set(options_of(ReadOptions))))


class LoadIn(In):
    def option_values(self) -> Json:
        given = {name: value for name, value in self.given().items() if value is not None}
        return {name: tuple(value) if isinstance(value, list) else value for name, value in given.items()}


def job_body(name: str, kind: type[ServerLoadRequest]) -> Any:
    """Of a server's options it has only those that hold no command and no credential."""

    class JobIn(LoadIn):
        url: Text | None = Field(None, description="In place of a target: a running server that needs no key.")
        model: Text | None = None
        knobs: Knobs = Field({}, description="Engine knobs, on top of those in force.")
        may_restart: bool = Field(False, description="Restart the target even if it is serving.")

        def job_values(self) -> Json:
            values = self.option_values()
            if bool(values.get("target")) == bool(self.url):
                raise BadInput("Give either a stored target's name or a server's URL.", field="target")
            return resolve(kind.of(values))

    JobIn.__name__ = name
    return with_options(kind, without=(*NOT_IN_BODIES, *options_of(ServerRequest)))(JobIn)


def stream_of(upload: UploadedFile) -> BinaryIO:
    return cast(BinaryIO, upload.file)
