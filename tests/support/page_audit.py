"""Checks pages as a whole: accessible in light and dark, and with nothing to scroll sideways on a phone."""

import os
import re
from pathlib import Path
from urllib.parse import urlsplit

import pytest

# The element #api is Swagger UI, whose markup is not ours.
_SERIOUS = """async () => (await axe.run({exclude: ["#api"]}, {resultTypes: ["violations"]})).violations
    .filter((each) => ["serious", "critical"].includes(each.impact))
    .map((each) => `${each.id}: ${each.nodes[0].html.slice(0, 160)} ${each.nodes[0].any[0]?.message ?? ""}`)"""
_FITS = """() => document.documentElement.scrollWidth <= innerWidth
    && [...document.querySelectorAll("table:not(#api *)")].every((table) => table.offsetWidth <= innerWidth)"""
_LINKS = "() => [...document.querySelectorAll('a[href]')].map((link) => link.href)"


class PageAudit:
    def __init__(self, page):
        axe = Path(os.environ.get("TAILTUNER_TEST_AXE", ""))
        if not axe.is_file():
            pytest.skip("TAILTUNER_TEST_AXE names no axe.min.js; see docs/development.md")
        self._page, self._axe, self.findings, self.kinds = page, axe.read_text(), [], set()

    def check(self):
        """The page that is open, unless one of its kind was checked already."""
        page = self._page
        if (kind := _kind_of(page.url)) in self.kinds:
            return
        self.kinds.add(kind)
        page.wait_for_load_state()
        page.evaluate(f"() => {{ {self._axe} }}")
        for scheme, width in (("light", 1280), ("dark", 390)):
            page.emulate_media(color_scheme=scheme)
            page.set_viewport_size({"width": width, "height": 800})
            if not any(page.evaluate(_FITS) or page.wait_for_timeout(250) for _ in range(20)):  # Charts resize late.
                self.findings.append(f"{kind} is wider than {width} px")
            self.findings += [f"{kind} ({scheme}): {each}" for each in page.evaluate(_SERIOUS)]
        page.emulate_media(color_scheme="light")
        page.set_viewport_size({"width": 1280, "height": 800})

    def check_all_from(self, url):
        """One page of each kind that links lead to."""
        waiting, seen = [url], {_kind_of(url)}
        for address in waiting:
            answer = self._page.request.get(address)
            if not answer.ok:
                self.findings.append(f"{address} answers {answer.status}")
            elif "text/html" in answer.headers["content-type"] and "content-disposition" not in answer.headers:
                self._page.goto(address)
                self.check()
                for link in self._page.evaluate(_LINKS):
                    if link.startswith(url) and _kind_of(link) not in seen:
                        seen.add(_kind_of(link))
                        waiting.append(link)


def _kind_of(url):
    return re.sub(r"\d+", "N", urlsplit(url).path)
