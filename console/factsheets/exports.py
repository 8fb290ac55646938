"""A factsheet in each of its formats."""

import re
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec
import typst
from django.contrib.staticfiles import finders
from django.template.loader import render_to_string

from console.factsheets.blocks import Block, Cell, Chart, Code, Facts, Layout, Section, Table, Text, Tile, Tiles
from console.factsheets.charts import chart_svg
from console.factsheets.document import Factsheet, write_factsheet
from console.factsheets.layout import layout_of

CONTENT_TYPES = {
    "html": "text/html; charset=utf-8",
    "pdf": "application/pdf",
    "json": "application/json",
    "md": "text/markdown; charset=utf-8",
}

_STYLESHEETS = ("css/variables.css", "css/console.css", "css/tables.css", "css/factsheet.css")

_MARKDOWN_SYNTAX = re.compile(r"[\\`*_\[\]<>|&~#$@{}]|:(?=\S)|(?<=\bwww)\.|^[-+=](?!\d)", re.IGNORECASE)
_LIST_NUMBER = re.compile(r"^(\d+)([.)](?: |$))")
_INSIDE_A_WORD = re.compile(r"(?<=[a-z0-9])\\_(?=[a-z0-9])|(?<=\d)\\:(?=\d)")  # Neither is syntax there.

_PAPERS = {"a4": "a4", "letter": "us-letter"}
_TYPST_TEMPLATE = Path(__file__).with_name("factsheet.typ")
_FONT_PACKAGES = ("manimgx_fonts", "noto_cjk_sans_jp_regular")  # Noto Sans, for some twenty scripts.


def export(sheet: Factsheet, file_format: str, *, paper: str = "a4", stored_json: str = "") -> bytes:
    """A published version's JSON is given as it was stored: written anew, it could gain keys, and another hash."""
    if file_format == "json":
        return (stored_json or write_factsheet(sheet)).encode()
    layout = layout_of(sheet)
    if file_format == "pdf":
        return _as_pdf(layout, paper=paper)
    if file_format == "md":
        return ("\n\n".join(_markdown_paragraphs(layout)) + "\n").encode()
    styles = {"styles": "".join(map(_stylesheet, _STYLESHEETS)), "print_styles": _stylesheet("css/print.css")}
    return render_to_string("factsheets/file.html", {"layout": layout} | styles).encode()


def _stylesheet(name: str) -> str:
    return Path(str(finders.find(name))).read_text(encoding="utf-8")


def _markdown_paragraphs(layout: Layout) -> Iterator[str]:
    """To paste into a model card. It has no charts; the tables hold their key points."""
    yield f"## AI factsheet: {as_plain_text(layout.title)}" + " (simulated)" * layout.is_simulated
    yield as_plain_text(layout.subtitle)
    opening = layout.opening
    yield f"**{as_plain_text(opening.sentence)}**"
    yield from map(as_plain_text, opening.remarks)
    if opening.figures:
        yield _markdown_block(Facts([(each.label, f"{each.figure}. {each.notes[0]}") for each in opening.figures]))
        yield f"**Not tried:** {as_plain_text(opening.not_tried)}"
    for section in [*(section for row in layout.front for section in row), *layout.details, layout.closing]:
        if blocks := [text for block in [*section.blocks, *section.beside] if (text := _markdown_block(block))]:
            yield f"### {section.title}"
            yield from blocks
    yield as_plain_text(layout.footer) + "."


def _markdown_block(block: Block) -> str:
    if isinstance(block, Text):
        return "> Warning: " * (block.tone == "warning") + as_plain_text(block.text)
    if isinstance(block, Code):
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", block.text))])
        return f"{as_plain_text(block.label)}:\n\n{fence}text\n{block.text}\n{fence}"
    if isinstance(block, Facts):
        return "\n".join(f"- **{as_plain_text(label)}:** {as_plain_text(text)}" for label, text in block.rows)
    if isinstance(block, Tiles):
        return _markdown_block(Facts([(each.label, _tile_text(each)) for each in block.tiles]))
    return _markdown_table(block.headings, block.rows, block.text_columns) if isinstance(block, Table) else ""


def _tile_text(tile: Tile) -> str:
    notes = "; ".join(filter(None, tile.notes))
    return tile.figure + f" ({notes})" * bool(notes) + (f" {tile.status.text}" if tile.status else "")


def _markdown_table(headings: list[str], rows: list[list[Cell]], text_columns: int) -> str:
    lines = [
        [as_plain_text(heading) for heading in headings],
        ["---" if place < text_columns else "---:" for place in range(len(headings))],
        *([as_plain_text(f"{cell.text} ({cell.note})" if cell.note else cell.text) for cell in row] for row in rows),
    ]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def as_plain_text(text: str) -> str:
    escaped = _LIST_NUMBER.sub(r"\1\\\2", _MARKDOWN_SYNTAX.sub(r"\\\g<0>", " ".join(text.split())))
    return _INSIDE_A_WORD.sub(lambda found: found[0][1], escaped)


def _as_pdf(layout: Layout, *, paper: str) -> bytes:
    """Typst gets the layout as JSON, so no text is ever read as its markup."""
    data = msgspec.to_builtins(layout) | {
        "paper": _PAPERS[paper],
        "front": [[_drawn(section, is_wide=False) for section in row] for row in layout.front],
        "details": [_drawn(section, is_wide=not section.beside) for section in layout.details],
    }
    folders = [str(Path(spec.origin).parent) for name in _FONT_PACKAGES if (spec := find_spec(name)) and spec.origin]
    return typst.compile(
        str(_TYPST_TEMPLATE),
        sys_inputs={"layout": msgspec.json.encode(data).decode()},
        font_paths=folders,
        ignore_system_fonts=True,
    )


def _drawn(section: Section, *, is_wide: bool) -> dict[str, Any]:
    def drawn(block: object) -> Any:
        if isinstance(block, Chart):
            return {"kind": "chart", "title": block.title, "svg": chart_svg(block, is_wide=is_wide)}
        return block

    return {"title": section.title, "blocks": [*map(drawn, section.blocks)], "beside": [*map(drawn, section.beside)]}
