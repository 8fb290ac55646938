"""What the file's sections have in common."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from django.core.exceptions import ValidationError
from django.db import models

from benchmarks.errors import BadInput

Entry = dict[str, Any]
FileFinder = Callable[[str], Path | BinaryIO | None]


@dataclass(frozen=True)
class Secret:
    """It is compared by its value, and written as the name of a variable."""

    variable: str = field(compare=False)
    value: str = field(repr=False)

    @classmethod
    def of(cls, value: str, *words: str) -> "Secret | None":
        # Launched servers inherit no variable with this beginning.
        return cls(re.sub(r"[^A-Z0-9]+", "_", "_".join(["TAILTUNER_SECRET", *words]).upper()), value) if value else None


@dataclass(frozen=True, kw_only=True)
class Surroundings:
    variables: Mapping[str, str]
    find_file: FileFinder | None  # None when no file came with it.

    def secret(self, variables: Mapping[str, str], key: str, *, stored: str = "", under: str = "") -> str:
        """A variable that is not set leaves a stored secret as it is, so that an export loads anywhere it came from."""
        if key not in variables:
            return ""
        if not (value := self.variables.get(variables[key]) or stored):
            raise BadInput(
                "That environment variable is not set, and no secret is stored for it. Set it.", field=under + key
            )
        return value


@dataclass(frozen=True)
class Section:
    rows: models.QuerySet[Any]
    dump: Callable[[Any], Any]  # As the file has it.
    load: Callable[[str, Any, Surroundings], None]  # An error blames a field of the entry.
    remove: Callable[[Any], object] = models.Model.delete
    name_field: str = "name"

    def dumped(self, *names: str) -> dict[str, Any]:
        """Every entry, or those named."""
        rows = self.rows.annotate(entry_name=models.F(self.name_field)).order_by("entry_name")
        return {row.entry_name: self.dump(row) for row in (rows.filter(entry_name__in=names) if names else rows)}


def unless_usual(values: dict[str, Any], **usual: Any) -> dict[str, Any]:
    def is_usual(name: str, value: Any) -> bool:
        return value == usual[name] if name in usual else value is None or value is False or value in ("", [], {})

    return {name: _plain(value) for name, value in values.items() if not is_usual(name, value)}


@contextmanager
def renaming(prefix: str = "", **fields: str) -> Iterator[None]:
    """From the name that a service blames to that of the entry's field."""
    try:
        yield
    except BadInput as error:
        name, dot, rest = (error.field or "").partition(".")
        error.field = prefix + fields.get(name, name) + dot + rest
        raise


def save_checked(row: models.Model) -> None:
    try:
        row.full_clean()
    except ValidationError as error:
        name, said = next(iter(error.message_dict.items()))
        raise BadInput(said[0], field=name) from None
    row.save()


def _plain(value: Any) -> Any:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return str(value) if isinstance(value, str) else value
