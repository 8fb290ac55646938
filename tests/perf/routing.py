"""The capacity of four emulated replicas under the routers prefix and least-loaded, measured and simulated.

Each router has replicas of its own, and both are measured at once. The gateways and the loads share one core, and the
emulators the other. PERF_ROUTING=quick tries fewer and shorter loads, which shows only that it works.
"""

import contextlib
import math
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil

from benchmarks.workloads.spec import Workload
from tests.perf import proxies
from tests.perf.gateway import emulator
from tests.perf.rig import CLIENT_CORE, ON_CLIENT_CORE, SERVER_CORE
from tests.support.commands import Tailtuner
from tests.support.simulating import report_of
from tuner.engine.profiles import Profile

ROUTERS, SLO, PLACES = ("least-loaded", "prefix"), "ttft:p95<=500ms", 64
PROFILE = Profile(  # Invented, and slow enough that eight of them leave a core mostly idle.
    step_s=0.015,
    sequence_s=0.0002,
    prefill_token_s=0.0001,
    cached_token_s=1e-7,
    draft_token_s=0,
    acceptance=0,
    kv_tokens=120_000,
)
SLOW_EMULATOR = [
    sys.executable,
    "-c",
    "from emulator.main import main; from tuner.engine.profiles import PROFILES, Profile; "
    f"PROFILES['demo'] = {PROFILE!r}; main()",
]
SESSIONS = {"prompt_tokens": "1300..1700", "shared_prefix_tokens": 1000, "output_tokens": "24", "turns": "6"}
SESSIONS |= {"think_time": "0.25s..0.75s"}
WITHOUT_SESSIONS = {
    "no reuse": Workload(prompt_tokens="300..1700", output_tokens="24"),
    "one hot prefix": Workload(prompt_tokens="1300..2700", shared_prefix_tokens=1000, output_tokens="24"),
}
STEPS, DURATION_S, LONG_S = (3, 5, 10) if os.environ.get("PERF_ROUTING") else (5, 35, 240)
WARMUP_S, SESSION_RATES = 10, (1.6, 8)


def _capacity(report_at, low_rps, high_rps):
    """By bisection: the highest rate found within the SLO, its report, and the lowest found outside it."""
    best, missed_rps = None, math.nan
    for _ in range(STEPS):
        report = report_at(rate_rps := round(math.sqrt(low_rps * high_rps), 2))
        if report["within_slo"]:
            low_rps, best = rate_rps, report
        else:
            high_rps = missed_rps = rate_rps
    return low_rps if best else math.nan, best, missed_rps


def _simulated(workload, router, duration_s, rate_rps):
    load = {"rate_rps": rate_rps, "seed": 1, "warmup_s": WARMUP_S, "duration_s": duration_s, "timeout_s": 4}
    engine = {"profile": PROFILE, "places": PLACES, "max_num_batched_tokens": 2048}
    return report_of(workload, slo=SLO, replicas=4, router=router, **engine, **load)


def _measured(tailtuner, url, rate_rps):
    """One seed gives every load the same arrivals and lengths. Their words are fresh, so none is cached already."""
    flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in SESSIONS.items())
    flags += f" --rate {rate_rps} --seed 1 --warmup {WARMUP_S} --duration {DURATION_S} --timeout 4"
    return tailtuner.json(f"bench --url {url} --slo {SLO} {flags}", statuses=(0, 98, 99), prefix=ON_CLIENT_CORE)


def _measured_capacity(router):
    with contextlib.ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        urls = [stack.enter_context(emulator(PLACES, SLOW_EMULATOR)).url for _ in range(4)]
        url, _ = stack.enter_context(proxies.gateway(urls, f"--policy=router={router}", "--policy=hedge=off"))
        return _capacity(partial(_measured, Tailtuner(home), url), *SESSION_RATES)


def _words(rate_rps, report, missed_rps):
    if not report:
        return f"under {missed_rps:g} sessions/s"
    bound = "or more" if math.isnan(missed_rps) else f"(not {missed_rps:g})"
    hits = report["prefix_cache"]["hit_rate"]
    return f"{rate_rps:g} sessions/s {bound}, {report['throughput_rps']:.1f} req/s, {hits:.0%} cached"


def measure():
    psutil.cpu_percent(percpu=True)
    with ThreadPoolExecutor() as pool:
        ways = {"measured": list(pool.map(_measured_capacity, ROUTERS))}
    percents = psutil.cpu_percent(percpu=True)
    busiest = max(percents[CLIENT_CORE], percents[SERVER_CORE])
    yield "The busier core, on average", f"{busiest:.0f}% in use", "under 60%", busiest < 60
    for way, duration_s in {"simulated": DURATION_S, f"simulated for {LONG_S} s": LONG_S}.items():
        predict = partial(_simulated, Workload(**SESSIONS))
        ways[way] = [_capacity(partial(predict, router, duration_s), *SESSION_RATES) for router in ROUTERS]
    for way, (before, after) in ways.items():
        for router, found in zip(ROUTERS, (before, after), strict=True):
            yield f"Sessions, {way}, {router}", _words(*found), None, None
        yield f"Sessions, {way}, gain", f"{after[0] / before[0]:.2f} times", "above 1", after[0] > before[0]
    for name, workload in WITHOUT_SESSIONS.items():
        before, after = (_capacity(partial(_simulated, workload, each, LONG_S), 12, 30)[0] for each in ROUTERS)
        measured = f"least-loaded {before:g} req/s, prefix {after:g} req/s"
        yield f"Single requests, simulated, {name}", measured, "95% of least-loaded", after >= 0.95 * before
