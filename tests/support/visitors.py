"""What a person does in the console, over plain HTTP requests."""

import json
import re
from pathlib import Path

from websockets.sync.client import connect

MANUAL = Path(__file__).parents[2] / "docs/run-for-a-team.md"


def from_manual(language):
    """Its first example in that language."""
    return re.search(rf"```{language}\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1]


def submit(browser, path, **fields):
    browser.get(path)
    headers = {"x-csrftoken": browser.cookies["tailtuner_csrf"], "origin": _origin(browser)}
    response = browser.post(path, data=fields, headers=headers)
    assert response.status_code == 302, re.findall(r".*error.*", response.text)
    return response


def start_benchmark(browser):
    """Of the first target."""
    lengths = {"prompt_tokens": 8, "output_tokens": 4, "shared_prefix_tokens": 0}
    submit(browser, "/workloads/new/", name="short", source="synthetic", api="chat", **lengths)
    form = {"target": 1, "workload": 1, "mode": "closed", "concurrency": 2, "duration_s": 1, "warmup_s": 0}
    submit(browser, "/runs/new/", **form)


def live_events(browser, stream, **options):
    """Yields the job's events as its page gets them."""
    cookie = {"cookie": f"tailtuner_session={browser.cookies['tailtuner_session']}"}
    url = f"ws{_origin(browser)[4:]}/ws/jobs/{stream}/"
    with connect(url, additional_headers=cookie, origin=_origin(browser), proxy=None, **options) as live:
        while True:
            yield from json.loads(live.recv(90))["events"]


def _origin(browser):
    return str(browser.base_url).rstrip("/")


def go_to(page, section, tab=None):
    """In a browser, by the navigation. The section "menu" is the account's."""
    if section == "menu":
        page.get_by_role("button", name="Menu of").click()
    else:
        page.get_by_role("navigation", name="Main").get_by_role("link", name=section).click()
    if tab:
        page.locator("#account-menu" if section == "menu" else ".section-tabs").get_by_text(tab).click()
