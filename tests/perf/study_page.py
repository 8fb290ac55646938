"""A live study's page in Chromium, with an hour of data: a short real study's trials and ticks, repeated."""

import statistics
import tempfile
import time
from pathlib import Path

from tests.perf.scale import console_and_tab
from tests.support.commands import Tailtuner, wait_for
from tests.support.emulators import EMULATOR

HOUR_S, TRIAL_S, LIVE_S = 3600, 20, 45
_REPEAT = f"""
import itertools, time
from datetime import timedelta
from django.db import transaction
from django.utils import timezone
from console.jobs.events import add_event, events_after
from console.jobs.models import Event
from console.studies.models import Study
study = Study.objects.get()
events, trials = events_after(study.stream, 0), list(study.trials.filter(counts=True))
ticks = itertools.cycle(each["data"] for each in events if each["kind"] == "tick")
def add_second(second):
    number, clock = second // {TRIAL_S} + 1, {{"time_s": second + 0.0, "left_s": 2 * {HOUR_S} - second}}
    if second % {TRIAL_S} == 0:
        trial = trials[number % len(trials)]
        trial.pk, trial.number = None, number
        trial.save()
        add_event(study.stream, "standing", clock)
        add_event(study.stream, "trial", clock | {{"number": number, "why": trial.why, "restart": False, "knobs": ""}})
    add_event(study.stream, "tick", next(ticks) | clock | {{"time_s": second + 1.0, "trial": number}})
with transaction.atomic():
    Event.objects.all().delete()
    study.trials.all().delete()
    study.row().update(state="running", heartbeat_at=timezone.now() + timedelta(hours=1))
    for second in range({HOUR_S}):
        add_second(second)
for second in range({HOUR_S}, {HOUR_S} + 300):
    add_second(second)
    time.sleep(1)
"""
_WHOLE_HOUR = f"() => document.getElementById('chart-in-flight')?.data?.[0].x.at(-1) >= {HOUR_S} && performance.now()"
_FRAMES_MS = """(seconds) => new Promise((resolve) => {
  const [body, frames, began] = [document.querySelector(".lanes-body"), [], performance.now()];
  const frame = (before) => requestAnimationFrame((now) => {
    frames.push(now - before);
    body.dispatchEvent(new PointerEvent("pointermove", { clientX: 150 + (frames.length * 7) % 1000 }));
    return now - began < seconds * 1000 ? frame(now) : resolve(frames);
  });
  frame(began);
})"""


def measure():
    with tempfile.TemporaryDirectory() as folder:
        tailtuner = Tailtuner(Path(folder) / "home")
        load = "--slo ttft:p99<=1s,itl:p99<=30ms --rate 10 --prompt-tokens lognormal:200,1500 --output-tokens 16..48"
        tailtuner.json(f"tune {load} --budget 40s --launch", EMULATOR, statuses=(0, 98, 99))
        with console_and_tab(tailtuner) as (client, tab):
            tailtuner.start("shell -v0 -c", _REPEAT)
            wait_for(lambda: f"tick-{HOUR_S // TRIAL_S}" in client.get("/studies/1/trials/").text, 120)
            opened_ms = []
            for _ in range(5):
                tab.goto(str(client.base_url.join("/studies/1/")), wait_until="commit")
                opened_ms.append(tab.wait_for_function(_WHOLE_HOUR).json_value())
            time.sleep(2)
            frames_ms = sorted(tab.evaluate(_FRAMES_MS, LIVE_S))
            lanes = tab.locator(".lane").count()
    open_ms, usual_ms = statistics.median(opened_ms), frames_ms[int(0.95 * len(frames_ms))]
    what = f"{lanes} lanes and {HOUR_S // TRIAL_S} trials"
    yield f"{what}, until the whole hour is drawn", f"{open_ms:,.0f} ms", "2 s", open_ms <= 2000
    yield "with the cursor moving, the p95 frame", f"{usual_ms:.0f} ms", "34 ms, or two frames", usual_ms <= 34
    yield f"the longest frame in {LIVE_S} s", f"{frames_ms[-1]:.0f} ms", "100 ms", frames_ms[-1] <= 100.5
