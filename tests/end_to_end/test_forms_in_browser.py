"""What only a browser shows of forms: fields that are hidden or folded, reloading, and two tabs."""

import pytest
from playwright.sync_api import expect

pytestmark = [pytest.mark.slow, pytest.mark.browser]


def test_no_field_blocks_a_form_unseen_and_nothing_is_done_twice(tailtuner, page):
    _, url = tailtuner.web()
    page.goto(tailtuner.login_link(url))
    start = page.get_by_role("button", name="Start")

    page.goto(f"{url}/runs/new/")
    page.get_by_label("URL", exact=True).fill("127.0.0.1:2")
    page.get_by_label("Preset").first.select_option("agent")
    expect(page.get_by_label("Turns")).to_be_visible()
    page.get_by_label("Concurrency").fill("1.5")
    page.get_by_label("Open arrivals").check()
    page.get_by_text("More options").click()
    page.get_by_label("Seed").fill("0.5")
    page.get_by_text("More options").click()
    start.click()
    expect(page.get_by_label("Seed")).to_be_focused()
    page.get_by_label("Seed").fill("")
    start.click()
    page.wait_for_url("**/runs/1/")

    assert tailtuner.run("target add managed --launch 'vllm serve model'").returncode == 0
    page.goto(f"{url}/studies/new/?target=1")
    plan = page.locator("#plan")
    expect(plan).to_contain_text("open (Poisson) arrivals that meets the SLO. The engine's settings stay")
    page.get_by_label("Target", exact=True).select_option(label="managed")
    expect(plan).to_contain_text("It tunes max_num_seqs")
    page.get_by_text("Goal and time").click()
    page.get_by_label("Strategy").select_option("hill-climb")
    expect(plan).to_contain_text("closed loop")
    expect(page.get_by_label("concurrency: Values to try")).to_have_value("2..16")

    page.goto(f"{url}/tokens/")
    page.get_by_label("Name", exact=True).fill("ci")
    page.get_by_role("button", name="Make token").click()
    expect(page.get_by_text("Copy your token now")).to_be_visible()
    page.reload()
    expect(page.get_by_text("nothing new was made")).to_be_visible()
    expect(page.locator("tbody tr")).to_have_count(1)

    assert tailtuner.run("user add ann --no-password").returncode == 0
    page.goto(f"{url}/users/2/edit/")
    assert tailtuner.run("user disable ann").returncode == 0
    page.get_by_label("Operator").check()
    page.get_by_role("button", name="Save").click()
    expect(page.get_by_label("Disabled")).to_be_checked()
    page.get_by_role("button", name="Save").click()
    ann = tailtuner.json("user list")["users"][1]
    assert (ann["role"], ann["active"]) == ("operator", False)
