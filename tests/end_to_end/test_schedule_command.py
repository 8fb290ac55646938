import pytest

from tests.support.commands import login_link_in, wait_for
from tests.support.emulators import EMULATOR, running_emulator
from tests.support.inboxes import Webhook
from tests.support.stack import on_postgres

SHORT = "--prompt-tokens 8 --output-tokens 4 --warmup 0"
YEARLY = "--cron '0 3 29 2 *'"


@on_postgres
@pytest.mark.slow
def test_a_schedule_is_stored_whole_and_runs_with_no_console_and_after_a_restore(tailtuner, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("Tell me a story\nAnd another\n")
    with running_emulator("--api-key", "hunter2") as url:
        job = f"bench --url {url} --api-key hunter2 --prompts {prompts} --output-tokens 4 --concurrency 2 --requests 8"
        added = tailtuner.json(f"schedule add nightly {YEARLY} --time-zone Asia/Kolkata -- {job} --warmup 0")
        prompts.unlink()
        assert [each[4:] for each in added["next"]] == ["-02-29T03:00:00+05:30"] * 3
        assert tailtuner.run(f"backup {tmp_path}/all").returncode == 0
        assert tailtuner.json("schedule remove nightly") == {"name": "nightly", "removed": True}
        assert tailtuner.json("schedule list") == {"schedules": []}
        assert tailtuner.run(f"restore --replace {tmp_path}/all").returncode == 0
        assert tailtuner.json("schedule pause nightly")["next"] == []
        turn = tailtuner.json("schedule run nightly")
    assert tailtuner.json("runs")["runs"][0]["requests"]["ok"] == 8
    assert tailtuner.json("schedule resume nightly")["baseline"] == turn["run"]

    with Webhook() as hook:
        tailtuner.json("receiver add team --format webhook --url", hook.url)
        assert tailtuner.json("receiver test team")["delivered"]
        failed = tailtuner.run("schedule run nightly --json")
    assert (failed.returncode, failed.stdout) == (1, "")
    assert hook.heard() == [("test", "firing"), ("schedule_failed", "firing")]
    assert [each["state"] for each in tailtuner.json("schedule history nightly")["history"]] == ["failed", "completed"]
    (alert,) = tailtuner.json("alert list")["alerts"]
    silence = tailtuner.json(f"alert silence {alert['alert']} --for 1h")["silence"]
    listings = [tailtuner.run(line).stdout for line in ("alert list --all", "schedule list", "receiver list")]
    assert "silenced" in listings[0]
    assert not any(secret in "".join(listings) for secret in ("hunter2", "s3cret"))
    assert tailtuner.json(f"alert unsilence {silence}")["ended"]


def test_bad_input_stores_no_schedule(tailtuner):
    bench = "-- bench --url http://127.0.0.1:9 --concurrency 1"
    for line, complaint in [
        (f"add a --cron nightly {bench}", "not a cron line"),
        (f"add a {YEARLY} -- runs", "bench or tune"),
        (f"add a {YEARLY} -- bench --url http://127.0.0.1:9", "No load was given"),
        (f"add a {YEARLY} {bench} --typo", "unrecognized arguments"),
        (f"add a {YEARLY} --window 1m {bench} --duration 5m", "Widen the window"),
        (f"add a {YEARLY} -- tune --launch '{EMULATOR}'", "needs an SLO"),
        ("remove a", "no schedule 'a'"),
    ]:
        result = tailtuner.run(f"schedule {line} --json")
        assert (result.returncode, result.stdout, complaint in result.stderr) == (2, "", True), result.stderr


@pytest.mark.slow
def test_a_job_that_outlasts_its_window_is_stopped(tailtuner, emulator_url):
    job = f"bench --url {emulator_url} --rate 5 --requests 2000 {SHORT}"
    tailtuner.json(f"schedule add brief --cron '* * * * *' -- {job}")
    shell = (
        "from datetime import timedelta; from django.utils import timezone; from console.cli.main import run;"
        "from console.schedules.timing import Timing;"
        "Timing.window_end = lambda _, now: now + timedelta(seconds=13); exit(run(['schedule', 'run', 'brief']))"
    )
    result = tailtuner.run("shell -c", shell)
    assert (result.returncode, "so as to end within the window" in result.stderr) == (1, True)
    assert tailtuner.json("runs")["runs"][0]["state"] == "stopped"


@pytest.mark.slow
@pytest.mark.browser
def test_the_form_shows_the_next_times_and_the_trend_draws_each_result(tailtuner, emulator_url, page):
    tailtuner.json(f"target add prod --url {emulator_url}")
    # Long enough for several readings of the emulator's power.
    job = f"bench --target prod --slo e2e:p50<=5s --rate 4 --arrivals constant --requests 12 {SHORT}"
    tailtuner.json(f"schedule add nightly {YEARLY} -- {job}")
    tailtuner.json("schedule run nightly")
    _, url, printed = tailtuner.up()
    page.set_default_timeout(90_000)
    page.goto(login_link_in(printed))
    page.goto(f"{url}/schedules/1/edit/")
    page.fill("#id_cron", "61 4 * * *")
    page.locator("#next-times", has_text="Bad minute").wait_for()
    page.fill("#id_cron", "15 4 29 2 *")
    page.select_option("#id_time_zone", "Asia/Tokyo")
    wait_for(lambda: page.inner_text("#next-times").count("02-29 04:15 JST") == 3)
    page.click("text=Save")
    with page.expect_navigation():  # A reload fails while the answer is on its way.
        page.click("text=Run now")
    wait_for(lambda: page.reload() and page.locator("td .verdict.met").count() == 2, timeout_s=90)
    page.click("text=Trend")
    page.locator("#chart-rate .point").nth(1).wait_for()
    assert page.evaluate("document.getElementById('chart-e2e').data.at(-1).y") == [5000, 5000]
    assert "J per request" in page.inner_text("#chart-energy")
