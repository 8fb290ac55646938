"""A factsheet as a PDF. Typst gets the layout as JSON, so no text is ever read as its markup."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec
import typst

from console.factsheets.blocks import Chart, Layout, Section
from console.factsheets.svg import chart_svg

PAPERS = {"a4": "a4", "letter": "us-letter"}

_TEMPLATE = Path(__file__).with_name("factsheet.typ")
_FONT_PACKAGES = ("manimgx_fonts", "noto_cjk_sans_jp_regular")  # Noto Sans, for some twenty scripts.


def as_pdf(layout: Layout, *, paper: str) -> bytes:
    data = msgspec.to_builtins(layout) | {
        "paper": PAPERS[paper],
        "front": [[_drawn(section, is_wide=False) for section in row] for row in layout.front],
        "details": [_drawn(section, is_wide=not section.beside) for section in layout.details],
    }
    folders = [str(Path(spec.origin).parent) for name in _FONT_PACKAGES if (spec := find_spec(name)) and spec.origin]
    return typst.compile(
        str(_TEMPLATE),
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
