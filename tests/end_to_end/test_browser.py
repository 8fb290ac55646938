import re

import pytest
from playwright.sync_api import expect

from tests.support.commands import login_link_in

pytestmark = [pytest.mark.slow, pytest.mark.browser]

POINTS = "(document.getElementById('chart-in-flight')?.data?.[0].y.length ?? 0)"


def wait_for_more_points(page, than):
    page.wait_for_function(f"() => {POINTS} > {than}")
    return page.evaluate(POINTS)


def test_the_demo_from_login_to_factsheet(tailtuner, page):
    _, url, printed = tailtuner.up()
    page.goto(url)
    page.get_by_label("Username").fill("admin")
    page.get_by_label("Password").fill(re.search(r"not shown again:\s+(\S+)", printed)[1])
    page.get_by_role("button", name="Log in").click()
    page.get_by_role("button", name="Run the demo").click()

    wait_for_more_points(page, wait_for_more_points(page, 0))
    expect(page.get_by_role("button", name="Stop")).to_be_visible()
    expect(page.locator(".lane", has_text="p99 e2e")).to_contain_text("limit 2,000 ms")
    expect(page.locator("#guiding")).to_be_visible(timeout=30_000)
    # In one step: it may begin unfolded, and a renewal between a press and its release would swallow the click.
    page.evaluate("() => document.querySelector('#guiding:not([open]) > summary')?.click()")
    page.locator(".lanes-strip .band[title=Search]").first.hover()
    expect(page.locator(".lanes-story")).to_contain_text(re.compile(r"Trial \d+ · [\d.]+ req/s.*\w+\."))
    expect(page.locator(".lane", has_text="max_num_batched_tokens").locator("b")).to_have_text(re.compile(r"\d+"))
    expect(page.locator("#standing")).to_contain_text(
        re.compile(r"Best load within the SLO so far\s*[\d.]+ req/s"), timeout=90_000
    )
    assert page.locator("#guiding").get_attribute("open") is not None

    goodputs = page.locator("#comparison tr", has_text="Goodput").first.locator("td")
    expect(goodputs.nth(1)).to_be_visible(timeout=150_000)
    baseline, *_, best = (float(text.split()[0]) for text in goodputs.all_inner_texts())
    assert best > 2 * baseline
    expect(page.locator(".command").first).to_contain_text("tailtuner-emulator serve demo --max-num-")
    expect(page.locator(".result")).to_contain_text(re.compile(r"goodput goes from .*Roll it out under guard", re.S))
    expect(page.locator("#evidence")).to_contain_text("Estimated capacity")
    page.evaluate("""() => matchMedia("print").addEventListener("change", ({ matches }) => {
        const plot = document.querySelector(".lane-plot");
        if (matches) window.cutOffPx = plot.querySelector("svg").width.baseVal.value - plot.clientWidth;
    })""")
    page.wait_for_function("() => [...document.querySelectorAll('.lane-plot')].every((plot) => plot.data)")
    page.pdf()
    assert page.evaluate("cutOffPx") == 0

    page.get_by_role("link", name="AI factsheet").click()
    for text in ("simulated server", "p99", "Before and after", "Energy (simulated)"):
        expect(page.locator(".sheet")).to_contain_text(text)


def test_a_benchmark_from_nothing_survives_a_reload_and_stops(tailtuner, page, emulator_url):
    _, url, printed = tailtuner.up()
    page.goto(login_link_in(printed))
    page.get_by_role("link", name="Add a target").first.click()
    page.get_by_label("Name").fill("mine")
    page.get_by_label("URL", exact=True).fill(emulator_url)
    page.get_by_role("button", name="Save").click()
    page.get_by_role("button", name="Test connection").click()
    expect(page.locator(".banner")).to_contain_text("2,048 tokens", timeout=30_000)

    page.goto(f"{url}/runs/new/")
    for lengths in ("Prompt tokens", "Output tokens"):
        page.get_by_label(lengths, exact=True).fill("16")
    page.get_by_label("SLO", exact=True).select_option("new")
    page.get_by_label("Open arrivals").check()
    page.get_by_label("Duration").fill("10m")
    page.get_by_label("Warm-up").fill("0")
    page.get_by_role("button", name="Start benchmark").click()
    wait_for_more_points(page, 2)
    first_times = "document.getElementById('chart-in-flight').data[0].x.slice(0, 3)"
    before = page.evaluate(first_times)
    page.reload()
    wait_for_more_points(page, 2)
    assert page.evaluate(first_times) == before

    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".banner")).to_contain_text("Inconclusive (simulated)", timeout=30_000)


def test_an_open_page_keeps_up_and_says_when_it_cannot(tailtuner, page):
    tailtuner.json("target add first --url http://127.0.0.1:9")
    page.clock.install()
    page.goto(tailtuner.login_link(tailtuner.web()[1]))
    page.get_by_role("link", name="first", exact=True).focus()
    tailtuner.json("target add second --url http://127.0.0.1:9")
    page.clock.fast_forward(15_000)
    expect(page.locator("#targets")).to_contain_text("second")
    expect(page.get_by_role("link", name="first", exact=True)).to_be_focused()
    expect(page.locator("#stale")).to_be_hidden()

    page.context.clear_cookies()
    page.clock.fast_forward(15_000)
    expect(page.locator("#stale")).to_contain_text(re.compile(r"Not updated since .* UTC. You are logged out"))


def test_what_was_typed_outlasts_a_logout_and_a_newer_login(tailtuner, page):
    _, url, printed = tailtuner.up()

    def log_in(tab):
        tab.get_by_label("Username").fill("admin")
        tab.get_by_label("Password").fill(re.search(r"not shown again:\s+(\S+)", printed)[1])
        tab.get_by_role("button", name="Log in").click()

    page.goto(f"{url}/targets/new/")
    log_in(page)
    typed = {"name": "typed", "address": "http://127.0.0.1:9"}
    for name, text in (typed | {"api_key": "sk-hush"}).items():
        page.locator(f"[name={name}]").fill(text)
    page.context.clear_cookies(name="tailtuner_session")
    page.locator("main button.primary").click()
    expect(page.locator(".notice")).to_contain_text("you were logged out")
    assert "sk-hush" not in page.evaluate("JSON.stringify(sessionStorage)")
    log_in(page)
    expect(page.locator("[name=name]")).to_have_value("typed")

    page.context.request.get(tailtuner.login_link(url))
    page.locator("main button.primary").click()
    expect(page.locator(".notice")).to_contain_text("before your latest login")
    for name, text in typed.items():
        expect(page.locator(f"[name={name}]")).to_have_value(text)
    page.locator("main button.primary").click()
    expect(page.locator("h1")).to_contain_text("typed")
    page.goto(f"{url}/targets/new/")
    expect(page.locator("[name=name]")).to_have_value("")


def test_a_form_is_sent_once_however_often_it_is_pressed(tailtuner, page):
    _, url = tailtuner.web()
    page.goto(tailtuner.login_link(url))
    page.goto(f"{url}/slos/new/")
    page.get_by_label("Name").fill("usual")
    were_held_back = page.evaluate("""() => {
        const form = document.querySelector("main form"), held = [];
        addEventListener("submit", (event) => held.push(event.defaultPrevented));
        form.requestSubmit();
        form.requestSubmit();
        return held;
    }""")
    assert were_held_back == [False, True]
    expect(page.locator(".notice")).to_contain_text("Saved the SLO usual")
