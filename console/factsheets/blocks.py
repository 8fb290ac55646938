"""What every printed format is made of. All text is plain, and each format escapes it in its own way."""

from typing import Literal

import msgspec


class _Block(msgspec.Struct, frozen=True, tag_field="kind", tag=str.lower):
    @property
    def kind(self) -> str:
        return type(self).__name__.lower()


class Text(_Block, frozen=True):
    text: str
    tone: Literal["plain", "muted", "warning"] = "plain"


class Code(_Block, frozen=True):
    label: str
    text: str


class Facts(_Block, frozen=True):
    rows: list[tuple[str, str]]


class Cell(msgspec.Struct, frozen=True):
    text: str
    note: str = ""
    verdict: str = ""


class Table(_Block, frozen=True):
    headings: list[str]
    rows: list[list[Cell]]
    text_columns: int = 1  # The rest hold numbers.


class Series(msgspec.Struct, frozen=True):
    name: str
    x: list[float]
    y: list[float]
    style: Literal["main", "other", "points", "limit"]


class Chart(_Block, frozen=True):
    title: str
    unit: str
    x_ticks: list[tuple[float, str]]
    series: list[Series]


class Tile(msgspec.Struct, frozen=True):
    label: str
    figure: str
    notes: list[str]
    status: Cell | None = None


class Tiles(_Block, frozen=True):
    tiles: list[Tile]


Block = Text | Code | Facts | Table | Chart | Tiles


class Section(msgspec.Struct, frozen=True):
    """Blocks `beside` the others take a second column."""

    title: str
    blocks: list[Block]
    beside: list[Block] = []


class Opening(msgspec.Struct, frozen=True, kw_only=True):
    sentence: str
    verdict: str  # Its colour.
    remarks: list[str]
    figures: list[Tile] = []
    not_tried: str = ""


class Layout(msgspec.Struct, frozen=True, kw_only=True):
    title: str
    subtitle: str
    is_simulated: bool
    opening: Opening
    front: list[list[Section]]  # The rest of the first page, row by row.
    details: list[Section]
    closing: Section  # Kept whole, on the last page.
    footer: str
