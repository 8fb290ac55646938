"""The bodies that ask for load."""

from argparse import Namespace
from collections.abc import Callable, Mapping
from typing import Any, BinaryIO, ClassVar, Literal

from django.http import HttpRequest
from pydantic import Field

from benchmarks.errors import BadInput, blaming
from benchmarks.workloads.presets import PRESETS
from benchmarks.workloads.spec import APIS, ARRIVALS
from console.api.idempotency import started_once
from console.api.schemas import In, Knobs, Number, Text, Texts, assignments
from console.api.stand_in import StandIn, options_of
from console.cli import inputs
from console.cli.terminal import using
from console.targets.selectors import target_named

_FLAGS = {
    "rate_rps": "rate",
    "duration_s": "duration",
    "warmup_s": "warmup",
    "timeout_s": "timeout",
    "trace_from_s": "trace_from",
    "trace_to_s": "trace_to",
    "budget_s": "budget",
    "knobs": "set",
    "may_restart": "allow_restart",
}


class LoadIn(In):
    """What is left out has the default of its flag."""

    command: ClassVar[str]
    flags: ClassVar[dict[str, str]] = {}  # For the fields whose flag has another name.

    slo: Texts = Field([], description="Objectives, or stored SLOs' names.", examples=[["e2e:p99<=2s"]])
    knobs: Knobs = Field({}, description="Engine knobs, on top of those in force.")
    workload: Text | None = Field(None, description="A stored one's name. That is also how to give a trace.")
    preset: Literal[tuple(PRESETS)] | None = None  # type: ignore[valid-type]
    prompt_tokens: Text | None = Field(None, examples=["64..512"])
    output_tokens: Text | None = None
    shared_prefix_tokens: Number | None = None
    api: Literal[APIS] | None = None  # type: ignore[valid-type]
    concurrency: Number | None = None
    rate_rps: float | None = None
    arrivals: Literal[ARRIVALS] | None = None  # type: ignore[valid-type]
    burstiness: float | None = None
    speed: float | None = None
    trace_from_s: float | None = None
    trace_to_s: float | None = None
    duration_s: float | None = None
    requests: Number | None = None
    warmup_s: float | None = None
    max_in_flight: Number | None = None
    timeout_s: float | None = None
    clip_to_context: bool = False
    processes: Number | None = None
    seed: Number | None = None

    def options(self) -> Namespace:
        given = {name: value for name, value in self.given().items() if value is not None}
        values = {
            (_FLAGS | self.flags).get(name, name): assignments(value) if isinstance(value, dict) else value
            for name, value in given.items()
        }
        options = options_of(self.command, values)
        with blaming("slo"):
            inputs.slo_from(options)
        if "target" in given:
            with blaming("target"):
                target_named(given["target"])
        return options

    def read(self, use: Callable[[Namespace], Any], files: Mapping[str, BinaryIO] | None = None) -> Any:
        with using(StandIn(files or {})):
            return use(self.options())

    def start(
        self, request: HttpRequest, use: Callable[[Namespace], Any], files: Mapping[str, BinaryIO] | None = None
    ) -> Any:
        return started_once(request, lambda: self.read(use, files))


class ServerLoadIn(LoadIn):
    target: Text | None = Field(None, description="A stored one's name.")
    url: Text | None = Field(None, description="In place of a target: a running server that needs no key.")
    model: Text | None = None
    may_restart: bool = Field(False, description="Restart the target even if it is serving.")

    def options(self) -> Namespace:
        if bool(self.target) == bool(self.url):
            raise BadInput("Give either a stored target's name or a server's URL.", field="target")
        return super().options()
