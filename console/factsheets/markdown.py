"""A factsheet as Markdown, to paste into a model card. It has no charts; the tables hold their key points."""

import re
from collections.abc import Iterator

from console.factsheets.blocks import Block, Cell, Code, Facts, Layout, Table, Text

_SYNTAX = re.compile(r"[\\`*_\[\]<>|&~#$@{}]|:(?=\S)|(?<=\bwww)\.|^[-+=](?!\d)", re.IGNORECASE)
_LIST_NUMBER = re.compile(r"^(\d+)([.)](?: |$))")
_INSIDE_A_WORD = re.compile(r"(?<=[a-z0-9])\\_(?=[a-z0-9])|(?<=\d)\\:(?=\d)")  # Neither is syntax there.


def as_markdown(layout: Layout) -> str:
    return "\n\n".join(_paragraphs(layout)) + "\n"


def _paragraphs(layout: Layout) -> Iterator[str]:
    yield f"## AI factsheet: {as_plain_text(layout.title)}" + " (simulated)" * layout.is_simulated
    yield as_plain_text(layout.subtitle)
    yield f"**{as_plain_text(layout.headline)}**"
    yield from map(as_plain_text, layout.remarks)
    yield _table([tile.label for tile in layout.tiles], [[Cell(tile.figure, tile.note) for tile in layout.tiles]], 4)
    for section in [*(section for row in layout.front for section in row), *layout.details]:
        if blocks := [text for block in [*section.blocks, *section.beside] if (text := _block(block))]:
            yield f"### {section.title}"
            yield from blocks
    yield as_plain_text(layout.footer) + "."


def _block(block: Block) -> str:
    if isinstance(block, Text):
        return "> Warning: " * (block.tone == "warning") + as_plain_text(block.text)
    if isinstance(block, Code):
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", block.text))])
        return f"{as_plain_text(block.label)}:\n\n{fence}text\n{block.text}\n{fence}"
    if isinstance(block, Facts):
        return "\n".join(f"- **{as_plain_text(label)}:** {as_plain_text(text)}" for label, text in block.rows)
    return _table(block.headings, block.rows, block.text_columns) if isinstance(block, Table) else ""


def _table(headings: list[str], rows: list[list[Cell]], text_columns: int) -> str:
    lines = [
        [as_plain_text(heading) for heading in headings],
        ["---" if place < text_columns else "---:" for place in range(len(headings))],
        *([as_plain_text(f"{cell.text} ({cell.note})" if cell.note else cell.text) for cell in row] for row in rows),
    ]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def as_plain_text(text: str) -> str:
    escaped = _LIST_NUMBER.sub(r"\1\\\2", _SYNTAX.sub(r"\\\g<0>", " ".join(text.split())))
    return _INSIDE_A_WORD.sub(lambda found: found[0][1], escaped)
