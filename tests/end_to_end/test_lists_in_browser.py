import pytest
from playwright.sync_api import expect

from tests.support.visitors import go_to

pytestmark = [pytest.mark.slow, pytest.mark.browser]

ADD_TURN = """
from django.utils import timezone
from console.schedules.models import Schedule
Schedule.objects.get().turns.create(due_at=timezone.now(), stage="failed", note="The server did not answer. " * 3)
"""


def test_on_a_phone_a_schedule_keeps_up_and_its_table_needs_no_sideways_scroll(tailtuner, page):
    _, url = tailtuner.web()
    tailtuner.json("target add chat --url http://127.0.0.1:9")
    job = ["--", "bench", "--target", "chat", "--concurrency", "1", "--duration", "5"]
    assert tailtuner.run("schedule add nightly --cron", "0 3 1 1 *", *job).returncode == 0
    link = tailtuner.run("login-link").stdout.strip()
    assert link.startswith(f"{url}/login/")
    page.set_viewport_size({"width": 390, "height": 800})
    page.clock.install()
    page.goto(link)
    entries = page.get_by_role("navigation", name="Main").get_by_role("link").all()
    assert len({round(entry.bounding_box()["y"]) for entry in entries}) == 1
    go_to(page, "Runs", "Schedules")
    page.get_by_role("link", name="nightly").click()
    expect(page.get_by_text("It has not been due yet")).to_be_visible()

    assert tailtuner.run("shell -c", ADD_TURN).returncode == 0
    page.clock.fast_forward(15_000)
    expect(page.locator("table.stacked [data-part=verdict]")).to_have_text("failed")
    assert page.evaluate("[...document.querySelectorAll('html, .table')].every((e) => e.scrollWidth <= e.clientWidth)")
    page.set_viewport_size({"width": 1280, "height": 800})
    expect(page.locator("table.stacked")).to_have_count(0)
