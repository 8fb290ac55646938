"""A modelled GPU's power, in dcgm-exporter's format."""

import time
from collections.abc import Callable

from benchmarks.server_info import EMULATOR_OWNER

# Invented, and fitted to no real card.
IDLE_WATTS = 60.0
STEPPING_EXTRA_WATTS = 240.0

_LABELS = f'{{gpu="0",UUID="GPU-simulated",modelName="{EMULATOR_OWNER}"}}'


class PowerModel:
    def __init__(self, clock_s: Callable[[], float] = time.monotonic) -> None:
        self._clock_s = clock_s
        self._watts, self._joules, self._counted_at = IDLE_WATTS, 0.0, clock_s()

    def set_stepping(self, is_stepping: bool) -> None:
        self._count()
        self._watts = IDLE_WATTS + STEPPING_EXTRA_WATTS * is_stepping

    def text(self) -> bytes:
        """Written by hand, because prometheus_client would add _total to the counter's name."""
        self._count()
        series = (
            ("DCGM_FI_DEV_POWER_USAGE", "gauge", "W", f"{self._watts:.6f}"),
            ("DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION", "counter", "mJ", f"{self._joules * 1000:.0f}"),
        )
        return "".join(
            f"# HELP {name} Simulated (in {unit}).\n# TYPE {name} {kind}\n{name}{_LABELS} {value}\n"
            for name, kind, unit, value in series
        ).encode()

    def _count(self) -> None:
        now = self._clock_s()
        self._joules, self._counted_at = self._joules + self._watts * (now - self._counted_at), now
