"""A factsheet in each of its formats."""

from pathlib import Path

from django.contrib.staticfiles import finders
from django.template.loader import render_to_string

from console.factsheets.document import Factsheet, write_factsheet
from console.factsheets.layout import layout_of
from console.factsheets.markdown import as_markdown

CONTENT_TYPES = {
    "html": "text/html; charset=utf-8",
    "pdf": "application/pdf",
    "json": "application/json",
    "md": "text/markdown; charset=utf-8",
}
_STYLESHEETS = ("css/variables.css", "css/console.css", "css/factsheet.css")


def export(sheet: Factsheet, file_format: str, *, paper: str = "a4") -> bytes:
    if file_format == "json":
        return write_factsheet(sheet).encode()
    layout = layout_of(sheet)
    if file_format == "pdf":
        from console.factsheets.pdf import as_pdf  # Typst is large, and only this needs it.

        return as_pdf(layout, paper=paper)
    if file_format == "md":
        return as_markdown(layout).encode()
    styles = {"styles": "".join(map(_stylesheet, _STYLESHEETS)), "print_styles": _stylesheet("css/print.css")}
    return render_to_string("factsheets/file.html", {"layout": layout} | styles).encode()


def _stylesheet(name: str) -> str:
    return Path(str(finders.find(name))).read_text(encoding="utf-8")
