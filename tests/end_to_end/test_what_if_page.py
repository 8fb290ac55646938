import pytest
from playwright.sync_api import expect

from tests.support.commands import login_link_in
from tests.support.visitors import go_to

pytestmark = [pytest.mark.slow, pytest.mark.browser]


def test_a_what_if_is_followed_and_stopped_and_an_experiment_is_drawn(tailtuner, page):
    _, _, printed = tailtuner.up()
    page.goto(login_link_in(printed))
    go_to(page, "Studies", "What if")
    page.get_by_role("link", name="New what-if").click()
    expect(page.get_by_label("Records file", exact=True)).to_be_hidden()
    page.get_by_label("Rate (req/s)").fill("50")
    page.get_by_label("Duration").fill("48h")
    page.get_by_role("button", name="Simulate").click()
    expect(page.locator("#phase")).to_contain_text("requests ended", timeout=30_000)
    expect(page.get_by_role("progressbar")).to_be_visible()
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".banner")).to_contain_text("Inconclusive (simulated)", timeout=30_000)
    expect(page.locator(".lane", has_text="p99 e2e")).to_contain_text("limit 2,000 ms")

    go_to(page, "Studies", "What if")
    page.get_by_role("link", name="Overload").click()
    scenario = page.get_by_label("Scenario", exact=True)
    text = scenario.input_value().replace("No shedding", "<b>All</b>").replace("duration_s = 120", "duration_s = 10")
    scenario.fill(text)
    page.get_by_role("button", name="Run the experiment").click()
    expect(page.locator("#chart-what-if-0 .legend")).to_contain_text("<b>All</b>", timeout=90_000)
    expect(page.locator(".reading li").first).to_be_visible()
    styles = page.evaluate("document.getElementById('chart-what-if-0').data.map((trace) => trace.line.dash)")
    assert len(set(styles[:3])) == 3
