"""Power meters whose draw is known."""

import contextlib
import shutil
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

DCGM = 'DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION{{gpu="0",UUID="GPU-a"}} {millijoules:.0f}\n'
TRITON = 'nv_energy_consumption{{gpu_uuid="GPU-a"}} {joules:.3f}\nnv_gpu_power_usage{{gpu_uuid="GPU-a"}} 0\n'


class _Page(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.headers_seen.append(str(self.headers))
        self.server.paths_seen.add(self.path)
        self.send_response(200)
        self.end_headers()
        joules = self.server.counter_j()
        self.wfile.write(self.server.page.format(joules=joules, millijoules=joules * 1000).encode())

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def exporter(page=DCGM, *, period_s=0.001):
    """One card that draws 300 W, with a counter that moves once a period."""
    with HTTPServer(("127.0.0.1", 0), _Page) as server:
        server.page, server.headers_seen, server.url = page, [], f"http://127.0.0.1:{server.server_port}/metrics"
        server.paths_seen = set()
        server.counter_j = lambda: 300 * period_s * (time.monotonic() // period_s)
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def build_nvml(folder):
    """Cards 0, 1 and 2 draw 100, 200 and 400 W. On the PCI bus their order is 1, 2, 0."""
    if not shutil.which("gcc"):
        pytest.skip("gcc is not on PATH")
    library, source = folder / "libnvidia-ml.so.1", Path(__file__).with_name("nvml_stand_in.c")
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", library, source], check=True)
    return library
