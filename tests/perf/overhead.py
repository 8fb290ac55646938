"""The time around a run, and how time and memory grow with its requests."""

import json
import tempfile
import time
from pathlib import Path

from tests.perf.rig import ON_CLIENT_CORE, resident_mb, timed_server
from tests.support.commands import Tailtuner


def _bench(home, requests):
    """Seconds before the first request, after the last, and in all; and the peak memory of all its processes in MB."""
    with timed_server(first_ms=1) as (url, truth):
        line = f"bench --url {url} --concurrency 64 --requests {requests} --warmup 0 --output-tokens 1 --json"
        began_at, peak_mb = time.monotonic(), 0
        process = Tailtuner(home).start(f"{line} --slo e2e:p99<=10s", prefix=ON_CLIENT_CORE)
        while process.poll() is None:
            peak_mb = max(peak_mb, resident_mb(process))
            time.sleep(0.02)
        ended_at, seen = time.monotonic(), truth()
    assert json.loads(process.communicate()[0])["requests"]["ok"] == requests
    return seen["first_request_at"] - began_at, ended_at - seen["last_token_at"], ended_at - began_at, peak_mb


def measure():
    with tempfile.TemporaryDirectory() as folder:
        first_use, small, large = (_bench(Path(folder) / "home", count) for count in (1000, 100_000, 1_000_000))
    for label, seconds in (
        ("Command to first request, on first use", first_use[0]),
        ("Command to first request", small[0]),
        ("Last request to report, 1,000 requests", first_use[1]),
        ("Last request to report, a million requests", large[1]),
    ):
        yield label, f"{seconds:.2f} s", "2 s", seconds <= 2
    yield "Peak memory, a million requests", f"{large[3]:.0f} MB", "300 MB", large[3] < 300
    growth = large[2] / small[2]
    yield "Time for a million requests over 100,000", f"{growth:.1f}× ({large[2]:.0f} s)", "10×", growth <= 10
