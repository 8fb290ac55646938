import re
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.commands import login_link_in
from tests.support.emulators import running_emulator

pytestmark = [pytest.mark.slow, pytest.mark.browser]

USERS = Path(__file__).parents[1] / "support" / "users.py"


def reload_until(page, selector, words):
    for _ in range(120):
        page.reload()
        if re.search(words, page.locator(selector).inner_text()):
            return
        page.wait_for_timeout(250)
    pytest.fail(page.locator(selector).inner_text())


def test_the_lanes_show_a_queue_and_then_that_the_server_is_gone(tailtuner, page):
    tailtuner.env["TAILTUNER_MONITOR_INTERVAL_S"] = "1"
    _, url, printed = tailtuner.up()
    page.goto(login_link_in(printed))
    with running_emulator("--max-num-seqs", "2") as server_url:
        tailtuner.json(f"target add chat --url {server_url}")
        page.goto(f"{url}/targets/1/")
        page.get_by_role("button", name="Start watching").click()
        with subprocess.Popen([sys.executable, USERS, server_url, "6", "60", "32"]) as users:
            try:
                reload_until(page, "#lanes", r"(?s)p99 e2e s\s+[\d.]+ to [\d.]+ s.*Running\s+2\s+Waiting\s+4")
            finally:
                users.kill()
    reload_until(page, "#standing", "No data")
    expect(page.locator("#lanes")).not_to_contain_text(re.compile(r"Running\s+\d"))
