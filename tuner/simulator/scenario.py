"""What a simulation is asked: which replicas, behind which policies, under which traffic."""

import msgspec

from benchmarks.errors import BadInput
from benchmarks.options import check_ranges
from benchmarks.slo import GAP_METRICS, Slo
from benchmarks.workloads.schedule import longest_request_tokens
from benchmarks.workloads.spec import Load, Workload
from tuner.engine.profiles import EngineSettings, Profile
from tuner.policies.settings import Policies
from tuner.simulator.fleet import Fleet

_STATIC_ONLY = ("adaptive_bins", "adaptive_batch", "batch_wait_s", "straggler_factor")
_CONTINUOUS_ONLY = ("router", "hedge", "breaker_failures")  # A static pool has one queue, and no replica to choose.
_FIT_THE_CONTEXT = "Shorten the prompts or outputs, or choose to clip prompts to the context (--clip-to-context)."


class Scenario(msgspec.Struct, frozen=True, kw_only=True):
    profile: Profile
    settings: EngineSettings = EngineSettings()
    workload: Workload  # With its data, if it has a file.
    load: Load
    slo: Slo = ()
    fleet: Fleet = Fleet()
    policies: Policies = Policies()
    fan_out: int = 1  # A request is this many calls, and waits for them all.
    common_tokens: int = 0  # The start that the prompts of a trace without blocks share.

    def on_replicas(self, count: int) -> "Scenario":
        return msgspec.structs.replace(self, fleet=msgspec.structs.replace(self.fleet, replicas=count))

    def describe_load(self) -> str:
        return self.load.describe(sessions=self.workload.has_sessions)

    def check(self) -> None:
        if self.workload.has_real_text:
            raise BadInput(
                "A simulation has no tokeniser, so it cannot tell how long your prompts are. "
                "Benchmark them once, with the same options, and ask again; or give lengths.",
                field="workload",
            )
        self.workload.check()
        self.load.check(self.workload)
        self.settings.check(self.profile)
        self.fleet.check()
        self.policies.check(self.slo)
        check_ranges(self, {"fan_out": (1, 1000)})
        if self.fan_out > 1 and any(each.metric in GAP_METRICS for each in self.slo):
            raise BadInput("A request that fans out is no one stream, so it has no gaps. Use TTFT or e2e.", field="slo")
        self._check_mix()

    def _check_mix(self) -> None:
        policies, fleet = self.policies, self.fleet
        is_static = fleet.batching == "static"
        for name in _CONTINUOUS_ONLY if is_static else _STATIC_ONLY:
            if getattr(policies, name) != getattr(Policies(), name):
                message = f"policies.{name} does not apply to {fleet.batching} batching. Leave it out, or change that."
                raise BadInput(message, field=f"policies.{name}")
        if is_static and self.settings.spec_width:
            raise BadInput("Static batches do not speculate. Set spec_width to 0.", field="settings.spec_width")
        if policies.bins > 1 and fleet.replicas == 1 and (policies.reserve_replicas or not is_static):
            raise BadInput(
                "Here bins only choose the replica, and there is one. Add replicas, or share static batches.",
                field="policies.bins",
            )
        if policies.uses_fallback != bool(fleet.fallback_replicas):
            raise BadInput(
                "policies.spill, and degrading to a smaller model, need a fallback pool, and nothing else uses one. "
                "Set both fleet.fallback_replicas and such a policy, or neither.",
                field="fleet.fallback_replicas",
            )


def check_context(scenario: Scenario, *, remedy: str = _FIT_THE_CONTEXT, field: str = "prompt_tokens") -> None:
    longest, context = longest_request_tokens(scenario.workload, scenario.load), scenario.profile.context_tokens
    if longest > context and not scenario.load.clip_to_context:
        cause = f"The longest request needs {longest:,} tokens, but the simulated engine has a context of {context:,}."
        raise BadInput(f"{cause} {remedy}", field=field)
