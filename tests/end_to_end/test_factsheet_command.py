import hashlib
import io
import json
import shlex

import pytest
from playwright.sync_api import expect
from pypdf import PdfReader

from tests.support.stack import on_postgres

LOAD = "--rate 60 --arrivals constant --requests 40 --warmup 0 --prompt-tokens 8..40 --output-tokens 2..9"
JUDGED = (0, 98, 99)


def sheet_of(tailtuner, line):
    result = tailtuner.run(f"factsheet {line} --format json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@on_postgres
@pytest.mark.slow
def test_a_factsheet_is_written_checked_and_its_run_repeated(tailtuner, emulator_url, tmp_path):
    tailtuner.json(f"bench --url {emulator_url} {LOAD} --slo e2e:p99<=5s --grid-intensity 380", statuses=JUDGED)
    assert tailtuner.run("factsheet 1 --paper Letter --publish --output a.pdf").returncode == 0
    assert "Version 1" in PdfReader(tmp_path / "a.pdf").pages[0].extract_text()
    sheet = sheet_of(tailtuner, "--published 1")
    tailtuner.run("export 1 --output run.csv")
    assert hashlib.sha256((tmp_path / "run.csv").read_bytes()).hexdigest() == sheet["result"]["records_sha256"]
    tailtuner.json(shlex.join(shlex.split(sheet["command"])[1:]), statuses=JUDGED)
    assert sheet_of(tailtuner, "2")["command"] == sheet["command"]
    assert "--grid-intensity 380" in sheet["command"]


@pytest.mark.slow
def test_a_simulations_command_gives_the_same_records(tailtuner):
    tailtuner.json(f"simulate --profile demo {LOAD} --replicas 2 --set max_num_seqs=2 --policy limit=3")
    sheet = sheet_of(tailtuner, "1")
    tailtuner.json(shlex.join(shlex.split(sheet["command"])[1:]))
    assert (sheet["source"], sheet["result"]["energy"]) == ("simulated", None)
    assert sheet_of(tailtuner, "2")["result"]["records_sha256"] == sheet["result"]["records_sha256"]
    tailtuner.run("export 1 --output run.csv")
    tailtuner.json("simulate --fit run.csv --trace run.csv")
    assert "--fit run.csv " in sheet_of(tailtuner, "3")["command"]


@pytest.mark.parametrize(
    ("line", "complaint"),
    [("9", "no run 9"), ("--study 9", "no study 9"), ("9 --output no/such/a.pdf", "folder that exists")],
)
def test_bad_input_exits_2_with_a_remedy(tailtuner, line, complaint):
    result = tailtuner.run(f"factsheet {line}")
    assert (result.returncode, result.stdout, complaint in result.stderr) == (2, "", True)


@pytest.mark.slow
@pytest.mark.browser
def test_the_page_draws_prints_on_one_first_page_and_is_shared(tailtuner, emulator_url, page):
    tailtuner.json(f"bench --url {emulator_url} {LOAD} --slo e2e:p99<=5s", statuses=JUDGED)
    _, url = tailtuner.web()
    page.goto(tailtuner.login_link(url))
    page.goto(f"{url}/factsheets/runs/1/")
    expect(page.locator(".plot .legend").first).to_contain_text("SLO: p99 e2e")
    for paper in ("A4", "Letter"):
        first, second, *_ = pages = [
            each.extract_text() for each in PdfReader(io.BytesIO(page.pdf(format=paper))).pages
        ]
        assert all(text in first for text in ("e2e by percentile", "SLO: p99 e2e", "Monthly cost", "Evidence"))
        assert ("SHA-256" in first, "SHA-256" in pages[-1]) == (False, True)
        assert ("Publish" in first, second.startswith("Findings")) == (False, True)
    page.get_by_text("and inputs for this factsheet").click()
    page.get_by_label("Model revision").fill("applied")
    with page.expect_navigation(url="**model_revision=applied*"):  # Enter applies, and does not publish.
        page.keyboard.press("Enter")
    page.get_by_text("and inputs for this factsheet").click()
    page.get_by_label("Limits").fill("Typed, not applied")
    page.get_by_role("button", name="Publish").click()
    page.get_by_role("button", name="Share by link").click()
    address = page.locator(".command pre").inner_text()
    page.context.clear_cookies()
    page.goto(address)
    expect(page.locator(".sheet")).to_contain_text("Version 1")
    expect(page.locator(".sheet")).to_contain_text("Typed, not applied")
    expect(page.locator("body")).not_to_contain_text("127.0.0.1")
