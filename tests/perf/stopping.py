"""How long Stop takes in a running console, from the press to the stored report."""

import tempfile
import time
from pathlib import Path

import httpx

from tests.support.commands import Tailtuner, login_link_in, wait_for
from tests.support.emulators import running_emulator

PRESSES = 5


def measure():
    with tempfile.TemporaryDirectory() as folder, running_emulator() as server_url:
        tailtuner, waits_s = Tailtuner(Path(folder) / "home"), []
        try:
            tailtuner.run(f"target add emulated --url {server_url}")
            _, url, printed = tailtuner.up()
            with httpx.Client(base_url=url, follow_redirects=True, trust_env=False) as browser:
                browser.get(login_link_in(printed))
                browser.headers["x-csrftoken"] = browser.cookies["tailtuner_csrf"]
                lengths = {"prompt_tokens": 64, "output_tokens": 64, "shared_prefix_tokens": 0}
                browser.post("/workloads/new/", data={"name": "w", "source": "synthetic", "api": "chat"} | lengths)
                load = {"mode": "closed", "concurrency": 16, "duration_s": "10m", "warmup_s": 0}
                for number in range(1, PRESSES + 1):
                    browser.post("/runs/new/", data={"target": 1, "workload": 1} | load)
                    time.sleep(4 + number / 7)
                    pressed_at = time.monotonic()
                    browser.post(f"/jobs/run-{number}/stop/")
                    wait_for(lambda page=f"/runs/{number}/": "Stopped before its end" in browser.get(page).text)
                    waits_s.append(time.monotonic() - pressed_at)
        finally:
            tailtuner.end_all()
    yield f"The slowest of {PRESSES} presses", f"{max(waits_s):.2f} s", "2 s", max(waits_s) <= 2
