"""The whole command that writes a factsheet's PDF, from a cold start."""

import tempfile
import time
from pathlib import Path

from tests.support.commands import Tailtuner


def measure():
    with tempfile.TemporaryDirectory() as folder:
        tailtuner = Tailtuner(Path(folder) / "home")
        for run, requests in enumerate((3000, 100_000), 1):
            load = f"--rate 50 --requests {requests} --prompt-tokens 32..400 --output-tokens 16..64"
            tailtuner.json(f"simulate --profile demo {load} --slo e2e:p99<=5s")
            for attempt in ("with the records' hash", "again"):
                began_s = time.perf_counter()
                assert tailtuner.run(f"factsheet {run} --output sheet.pdf").returncode == 0
                took_s = time.perf_counter() - began_s
                yield f"{requests:,} requests, {attempt}", f"{took_s:.2f} s", "3 s", took_s < 3
