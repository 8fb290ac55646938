"""Pages in a browser, under their content security policy. The `page` fixture fails on any error in its console."""

import httpx
import pytest
from playwright.sync_api import expect

from tests.support.commands import wait_for
from tests.support.scripted_server import steady, whole_reply
from tests.support.stack import on_postgres

pytestmark = [pytest.mark.slow, pytest.mark.browser]

MARKUP = '<a href="/planted">x</a>'
LOAD = "--requests 40 --warmup 0 --prompt-tokens 8 --output-tokens 4 --slo e2e:p50<=5s"

# Each kind of chart, with markup in every label that comes from data.
DRAW_WITH_MARKUP = """async (text) => {
  const load = (name) => import(`/static/js/${name}.js`);
  const box = (name) => document.body.appendChild(Object.assign(document.createElement("div"), { id: `with-${name}` }));
  const limit = { label: text, ms: 5 };
  const metrics = [{ metric: "e2e", label: text, limits: [limit] }];
  const trial = { kind: "best", number: 1, load: text, phase: text, goodput_rps: 1, objectives_ms: [1], figure: 1,
    knobs: { [text]: text }, labels: { [text]: text } };
  (await load("study")).drawStudy(box("study"), { goal: { label: text, unit: text }, objectives: [limit] },
    [trial, { ...trial, knobs: { [text]: "other" } }]);
  const compared = [{ name: text, distribution: { e2e: { nines: [0, 1], ms: [1, 2] } } }];
  (await load("distribution")).drawDistributions(box("distribution"), { compared, metrics });
  const bars = { kind: "bar", title: text, x_title: text, y_title: text,
    series: [{ name: text, x: [text], y: [1] }], slo_lines: [{ label: text, y: 1 }] };
  (await load("what_if")).drawWhatIf(box("what-if"), [bars]);
  const timeline = new (await load("timeline")).Timeline(box("timeline"), { metrics }, {});
  const mark = { kind: "trial", data: { number: 1, time_s: 0, knobs: text, why: text } };
  const ticks = [1, 2].map((time_s) => ({ kind: "tick", data: { time_s, e2e: [1, 2, 3] } }));
  timeline.show({ events: [mark, ...ticks], trials: [trial] });
  box("factsheet").dataset.chart = JSON.stringify(
    { series: [{ name: text, x: [0, 1], y: [1, 2], style: "main" }], unit: text, x_ticks: [[0, text]] });
  await load("factsheet");
}"""


@pytest.fixture
def server(serve):
    """It has to start before the browser's event loop does."""
    broken, sound = [whole_reply(500, {"error": f"broke {MARKUP}"})], steady(ttft_s=0.05)
    routes = {"/v1/models": {"data": [{"id": MARKUP}]}, "/version": {"version": MARKUP}}
    return serve(lambda request: broken if request.number == 20 else sound(request), routes=routes)


def shows_charts_and_no_markup(page):
    expect(page.locator(".js-plotly-plot .main-svg").first).to_be_visible(timeout=30_000)
    expect(page.locator("a[href='/planted']")).to_have_count(0)


@on_postgres
def test_chart_pages_and_factsheets_keep_to_the_policy_and_a_servers_words_stay_text(tailtuner, server, page):
    for command in ("bench --concurrency 2", "sweep --concurrency 1,2"):
        tailtuner.json(f"{command} --url {server.url} {LOAD}", statuses=(0, 98, 99))
    _, url = tailtuner.web()
    page.goto(tailtuner.login_link(url))
    for path in ("studies/1/", "runs/compare/?run=1&run=2", "factsheets/runs/1/", "runs/1/"):
        assert "script-src 'self';" in page.goto(f"{url}/{path}").headers["content-security-policy"]
        shows_charts_and_no_markup(page)
    expect(page.locator("main")).to_contain_text(f"broke {MARKUP}")

    page.evaluate(DRAW_WITH_MARKUP, MARKUP)
    for name in ("study", "distribution", "what-if", "factsheet"):
        expect(page.locator(f"#with-{name} svg text", has_text=MARKUP).first).to_be_attached()
    expect(page.locator("#with-timeline .lane-head", has_text=MARKUP)).to_have_count(2)
    expect(page.locator("svg a, #with-timeline a")).to_have_count(0)

    page.goto(f"{url}/factsheets/runs/1/")
    for button in ("Publish", "Share by link"):
        page.get_by_role("button", name=button).click()
    shared = page.get_by_role("link", name="Open").get_attribute("href")
    page.context.clear_cookies()
    page.goto(shared)
    shows_charts_and_no_markup(page)
    file = page.request.get(f"{shared}?format=html").text()
    page.route("**/saved.html", lambda route: route.fulfill(body=file, content_type="text/html"))
    page.goto(f"{url}/saved.html")
    expect(page.locator(".sheet svg").first).to_be_visible()
    expect(page.locator(".sheet")).to_contain_text(MARKUP)
    expect(page.locator("script, a[href='/planted']")).to_have_count(0)


def test_a_live_page_leaves_for_the_login_when_its_user_is_disabled(tailtuner, server, page):
    _, url = tailtuner.web()
    tailtuner.run("user add viewer --no-password")
    tailtuner.start(f"bench --url {server.url} --concurrency 1 --duration 2m --output-tokens 4")
    page.goto(tailtuner.login_link(url, "viewer"))
    wait_for(lambda: server.requests)
    page.goto(f"{url}/runs/1/")
    page.wait_for_function("() => document.getElementById('chart-e2e')?.data?.[0]?.y.some(Boolean)")
    expect(page.get_by_role("button", name="Stop")).to_have_count(0)
    tailtuner.run("user disable viewer")
    expect(page.get_by_role("heading", name="Log in")).to_be_visible(timeout=30_000)


def test_the_web_server_believes_its_peer_and_not_a_forwarded_address(tailtuner):
    tailtuner.env |= {"TAILTUNER_SSO_HEADER": "X-User", "TAILTUNER_TRUSTED_PROXIES": "127.0.0.2"}
    url, statuses = tailtuner.web()[1], []
    for peer in ("127.0.0.1", "127.0.0.2"):
        with httpx.Client(transport=httpx.HTTPTransport(local_address=peer), trust_env=False, timeout=60) as client:
            headers = {"X-User": "admin", "X-Forwarded-For": "127.0.0.2"}
            statuses.append(client.get(f"{url}/users/", headers=headers).status_code)
    assert statuses == [302, 200]
