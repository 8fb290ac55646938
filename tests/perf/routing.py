"""The capacity of four emulated replicas under the routers prefix and least-loaded, measured and simulated.

The gateway and the load share one core, and the emulators the other. PERF_ROUTING=quick tries fewer and shorter loads.
"""

import contextlib
import json
import math
import os
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.workloads.spec import Workload
from tests.perf import proxies
from tests.perf.gateway import ENGINE, emulator
from tests.perf.rig import ON_CLIENT_CORE
from tests.support.commands import Tailtuner
from tests.support.simulating import report_of

ROUTERS, SLO, PLACES = ("least-loaded", "prefix"), "ttft:p95<=300ms", 64
SESSIONS = {"prompt_tokens": "2300..2700", "shared_prefix_tokens": 2000, "output_tokens": "32", "turns": "8"}
SESSIONS |= {"think_time": "0.5s..1.5s"}
WITHOUT_SESSIONS = {
    "no reuse": Workload(prompt_tokens="200..3000", output_tokens="32..128"),
    "one hot prefix": Workload(prompt_tokens="2200..3000", shared_prefix_tokens=2000, output_tokens="32..128"),
}
STEPS, LOAD = (
    (3, {"warmup_s": 10, "duration_s": 8})
    if os.environ.get("PERF_ROUTING")
    else (5, {"warmup_s": 12, "duration_s": 25})
)


def _capacity(report_at, low_rps, high_rps, steps):
    """The highest rate found within the SLO, its report, and the lowest found outside it."""
    best = None
    for seed in range(1, steps + 1):  # A seed of its own, or the replicas would have these prompts cached.
        rate_rps = round(math.sqrt(low_rps * high_rps), 2)
        report = report_at(rate_rps=rate_rps, seed=seed)
        if report["within_slo"]:
            low_rps, best = rate_rps, report
        else:
            high_rps = rate_rps
    return low_rps if best else math.nan, best, high_rps


def _simulated(workload, router, **load):
    return report_of(workload, slo=SLO, places=PLACES, replicas=4, router=router, **ENGINE, **load)


def _measured(home, url, *, rate_rps, seed):
    flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in SESSIONS.items())
    flags += f" --rate {rate_rps} --seed {seed} --warmup {LOAD['warmup_s']} --duration {LOAD['duration_s']}"
    result = Tailtuner(home).run(f"bench --url {url} --slo {SLO} --timeout 4 --json {flags}", prefix=ON_CLIENT_CORE)
    assert result.stdout, result.stderr
    return json.loads(result.stdout)


def _words(rate_rps, report, missed_rps):
    if not report:
        return f"under {missed_rps:g} sessions/s"
    hits = report["prefix_cache"]["hit_rate"]
    return f"{rate_rps:g} sessions/s (not {missed_rps:g}), {report['throughput_rps']:.0f} req/s, {hits:.0%} cached"


def measure():
    found, predicted = {}, {}
    for router in ROUTERS:
        predicted[router] = _capacity(partial(_simulated, Workload(**SESSIONS), router, **LOAD), 4, 16, STEPS)
        with contextlib.ExitStack() as stack:
            home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            urls = [stack.enter_context(emulator(PLACES)).url for _ in range(4)]
            url, _ = stack.enter_context(proxies.gateway(urls, f"--policy=router={router}", "--policy=hedge=off"))
            found[router] = _capacity(partial(_measured, home, url), 4, 16, STEPS)
        yield f"Sessions, {router}", f"{_words(*found[router])}; simulated {_words(*predicted[router])}", None, None
    gain, predicted_gain = (each["prefix"][0] / each["least-loaded"][0] for each in (found, predicted))
    yield "Sessions, prefix over least-loaded", f"{gain:.2f} times; simulated {predicted_gain:.2f}", "above 1", gain > 1
    for name, workload in WITHOUT_SESSIONS.items():
        before, after = (
            _capacity(partial(_simulated, workload, router, warmup_s=5, duration_s=120), 40, 160, 7)[0]
            for router in ROUTERS
        )
        measured = f"{after:g} req/s, and {before:g} with least-loaded"
        yield f"Simulated, {name}, prefix", measured, "98% of least-loaded", after >= 0.98 * before
