import shutil

import pytest
from playwright.sync_api import sync_playwright

PROGRAMS = ("chromium-headless-shell", "chromium", "chromium-browser")  # The first takes a third of the CPU time.
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture
def page():
    """A browser tab. The test fails if a script errs, or the page asks another host for anything."""
    if not (chromium := next(filter(None, map(shutil.which, PROGRAMS)), None)):
        pytest.skip("chromium is not on PATH")
    problems = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=[*QUIET, "--disable-gpu"])
        tab = browser.new_page()
        tab.on("pageerror", problems.append)
        tab.on("console", lambda message: message.type == "error" and problems.append(message.text))
        tab.on("request", lambda request: "//127.0.0.1:" in request.url or problems.append(request.url))
        yield tab
        browser.close()
    assert problems == []
