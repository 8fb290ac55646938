"""What a report needs to know about a run besides its records."""

from typing import Literal

import msgspec

from benchmarks.power.log import PowerLog


class ClientState(msgspec.Struct, frozen=True, kw_only=True):
    processes: int = 1
    cpu_share: float = 0.0  # Of one core, in the busiest process.
    resent: int = 0  # Requests sent again because a kept-alive connection closed under them.
    shortage: str = ""


class Conditions(msgspec.Struct, frozen=True, kw_only=True):
    source: Literal["measured", "simulated"] = "measured"
    real_text: bool = False
    client: ClientState | None = None  # None when our load generator did not make the records.
    stopped_at_s: float | None = None
    server_samples: list[dict[str, float]] = []  # From its /metrics, each with `time_s` from the start of the run.
    power: PowerLog | None = None  # None when there was no meter.
    is_tunnelled: bool = False  # The load went through SSH.
    settings_problem: str = ""  # Why the server's own settings could not be read.
