"""What only a browser shows of forms: leaving one and coming back, reloading, and two tabs."""

import pytest
from playwright.sync_api import expect

pytestmark = [pytest.mark.slow, pytest.mark.browser]


def save(page, name, **more):
    page.get_by_label("Name", exact=True).fill(name)
    for label, text in more.items():
        page.get_by_label(label, exact=True).fill(text)
    page.get_by_role("button", name="Save").click()


def sent_by(page):
    """Without what names the page's visit."""
    values = dict(page.evaluate("[...new FormData(document.querySelector('form.form'))]"))
    return {name: value for name, value in values.items() if name != "csrfmiddlewaretoken"}


def add_another(page, noun, name, *, field, **more):
    before = sent_by(page)
    page.get_by_role("link", name=f"Add another {noun}").click()
    save(page, name, **more)
    expect(page.locator(f"[name={field}] option:checked")).to_contain_text(name)
    assert sent_by(page) | {field: ""} == before | {field: ""}


def test_nothing_typed_is_lost_and_nothing_is_done_twice(tailtuner, page):
    _, url = tailtuner.web()
    page.goto(tailtuner.login_link(url))
    for kind, more in [("targets", {"URL": "127.0.0.1:2"}), ("slos", {}), ("workloads", {})]:
        page.goto(f"{url}/{kind}/new/")
        save(page, "first", **more)

    page.goto(f"{url}/runs/new/?target=1")
    page.get_by_label("Open arrivals").check()
    page.get_by_label("Duration").fill("7m")
    page.get_by_text("More options").click()
    page.get_by_label("Seed").fill("42")
    page.locator("[name=clip_to_context]").check()
    add_another(page, "target", "second", field="target", URL="127.0.0.1:3")
    add_another(page, "SLO", "strict", field="slo")
    add_another(page, "workload", "long", field="workload")
    expect(page.get_by_label("Seed")).to_be_visible()
    expect(page.locator("[name=rate_rps]")).to_be_visible()
    page.goto(f"{url}/runs/new/")
    expect(page.get_by_label("Seed")).not_to_have_value("42")

    page.goto(f"{url}/studies/new/")
    page.get_by_label("Strategy").select_option("hill-climb")
    page.get_by_label("rate: Values to try").fill("1..9")
    add_another(page, "SLO", "loose", field="slo")

    page.goto(f"{url}/targets/1/monitor/edit/")
    page.get_by_label("Plain rules").fill("e2e:p95>2s over 5m\nttft:p95>1s over 5m")
    add_another(page, "SLO", "watched", field="stored_slo")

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
