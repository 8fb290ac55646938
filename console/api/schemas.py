"""What the bodies of every subject are made of."""

from collections.abc import Callable, Sequence
from datetime import date, datetime
from typing import Annotated, Any, BinaryIO, Generic, Literal, TypeVar, cast

from django.core.files.uploadedfile import UploadedFile
from django.db.models import QuerySet
from pydantic import AfterValidator, AwareDatetime, BaseModel, ConfigDict, Field

from benchmarks.files.options import DATE_ORDERS, DECIMALS, TIME_UNITS, ReadOptions
from console.api.errors import STATUSES
from console.api.limits import MOST_BODY_BYTES, MOST_ITEMS

Item = TypeVar("Item")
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

    def page(self, rows: "QuerySet[Any] | Sequence[Any]", as_json: Callable[[Any], Json], **lookups: Any) -> Json:
        """A lookup whose value is None does not filter."""
        if isinstance(rows, QuerySet):
            rows = rows.filter(**{lookup: value for lookup, value in lookups.items() if value is not None})
        count, end = rows.count() if isinstance(rows, QuerySet) else len(rows), self.offset + self.limit
        items = [as_json(row) for row in rows[self.offset : end]]
        return {"count": count, "next_offset": end if end < count else None, "items": items}


class Search(Paging):
    search: str | None = Field(None, description="A part of the name.")


class Reading(BaseModel):
    """Settles what an uploaded file leaves ambiguous."""

    time_unit: Literal[TIME_UNITS] | None = None  # type: ignore[valid-type]
    date_order: Literal[DATE_ORDERS] | None = None  # type: ignore[valid-type]
    decimal: Literal[DECIMALS] | None = None  # type: ignore[valid-type]

    def read_options(self) -> ReadOptions:
        return ReadOptions(**self.model_dump(include=set(Reading.model_fields)))


def stream_of(upload: UploadedFile) -> BinaryIO:
    return cast(BinaryIO, upload.file)


def assignments(values: dict[str, Any]) -> list[str]:
    return [f"{name}={value}" for name, value in values.items()]
