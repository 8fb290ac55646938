"""Chooses a server's meter."""

from benchmarks.endpoint import Endpoint
from benchmarks.power.meter import Meter
from benchmarks.power.page import PageMeter
from benchmarks.power.sampler import PowerSampler
from benchmarks.power.spec import NVML, MeterSpec
from benchmarks.server_info import ServerInfo


def power_sampler(
    spec: MeterSpec | None, endpoint: Endpoint, server: ServerInfo, *, window_start_s: float = 0.0
) -> PowerSampler | None:
    meter: Meter
    if server.is_simulated and (spec is None or spec.is_automatic):  # The emulator models its own power.
        spec = MeterSpec(url=f"{endpoint.url}/metrics")
        meter = PageMeter(spec.url, ca_pem=endpoint.ca_pem)
    elif spec is None:
        return None
    elif spec.url == NVML:
        from benchmarks.power.nvml import NvmlMeter  # Other runs are spared the import of its bindings.

        meter = NvmlMeter(spec, parent_pid=endpoint.parent_pid)
    else:
        meter = PageMeter(spec.url)
    return PowerSampler(meter, spec, window_start_s=window_start_s)
