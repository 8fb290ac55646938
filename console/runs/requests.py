"""The options of every job that sends load, and those of a benchmark."""

import secrets
from typing import Any

from msgspec.structs import replace

from benchmarks.engines.base import Engine
from benchmarks.files.options import ReadOptions
from benchmarks.options import Request, Upload, option
from benchmarks.workloads.presets import PRESETS
from benchmarks.workloads.schedule import session_warmup_s
from benchmarks.workloads.spec import DEFAULT_DURATION_S, DEFAULT_WARMUP_S, Load, Workload
from console.targets.requests import ServerRequest


def fresh_seed() -> int:
    return secrets.randbelow(10**9)


class SloRequest(Request, frozen=True, kw_only=True):
    slo: tuple[str, ...] = option(
        (),
        group="slo",
        metavar="SPEC",
        help="an objective such as e2e:p99<=1.2s, a stored SLO's name, or a preset such as mlperf-8b-interactive",
        description="Objectives, or the names of stored SLOs or presets.",
        example=["e2e:p99<=2s"],
    )


class LoadRequest(SloRequest, frozen=True, kw_only=True):
    workload: str | None = option(
        group="workload",
        metavar="NAME",
        help="use a stored workload",
        description="A stored workload's name. That is also how to give a trace.",
    )
    shape: Workload  # What is given of it goes on top of the stored workload, or the preset.
    preset: str | None = option(
        choices=tuple(PRESETS), group="workload", help="use the typical lengths of a kind of traffic"
    )
    prompts: Upload | None = option(
        group="workload", help="send your own prompts: JSON Lines, or text with one a line", in_api=False
    )
    trace: Upload | None = option(group="trace", help="replay a table of arrival times and token counts", in_api=False)
    load: Load
    reading: ReadOptions

    def load_for(
        self,
        workload: Workload,
        *,
        warmup_s: float = DEFAULT_WARMUP_S,
        seed: int | None = None,
        is_varied: bool = False,
    ) -> Load:
        """With the defaults that depend on the rest. `is_varied`: the job sets each trial's concurrency or rate."""
        self.load.check_ranges()
        plays_trace = workload.is_trace and self.load.replays_trace and not is_varied
        defaults = {
            "duration_s": None if plays_trace or self.load.requests is not None else DEFAULT_DURATION_S,
            "warmup_s": 0.0 if plays_trace else max(warmup_s, session_warmup_s(workload, self.load.speed)),
            "seed": fresh_seed() if seed is None else seed,
        }
        return replace(self.load, **{name: value for name, value in defaults.items() if name not in self.given})


class ServerLoadRequest(LoadRequest, frozen=True, kw_only=True):
    server: ServerRequest
    target: str | None = option(
        group="which server", metavar="NAME", help="use a stored target", description="A stored target's name."
    )

    def plan(self, engine: Engine, workload: Workload) -> dict[str, Any]:
        """What its service takes besides the target, the SLO and the workload."""
        return {"load": self.load_for(workload)}


class BenchmarkRequest(ServerLoadRequest, frozen=True, kw_only=True):
    pass
