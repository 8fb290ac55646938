"""From a shift in traffic to a new factsheet, with nobody at the console."""

import json
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from benchmarks.endpoint import Endpoint
from benchmarks.servers.discovery import discover
from tests.support.commands import wait_for
from tests.support.emulators import EMULATOR
from tests.support.inboxes import Webhook
from tests.support.stack import on_postgres

USERS = Path(__file__).parents[1] / "support" / "users.py"
LONGEST_S = 400
CROWD, TOKENS = 24, 32  # One sequence at a time makes each wait 3 s, and a batch of them takes a quarter of a second.
STUDY = (
    f"tune --target staging --slo e2e:p90<=2s --concurrency {CROWD} --prompt-tokens 8 --output-tokens {TOKENS} "
    "--knob max_num_seqs=1,32 --budget 2m"
)
NEXT_MINUTE_HAS_COME = """
from django.utils import timezone
from console.schedules.models import Schedule
Schedule.objects.update(next_due_at=timezone.now())
"""


@contextmanager
def users(url, count):
    process = subprocess.Popen([sys.executable, USERS, url, *map(str, (count, LONGEST_S, TOKENS))])
    try:
        yield
    finally:
        process.kill()
        process.wait()


@pytest.mark.slow
@on_postgres
@pytest.mark.timeout(LONGEST_S + 200)
def test_traffic_shifts_and_the_console_alerts_tunes_rolls_out_resolves_and_publishes(tailtuner):
    def history():
        return tailtuner.json("schedule history retune")["history"]

    def requests_monitored():
        return (tailtuner.json("monitor status prod", statuses=(0, 98))["now"] or {}).get("requests")

    def published():
        return next((turn for turn in history() if turn["factsheet"]), None)

    tailtuner.env["TAILTUNER_MONITOR_INTERVAL_S"] = "2"
    with Webhook() as hook, ExitStack() as running:
        for name in ("prod", "staging"):
            tailtuner.json(f"target add {name} --set max_num_seqs=1 --launch", EMULATOR)
        url = tailtuner.json("rollout --target prod --return-to 1")["url"]
        tailtuner.json("receiver add team --format webhook --url", hook.url)
        # The rule warns well before the SLO is missed. An exhausted error budget would freeze the rollout.
        tailtuner.json("monitor set prod --slo e2e:p90<=20s --rule 'e2e:p50>1.5s over 10s for 2s'")
        running.enter_context(users(url, 1))
        console, console_url, _ = tailtuner.up()
        wait_for(requests_monitored, timeout_s=90)
        assert hook.heard() == []

        running.enter_context(users(url, CROWD - 1))
        policy = "--winner apply --to prod --real-traffic --watch 6s --publish"
        tailtuner.json(f"schedule add retune --cron '* * * * *' {policy} -- {STUDY}")
        assert tailtuner.run("shell -c", NEXT_MINUTE_HAS_COME).returncode == 0
        try:
            wait_for(lambda: ("latency", "resolved") in hook.heard() or console.poll(), timeout_s=LONGEST_S - 100)
            turn = wait_for(published)
        finally:
            print(hook.heard(), history(), (tailtuner.home / "tailtuner.log").read_text(), sep="\n")
        wait_for(lambda: ("rollout_promoted", "firing") in hook.heard())

    heard = [each for each in hook.heard() if each[0] in ("latency", "rollout_promoted")]
    assert heard[0] == ("latency", "firing")
    assert sorted(heard[1:]) == [("latency", "resolved"), ("rollout_promoted", "firing")]
    assert hook.accepted[0]["alerts"][0]["generatorURL"].startswith(console_url)
    assert (turn["started_by"], turn["state"], turn["verdict"]) == (None, "completed", "met")
    assert discover(Endpoint(url=url)).settings["max_num_seqs"] == 32
    sheet = json.loads(tailtuner.run(f"factsheet --published {turn['factsheet']} --format json").stdout)
    assert (sheet["about"], sheet["result"]["settings"]["max_num_seqs"]) == (f"Study {turn['study']}", 32)
