"""What SREs come to do, each from an empty console. The demo's journey is in test_browser.py."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.commands import login_link_in
from tests.support.emulators import EMULATOR, running_emulator
from tests.support.page_audit import PageAudit
from tests.support.visitors import go_to

pytestmark = [pytest.mark.slow, pytest.mark.browser, pytest.mark.timeout(900)]

LONG_MS = 240_000
USERS = Path(__file__).parents[1] / "support" / "users.py"


@pytest.fixture
def audit(page):
    audit = PageAudit(page)
    page.set_default_timeout(60_000)
    yield audit
    assert not audit.findings, "\n".join(audit.findings)


def open_console(tailtuner, page):
    _, url, printed = tailtuner.up()
    page.goto(login_link_in(printed))
    return url


def follow(page, *names):
    for name in names:
        page.get_by_role("link", name=name, exact=True).first.click()


def submit(page, button, **labels):
    for label, value in labels.items():
        page.get_by_label(label.replace("_", " "), exact=True).fill(value)
    page.get_by_role("button", name=button).click()


def banner(page, words):
    expect(page.locator(".banner").first).to_contain_text(words, timeout=LONG_MS)
    return page.locator(".banner").first.inner_text()


def test_how_much_traffic_can_this_url_take(tailtuner, page, audit):
    with running_emulator("--max-num-seqs", "8") as server_url:
        open_console(tailtuner, page)
        audit.check()
        follow(page, "Find a capacity")
        page.get_by_text("Goal and time").click()
        lengths = {"Prompt_tokens": "128", "Output_tokens": "64"}
        submit(page, "Start study", URL="gpu host", Objectives="e2e:p99<=2s", Budget="70s", **lengths)
        expect(page.locator(".field", has_text="URL").first).to_contain_text("is not a server's URL")
        expect(page.get_by_label("Budget")).to_have_value("70s")
        audit.check()
        page.get_by_label("URL", exact=True).fill(server_url)
        page.keyboard.press("Enter")
        answer = banner(page, "of Poisson arrivals")
    # Eight places, and a reply of 64 tokens holds one for over a quarter of a second.
    assert 2 < float(re.search(r"([\d.]+) req/s of", answer)[1]) < 32
    assert "baseline" not in answer
    expect(page.locator("#evidence")).to_contain_text("outside the SLO")
    follow(page, "Benchmark this load")
    assert 2 < float(page.get_by_label(re.compile("^Rate")).input_value()) < 32


def test_from_a_trace_to_a_rollout_a_schedule_and_a_capacity_plan(tailtuner, page, audit, tmp_path):
    rows = (f"{number / 30:.3f},{40 + number % 50},{12 + number % 9}" for number in range(240))
    (trace := tmp_path / "week.csv").write_text("\n".join(["start_s,prompt_tokens,output_tokens", *rows]))
    url = open_console(tailtuner, page)

    follow(page, "Add a target")
    page.get_by_label("Managed: tailtuner launches").check()
    page.get_by_label("Grid intensity").fill("400")
    submit(page, "Save", Name="prod", Launch_command=EMULATOR, Settings_in_force="max_num_seqs=1", Price_per_hour="2.5")
    go_to(page, "Library", "SLOs")
    follow(page, "Add an SLO")
    submit(page, "Save", Name="chat", Objectives="e2e:p90<=2s")
    follow(page, "Workloads", "Add a workload")
    page.get_by_label("A trace").check()
    page.get_by_label("File", exact=True).set_input_files(trace)
    submit(page, "Save", Name="last week")

    follow(page, "Studies", "New study")
    for section in ("Load and knobs", "Goal and time"):
        page.get_by_text(section).click()
    page.get_by_role("radio", name="Trace replay").check()
    expect(page.get_by_label("concurrency: Values to try")).to_be_hidden()
    page.get_by_label("Strategy").select_option("grid")
    for knob, values in {"max_num_seqs": "1,32", "max_num_batched_tokens": "", "spec_width": ""}.items():
        page.get_by_label(f"{knob}: Values to try").fill(values)
    submit(page, "Start study")
    assert "goodput goes from" in banner(page, "With max_num_seqs 32")
    follow(page, "Roll it out under guard")
    submit(page, "Review the proposal")
    expect(page.locator("main")).to_contain_text(re.compile(r"max_num_seqs\s*1\s*32"))
    audit.check()
    submit(page, "Approve and roll out")
    banner(page, "Promoted")

    go_to(page, "Runs", "Schedules")
    follow(page, "Schedule a study")
    page.get_by_label("Cron").fill("0 3 * * sun")
    expect(page.locator("#next-times")).to_contain_text(re.compile(r"(Sun.*03:00.*){3}"))
    expect(page.get_by_label("Tell the team")).to_have_value("changes")
    page.get_by_text("Load and knobs").click()
    page.get_by_label("Restart the target even if it is serving").check()
    page.get_by_label("Name", exact=True).fill("Sundays")
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", level=1)).to_contain_text("Sundays")

    go_to(page, "Studies", "What if")
    follow(page, "Plan capacity")
    page.get_by_role("radio", name="Trace replay").check()
    page.get_by_label("Speed (×)").fill("3")
    submit(page, "Simulate")
    banner(page, "Capacity plan (simulated)")
    expect(page.locator(".tiles")).to_contain_text(
        re.compile(r"Replicas.*Cost.*GPU power.*Carbon.*g\s*CO2e an hour", re.S)
    )

    follow(page, "Runs")
    page.get_by_label("Search").fill("nobody's")
    page.keyboard.press("Enter")
    expect(page.locator("main")).to_contain_text("Nothing matches")

    audit.check_all_from(url + "/")
    assert len(audit.kinds) > 40


def test_i_was_just_paged(tailtuner, page, audit):
    tailtuner.env["TAILTUNER_MONITOR_INTERVAL_S"] = "2"
    tailtuner.json("target add prod --set max_num_seqs=32 --launch", EMULATOR)
    tailtuner.json("target add quiet --url http://127.0.0.1:9")
    # A change that passed under a light load, and cannot take the real traffic.
    light = "--slo e2e:p50<=5s --concurrency 1 --requests 30 --warmup 0 --output-tokens 2"
    tailtuner.json("rollout --target prod --return-to 1")
    server_url = tailtuner.json(f"rollout --target prod --set max_num_seqs=1 {light}")["url"]
    tailtuner.json("monitor set prod --slo e2e:p90<=1s --rule 'e2e:p50>1s over 10s for 2s'")
    with subprocess.Popen([sys.executable, USERS, server_url, "16", "400", "32"]) as users:
        try:
            url = open_console(tailtuner, page)
            worst = page.locator("#targets tbody tr").first
            for _ in range(60):
                if worst.locator("td").first.locator("small").count():
                    break
                page.wait_for_timeout(2000)
                page.goto(url)
            expect(worst).to_contain_text("prod")
            audit.check()
            follow(page, "prod")
            answers = re.compile(
                r"Since when.*UTC.*Which stage.*queue.*What changed.*max_num_seqs.*How to undo", re.S | re.I
            )
            expect(page.locator("#incident")).to_contain_text(answers)
            audit.check()
            follow(page, "Return to earlier settings…")
            audit.check()
            submit(page, "Restart it now")
            expect(page.locator("#last-change")).to_contain_text("Returned", timeout=LONG_MS)
        finally:
            users.kill()
    assert tailtuner.json("target list")["targets"][0]["knobs"] == {"max_num_seqs": 32}
